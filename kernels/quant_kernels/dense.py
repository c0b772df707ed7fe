"""Float products, by the fastest route that keeps float32 sums."""

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.gemm import STRIPS, add_product

_WEIGHTS_AT_ONCE = 2**22  # oneDNN makes its own copy of the weights that it is given


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN for float32 on a CPU, where torch's default can be far slower."""
    wants_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if (
        x.is_cpu
        and x.dtype == torch.float32
        and x.numel() >= 2**14
        and weight.numel() >= 2**14
        and not wants_gradient
        and torch.backends.mkldnn.is_available()
    ):
        rows = max(64, _WEIGHTS_AT_ONCE // weight.shape[1] // 64 * 64)
        if len(weight) <= rows:
            return _through_onednn(x, weight, bias)
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], len(weight))
        for start in range(0, len(weight), rows):
            span = slice(start, start + rows)
            y[..., span] = _through_onednn(x, weight[span], None if bias is None else bias[span])
        return y
    return F.linear(x, weight, bias)


def _through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")


def add_outer_products(total: Tensor, a: Tensor, b: Tensor, scale: Tensor | None = None) -> None:
    """total [M, N] += aᵀb for a [tokens, M] and b [tokens, N], with exact float32 products.

    If `a is b`, only the lower triangle of `total` is sure to be complete. `scale` is a scalar on
    the product, for values that were divided to fit float16's range.
    """
    symmetric = a is b
    if a.dtype == b.dtype and has_tensor_cores(a):
        strip = STRIPS["cuda"]
        for start in range(0, len(total), strip):
            rows = slice(start, start + strip)
            columns = slice(rows.stop if symmetric else None)
            product = torch.mm(a[:, rows].T, b[:, columns], out_dtype=torch.float32)
            if scale is None:
                total[rows, columns].add_(product)
            else:
                total[rows, columns].addcmul_(product, scale)
        return
    library = native.bfloat16_library()
    if library and a.is_cpu and a.dtype == b.dtype == torch.bfloat16 and scale is None:
        a = a.contiguous()
        b = a if symmetric else b.contiguous()
        arguments = a.data_ptr(), b.data_ptr(), total.data_ptr(), len(a), *total.shape
        if not library.quant_gram(*arguments, torch.get_num_threads()):
            raise MemoryError("no memory for the packed activations")
        return
    a = a.float()
    b = a if symmetric else b.float()
    add_product(total, a.T if scale is None else a.T * scale, b, lower=symmetric)


def has_tensor_cores(x: Tensor) -> bool:
    """Whether x is on a GPU that multiplies its 16-bit type in hardware, with float32 sums."""
    least = {torch.float16: (7, 0), torch.bfloat16: (8, 0)}.get(x.dtype)
    return x.is_cuda and least is not None and torch.cuda.get_device_capability(x.device) >= least


def is_finite(tensor: Tensor) -> bool:
    """Whether no value is a NaN or an infinity, without a mask as large as the tensor."""
    return not tensor.numel() or all(bool(end.isfinite()) for end in tensor.aminmax())


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
