"""Dense matmuls, by the fastest route that accumulates in float32."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.cpu import Arena
from quant_kernels.gemm import STRIPS, add_product
from quant_kernels.precision import allows_int16

_LEAST_ROWS = 32  # with fewer, packing the weights takes longer than our GEMM saves
_FRESH_BYTES = 2**25  # from which glibc maps fresh pages each time, so huge ones are far cheaper
_OUTPUTS = 3072  # at a time, so that their packed weights stay in cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through our own GEMM for float32 on x86, where torch's can be far slower."""
    rows = math.prod(x.shape[:-1])
    # Given a slice, such as each text's last token, torch would copy the weight for each text.
    flat = x.reshape(rows, x.shape[-1])
    operands = (x, weight) if bias is None else (x, weight, bias)
    if rows < _LEAST_ROWS or not native.beats_torch(*operands):
        return F.linear(flat, weight, bias).view(*x.shape[:-1], len(weight))
    size = 4 * rows * len(weight)
    y = Arena().take(size).view(x.dtype) if size >= _FRESH_BYTES else x.new_empty(size // 4)
    y = y.view(rows, len(weight))
    y[:] = 0 if bias is None else bias
    for out, own in zip(y.split(_OUTPUTS, 1), weight.split(_OUTPUTS), strict=True):
        add_product(out, flat, own.T, int16=allows_int16())
    return y.view(*x.shape[:-1], len(weight))


def add_outer_products(total: Tensor, a: Tensor, b: Tensor, scale: Tensor | None = None) -> None:
    """total [M, N] += aᵀb for a [tokens, M] and b [tokens, N], accumulated in float32.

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
    is_native = a.is_cpu and a.dtype == b.dtype == torch.bfloat16 and native.bfloat16_library()
    if is_native and scale is None:
        a = a.contiguous()
        b = a if symmetric else b.contiguous()
        native.run("quant_gram", a, b, total, len(a), *total.shape)
        return
    a = a.float()
    b = a if symmetric else b.float()
    left = a.T if scale is None else a.T * scale
    add_product(total, left, b, lower=symmetric, int16=allows_int16())


def has_tensor_cores(x: Tensor) -> bool:
    """Whether x is on a GPU that multiplies its 16-bit type in hardware, into float32."""
    least = {torch.float16: (7, 0), torch.bfloat16: (8, 0)}.get(x.dtype)
    return x.is_cuda and least is not None and torch.cuda.get_device_capability(x.device) >= least


def is_finite(tensor: Tensor) -> bool:
    """Whether no value is a NaN or an infinity, without a mask as large as the tensor."""
    if tensor.dtype.itemsize == 1:  # FP8 has no reductions
        tensor = tensor.bfloat16()
    return not tensor.numel() or all(bool(end.isfinite()) for end in tensor.aminmax())


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
