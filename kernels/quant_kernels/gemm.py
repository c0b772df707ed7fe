"""GEMM: adding a float32 matrix product to a matrix in place, for operands with any strides."""

from ctypes import Structure, byref, c_float, c_int64, c_void_p

from torch import Tensor

from quant_kernels import native

STRIPS = {"cpu": 256, "cuda": 2048}  # rows of a triangle that torch computes at once


class _Matrix(Structure):
    _fields_ = (("values", c_void_p), ("row_stride", c_int64), ("column_stride", c_int64))


class _Gemm(Structure):
    _fields_ = (
        ("a", _Matrix),
        ("b", _Matrix),
        ("out", c_void_p),
        *((name, c_int64) for name in ("out_stride", "rows", "columns", "depth")),
        *((name, c_int64) for name in ("is_lower", "in_int16")),
        ("alpha", c_float),
        ("scratch", c_void_p),
    )


def add_product(
    out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, lower: bool = False, int16: bool = False
) -> None:
    """out [m, n] += alpha · a [m, k] · b [k, n]. All three may have a batch dimension in front.

    `lower` leaves what lies above the diagonal as it is, which halves the work. `out` may be
    another part of the same tensor as `a` or `b`. `int16` lets an x86 processor round the operands;
    see `precision.int16_products`.
    """
    if (*a.shape[:-1], b.shape[-1]) != out.shape or a.mT.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"{list(a.shape)} times {list(b.shape)} is not {list(out.shape)}.")
    if not (a.numel() and b.numel()):
        return
    if not lower and out.stride(-1) != 1:
        out, a, b = out.mT, b.mT, a.mT
    is_native = out.stride(-1) == 1 and native.beats_torch(out, a, b)
    if is_native and (lower or int16 or not native.prefers_mkl()):
        for own, left, right in zip(out, a, b, strict=True) if out.dim() == 3 else [(out, a, b)]:
            operands = (_Matrix(x.data_ptr(), *x.stride()) for x in (left, right))
            sizes = own.stride(0), *own.shape, len(right)
            gemm = _Gemm(*operands, own.data_ptr(), *sizes, lower, int16, alpha)
            native.run("quant_gemm", native.kernels(), byref(gemm))
    elif lower:
        strip = STRIPS[out.device.type]
        for start in range(0, out.shape[-2], strip):
            rows = slice(start, start + strip)
            product = a[..., rows, :] @ b[..., : rows.stop]
            out[..., rows, : rows.stop].add_(product.tril_(start), alpha=alpha)
    elif out.dim() == 3:
        out.baddbmm_(a, b, alpha=alpha)
    else:
        out.addmm_(a, b, alpha=alpha)
