"""`torch.cuda` and Triton's launcher, for the fake GPU."""

import importlib.util
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fake_cuda.device import place_of, storage_of, tensors_in
from fake_cuda.streams import Event, Stream
from quant_kernels.triton_launch import interpret


@contextmanager
def _on_the_host():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


class Graph:
    """A CUDA graph. Capturing changes no tensor, and a replay uses the captured arguments."""

    def __init__(self, gpu):
        self.gpu, self._steps, self._saved, self._reads, self._writes = gpu, [], {}, [], []

    def capture_begin(self, *_, **__):
        self.gpu.graph = self

    def capture_end(self):
        self.gpu.graph = None
        with _on_the_host():
            for storage, values in self._saved.values():
                storage.copy_(values)
        self._saved.clear()

    def save(self, tensors):
        """Before they are written. The work is done while capturing, for its shapes, and undone."""
        for storage in map(storage_of, tensors if self.gpu.arithmetic else ()):
            if id(storage) not in self._saved:
                self._saved[id(storage)] = storage, storage.clone()

    def note(self, reads, writes):
        self._reads += reads
        self._writes += writes

    def add(self, run, results):
        self._steps.append((run, results))

    def replay(self):
        self.gpu.launch("graph", self._reads, self._writes)
        with _on_the_host(), torch.inference_mode():
            for run, results in self._steps if self.gpu.arithmetic else ():
                for result, values in zip(results, tensors_in([run()]), strict=False):
                    result.copy_(values)


def cuda_functions(gpu, capability, count):
    """What replaces the functions and classes of `torch.cuda`."""
    name = "Pretend GPU"

    def bound(kind):
        """A class, and not a function, since libraries use these names in annotations."""
        return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, gpu)})

    def synchronize(device=None):
        for stream in gpu.streams:
            gpu.host.follow(stream.seen)
        gpu.wait("synchronize")

    def set_device(device):
        gpu.thread.index = gpu.resolve(device).index or 0

    @contextmanager
    def on_device(device):
        before = gpu.thread.index
        set_device(device)
        try:
            yield
        finally:
            gpu.thread.index = before

    @contextmanager
    def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
        synchronize()
        with stream or Stream(gpu):
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()

    def reset_peak(device=None):
        gpu.peak_since_reset = gpu.used

    def constant(value):
        return lambda *_, **__: value

    properties = SimpleNamespace(
        name=name,
        major=capability[0],
        minor=capability[1],
        total_memory=gpu.capacity,
        multi_processor_count=132,
        L2_cache_size=50 * 2**20,
        shared_memory_per_block_optin=227 * 2**10,
    )
    return {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), constant(True)),
        **dict.fromkeys(("init", "empty_cache", "manual_seed", "manual_seed_all"), constant(None)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: gpu.used),
        "max_memory_allocated": lambda *_: gpu.peak_since_reset,
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda *_: (gpu.capacity - gpu.used, gpu.capacity),
        "device_count": constant(count),
        "get_device_name": constant(name),
        "get_device_capability": constant(capability),
        "get_device_properties": constant(properties),
        "current_device": lambda: gpu.thread.index,
        "set_device": set_device,
        "device": on_device,
        "device_of": lambda tensor: on_device(place_of(tensor)),
        "synchronize": synchronize,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "warns_of_syncs", mode == "warn"),
        "Stream": bound(Stream),
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda *_: gpu.stream,
        "default_stream": constant(gpu.default_stream),
        "Event": bound(Event),
        "CUDAGraph": bound(Graph),
        "graph": capturing,
        "is_current_stream_capturing": lambda: gpu.graph is not None,
    }


def _interpret(kernel, grid, args, options):
    """The interpreter cannot do bfloat16, so it is given float32 copies of those storages."""
    copies = {}

    def widened(value):
        if not (isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16):
            return value
        whole = value.new_empty(0).set_(value.untyped_storage())
        _, wide = copies.setdefault(whole.data_ptr(), (whole, whole.float()))
        return wide.as_strided(value.shape, value.stride(), value.storage_offset())

    with _on_the_host(), torch.inference_mode():
        options = {key: widened(value) for key, value in options.items()}
        interpret(kernel, grid, *map(widened, args), **options)
        for whole, wide in copies.values():
            whole.data.copy_(wide)


def triton_patches(gpu):
    if importlib.util.find_spec("triton") is None:
        return []
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    def launch(kernel, *args, grid, warmup=False, **options):
        tensors = list(tensors_in([*args, *options.values()]))
        if any(place_of(tensor) != gpu.resolve("cuda") for tensor in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        options = {key: value for key, value in options.items() if key in kernel.arg_names}
        options |= {key: False for key in options if key == "HAS_PTX"}
        run = partial(_interpret, kernel, grid, args, options)
        gpu.launch(f"triton {kernel.fn.__name__}", tensors, [])  # which it writes is not known
        if gpu.graph is not None:
            with _on_the_host():
                gpu.graph.save(tensors)
            gpu.graph.add(run, [])
        if gpu.arithmetic:
            run()

    def first_configuration(tuner, *args, **options):
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        return tuner.fn.run(*args, **options, **tuner.prune_configs(options)[0].kwargs)

    return [
        patch.object(JITFunction, "run", launch),
        patch.object(Autotuner, "run", first_configuration),
    ]
