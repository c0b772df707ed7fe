"""A fake GPU for a CPU build of torch, so that tests run the `cuda` branches and count costs.

    with fake_cuda() as gpu:
        x = torch.randn(64, 64, device="cuda")
        with gpu.counting() as counts:
            work(x)
    assert counts.launches.total() < 100 and not counts.syncs, counts

Values are computed on the host, and Triton's kernels by its interpreter. CUDA's rules hold: devices
do not mix, memory runs out at `capacity`, a graph cannot wait for the host, and a race between
streams raises `Race`. See `Counts` for what is counted.

With `arithmetic=False` tensors on the device have no values, so real sizes take no time or memory.
The host then reads 1.0 for a float, 0 for an integer, and True, but False from `any`, `!=`, `isnan`
and `isinf`. Masks select everything. Set `gpu.answer` to a function of the tensor for other values.

It does not know CUDA's numerics (TF32 apart), how many kernels a library call takes, or timing.
"""

import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # on import it would ask the fake device too much

from fake_cuda.device import Counts, Gpu
from fake_cuda.interface import cuda_functions, triton_patches
from fake_cuda.operators import Operators
from fake_cuda.streams import Race
from fake_cuda.tensors import Generator, Tensors, record_stream
from quant_kernels import table, trellis

__all__ = ["Counts", "Race", "fake_cuda"]


@contextmanager
def fake_cuda(capacity=80 * 2**30, capability=(9, 0), count=1, arithmetic=True):
    """Yields the `Gpu`. Its `count` devices share one `capacity`, in bytes, and their streams."""
    gpu = Gpu(capacity, arithmetic)
    run_thread, run_backward = threading.Thread.run, torch.autograd._engine_run_backward

    def in_thread(thread):  # torch's modes belong to a thread
        with Tensors(gpu), Operators(gpu):
            run_thread(thread)

    def in_backward(*args, **kwargs):  # so that hooks see the device too
        with Tensors(gpu):
            return run_backward(*args, **kwargs)

    with ExitStack() as stack:
        for each in (
            patch.multiple(torch.cuda, **cuda_functions(gpu, capability, count)),
            patch.object(torch, "Generator", Generator),
            patch.object(torch.Tensor, "record_stream", record_stream),
            patch.object(threading.Thread, "run", in_thread),
            patch.object(torch.autograd, "_engine_run_backward", in_backward),
            *triton_patches(gpu),
            Tensors(gpu),
            Operators(gpu),
        ):
            stack.enter_context(each)
        tables = table.levels_on, table.bounds_on, table.search_arrays
        for cached in (trellis.state_values, trellis._sylvester, *tables):  # of this GPU's tensors
            stack.callback(cached.cache_clear)
        yield gpu
    if gpu.late_races:
        raise Race(gpu.late_races[0])
