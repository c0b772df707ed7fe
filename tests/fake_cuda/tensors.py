"""What Python sees of tensors on the fake GPU: their device, and the calls that name one."""

import torch
from torch.overrides import TorchFunctionMode

from fake_cuda.device import HOST, allocation_of, place_of, tensors_in

_PROPERTIES = {
    "device": lambda place: place,
    "is_cuda": lambda place: place.type == "cuda",
    "is_cpu": lambda place: place.type == "cpu",
    "is_meta": lambda place: place.type == "meta",
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_UNTOUCHED = {"device", "_parse_to", "__set__", "size", "dim", "stride", "numel", "__len__"}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def _as_host_tensors(tensor, index, *value):
    """Lists and numbers, as torch treats them for a GPU. It would make meta tensors of them."""

    def converted(part):
        if type(part) is not list:
            return part
        return torch.tensor(part, dtype=None if part else torch.int64)

    index = tuple(map(converted, index)) if isinstance(index, tuple) else converted(index)
    if value and isinstance(value[0], int | float):
        value = [torch.as_tensor(value[0], dtype=tensor.dtype)]
    return tensor, index, *value


class Tensors(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            answer = _PROPERTIES.get(getattr(func.__self__, "__name__", None))
            return answer(place_of(args[0])) if answer else func(*args)
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if method := getattr(self, f"on_{name.strip('_')}", None):
            return method(func, *args, **kwargs)

        places = map(place_of, tensors_in([*args, *kwargs.values()]))
        place = next((each for each in places if each.type == "cuda"), HOST)
        if name in ("__getitem__", "__setitem__") and not self.gpu.arithmetic:
            args = _as_host_tensors(*args)
        if kwargs.get("device") is not None:
            place = self.gpu.resolve(kwargs["device"])
            kwargs["device"] = self.gpu.backing if place.type == "cuda" else place
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != place.type:
            raise RuntimeError(f"Expected a '{place.type}' device type for generator")
        is_pinned = kwargs.pop("pin_memory", False)
        if name in _FROM_DATA and place.type == "cuda":
            data = args[-1]
            is_tensor = isinstance(data, torch.Tensor)
            made = data if is_tensor else func(*args, **kwargs | {"device": HOST})
            result = self._move(made, place, kwargs.get("dtype"), copy=name.endswith("new_tensor"))
        else:
            result = self._at(place, func, *args, **kwargs)
        if is_pinned:
            self.gpu.allocate(result, HOST)
        return result

    def _at(self, place, func, /, *args, **kwargs):
        thread = self.gpu.thread
        before, thread.place = thread.place, place
        try:
            return func(*args, **kwargs)
        finally:
            thread.place = before

    def _move(self, tensor, place, dtype=None, non_blocking=False, copy=False, memory_format=None):
        here = place_of(tensor)
        place = here if place is None else self.gpu.resolve(place)
        real = self.gpu.backing if place.type == "cuda" else place
        options = {"memory_format": memory_format} if memory_format else {}
        copy = copy or place != here
        return self._at(place, tensor.to, real, dtype, non_blocking, copy, **options)

    def on_to(self, _, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = place_of(args[0]), args[0].dtype, *args[1:]
        place, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        return self._move(tensor, place, dtype, non_blocking, copy, layout)

    def on_type_as(self, _, tensor, other):
        return self._move(tensor, place_of(other), other.dtype)

    def on_cpu(self, _, tensor):
        return self._move(tensor, HOST)

    def on_cuda(self, _, tensor, device="cuda", non_blocking=False):
        return self._move(tensor, device, non_blocking=non_blocking)

    def on_tolist(self, _, tensor):
        return self._readable(self._move(tensor.detach(), HOST)).tolist()

    def on_numpy(self, func, tensor, *args, **kwargs):
        if place_of(tensor).type == "cuda" and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self._at(HOST, func, self._readable(tensor), *args, **kwargs)

    on_array = on_numpy

    def _readable(self, tensor):
        if place_of(tensor) == HOST:
            self.gpu.use(self.gpu.host, "A read by the host", [tensor], [])
        return tensor

    def on_deepcopy(self, func, tensor, memo):
        if place_of(tensor).type != "cuda":
            return self._at(HOST, func, tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def on_get_device(self, _, tensor):
        return -1 if place_of(tensor).index is None else place_of(tensor).index

    def on_is_pinned(self, _, tensor):
        return place_of(tensor) == HOST and allocation_of(tensor) is not None

    def on_pin_memory(self, _, tensor):
        if place_of(tensor) != HOST:
            raise RuntimeError("cannot pin: only dense CPU tensors can be pinned")
        pinned = tensor if allocation_of(tensor) else tensor.clone()
        self.gpu.allocate(pinned, HOST)
        return pinned


def record_stream(tensor, stream):
    if place_of(tensor).type != "cuda":
        raise NotImplementedError("Could not run 'aten::record_stream' on the CPU")
    allocation_of(tensor).recorded.add(stream)
