"""torch's operators as a GPU would take them: which launch a kernel, and which stop the host."""

from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fake_cuda.device import HOST, allocation_of, place_of, tensors_in
from fake_cuda.tensors import Tensors

aten = torch.ops.aten
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_ALIASES = {"_unsafe_view", "set_", "lift_fresh", "is_same_size"}
_WAITING = {  # the host needs a value, a size or an error code
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "histc"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
    *("cholesky", "cholesky_inverse", "linalg_pinv"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}  # 1st factor
_USUALLY_FALSE = {"any", "ne", "isnan", "isinf"}


@cache
def _describe(func):
    """Its name, whether it only makes a view, and the arguments that it writes."""
    name, arguments = func.overloadpacket.__name__, list(enumerate(func._schema.arguments))
    written = [(n, each.name) for n, each in arguments if each.alias_info and each.is_write]
    is_view = func.is_view or name in _ALIASES or torch.Tag.inplace_view in func.tags
    return name, is_view, written


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


def _in_tf32(x):
    """With the last 13 bits of each float32 dropped, as tensor cores read it."""
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


def _is_mask(index):
    return index is not None and index.dtype == torch.bool


class Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self._shapes = gpu, {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        gpu, (name, is_view, written) = self.gpu, _describe(func)
        if is_view:
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        reads = list(tensors_in([*args, *kwargs.values()]))
        writes = list(tensors_in(args[n] if n < len(args) else kwargs[key] for n, key in written))
        place = self._place(name, args, kwargs, reads)
        if name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            if {place.type, place_of(source).type} == {"cpu", "cuda"}:
                return self._transfer(func, args, kwargs, source, place)
        if place.type != "cuda":
            if name not in _NO_KERNEL and any(place_of(t) == HOST for t in reads):
                gpu.use(gpu.host, name, [t for t in reads if place_of(t) == HOST], writes)
            return func(*args, **kwargs)

        if func.namespace == "mkldnn":
            raise NotImplementedError(f"Could not run '{func}' with the 'CUDA' backend.")
        if func.namespace == "quant":  # its body launches the kernels
            with torch._C._EnableTorchFunction(), Tensors(gpu), self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        if gpu.graph is not None:
            gpu.graph.save(writes)
        is_tf32 = name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"
        run = partial(self._compute, func, args, kwargs, is_tf32)
        result = run() if gpu.arithmetic else self._shape_only(func, args, kwargs, writes)
        made = list(tensors_in([result]))
        for tensor in made:
            gpu.allocate(tensor, place)
        if name not in _NO_KERNEL:
            gpu.launch(name, reads, writes or made)
            if gpu.graph is not None:
                gpu.graph.add(run, [] if writes else made)
        if cause := self._cause_of_wait(func, name, args, kwargs):
            gpu.wait(cause)
        if not gpu.arithmetic and made and made[0].dtype == torch.bool:
            allocation_of(made[0]).truth = self._truth(name, reads)
        return result

    def _place(self, name, args, kwargs, reads):
        """Where the result lies. Refuses arguments on different devices."""
        if kwargs.get("device") is not None or not reads:
            asked, ambient = kwargs.get("device"), self.gpu.thread.place
            is_on_gpu = ambient.type == "cuda" and asked == self.gpu.backing
            return ambient if is_on_gpu else asked or HOST
        if name in ("copy_", "_to_copy"):
            return place_of(args[0])
        if name in _INDEXING:  # indices may come from the host
            indices = [t for t in tensors_in(args[1]) if place_of(t) != HOST]
            reads = [args[0], *indices, *tensors_in(args[2:])]
        places = {place_of(t) for t in reads if t.dim() or place_of(t) != HOST}
        if len(places) > 1 and any(place.type == "cuda" for place in places):
            raise RuntimeError(f"Expected all tensors to be on the same device: {name}, {places}")
        return places.pop() if places else HOST

    def _transfer(self, func, args, kwargs, source, place):
        """A copy between the host and the device."""
        gpu, in_place = self.gpu, func is aten.copy_.default
        is_async = any(args[2:]) or kwargs.get("non_blocking", False)
        if in_place:
            target = args[0]
        else:
            real = gpu.backing if place.type == "cuda" else HOST
            layout = kwargs.get("memory_format")
            dtype = kwargs.get("dtype")
            target = torch.empty_like(source, dtype=dtype, device=real, memory_format=layout)
            if place.type == "cuda" or is_async:  # torch pins what it fetches without waiting
                gpu.allocate(target, place)
        on_host = target if place == HOST else source
        is_pinned = allocation_of(on_host) is not None and (
            on_host.is_contiguous() or on_host.stride() == source.stride() == target.stride()
        )
        way = "out" if place == HOST else "in"
        gpu.count("moved", f"{way}, {'pinned' if is_pinned else 'pageable'}", on_host.nbytes)
        if gpu.graph is not None:
            gpu.graph.save([target])
            gpu.graph.add(partial(target.copy_, source), [])
        gpu.launch(f"copy {way}", [source], [target])
        if not is_async or (way == "out" and not is_pinned) or (gpu.graph and not is_pinned):
            gpu.wait(f"copy {way}")
        if gpu.arithmetic:
            return target.copy_(source)
        return target.fill_(gpu.answer(source)) if place == HOST else target

    @staticmethod
    def _cause_of_wait(func, name, args, kwargs):
        if name in _WAITING:
            return "item" if name == "_local_scalar_dense" else name
        if func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
            return name
        if name not in _INDEXING:
            return None
        indices = list(tensors_in(args[1]))
        is_number = name != "index" and place_of(args[2]) == HOST
        if is_number and len(indices) == 1 and _is_mask(indices[0]):  # it becomes masked_fill
            return "indices from the host" if place_of(indices[0]) == HOST else None
        if any(map(_is_mask, indices)):
            return "boolean mask"
        if any(place_of(index) == HOST for index in indices):
            return "indices from the host"
        return "a number from the host" if is_number else None

    @staticmethod
    def _compute(func, args, kwargs, is_tf32):
        name = _describe(func)[0]
        if name in _PRODUCTS and func._overloadname.startswith("dtype"):  # only CUDA has out_dtype
            *factors, dtype = args
            plain = func.overloadpacket.out if "out" in kwargs else func.overloadpacket.default
            return plain(*(each.to(dtype) for each in factors), **kwargs)
        if is_tf32 and args[1].dtype == torch.float32:
            first = _PRODUCTS[name]
            args = *args[:first], *map(_in_tf32, args[first:])
        return func(*args, **kwargs)

    def _shape_only(self, func, args, kwargs, writes):
        """The result, without values. Working out shapes is slow, so it is done once for each."""
        name = _describe(func)[0]
        if name == "_local_scalar_dense":
            return self.gpu.answer(args[0])
        if name in ("equal", "allclose", "_linalg_check_errors"):
            return None if name.startswith("_") else True
        if name == "nonzero":
            return args[0].new_empty(args[0].numel(), args[0].dim(), dtype=torch.int64)
        if name == "masked_select":
            return args[0].new_empty(args[0].numel())
        if name == "_unique2":
            indices = torch.empty_like(args[0], dtype=torch.int64)
            return args[0].new_empty(args[0].numel()), indices, indices.flatten().clone()
        if name == "bincount":
            return args[0].new_empty(args[2] if len(args) > 2 else 1)
        if name in _INDEXING:
            indices = []
            for index in args[1]:
                if _is_mask(index):
                    indices += [args[0].new_empty(index.numel(), dtype=torch.int64)] * index.dim()
                else:
                    indices.append(index)
            args = args[0], indices, *args[2:]
        key = func, _signature(args), tuple(kwargs), _signature(list(kwargs.values()))
        if key not in self._shapes:
            result = self._compute(func, args, kwargs, False)
            if isinstance(result, torch.Tensor) and all(each.numel() for each in writes):
                self._shapes[key] = _signature(result)
            return result
        shape, strides, dtype = self._shapes[key]
        if writes and writes[0].shape != shape:  # an `out` that is to be resized
            return self._compute(func, args, kwargs, False)
        if writes:
            return writes[0]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    @staticmethod
    def _truth(name, reads):
        given = [allocation_of(t).truth for t in reads if _is_mask(t) and allocation_of(t)]
        if name in ("logical_not", "bitwise_not"):
            return not all(given)
        if name in ("_to_copy", "clone", "logical_or", "bitwise_or") and given:
            return any(given)
        return name not in _USUALLY_FALSE
