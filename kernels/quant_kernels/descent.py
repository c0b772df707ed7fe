"""Coordinate descent on the codes of a matrix whose grids are fixed.

The *pull* on a weight is how far it should move with all the others fixed: ((T − Q) H)_ij / H_jj.
Moving the weight of column k by δ lowers the pull in column j by δ times their *coupling*,
H_kj / H_jj. So the pull is kept up to date, and never formed again.
"""

from ctypes import Structure, byref, c_int64, c_void_p

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend
from quant_kernels.codebook import UNIFORM, Codebook
from quant_kernels.gemm import add_product
from quant_kernels.precision import float32_products
from quant_kernels.sweep import BLOCK, Block, Grids, sweep_on_grids
from quant_kernels.table import native_grid


class _Descent(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("pull", "codes", "scales", "coupling", "groups")),
        *((name, c_int64) for name in ("rows", "columns", "group_count", "top")),
        *((name, c_void_p) for name in ("moves", "tiles", "table")),
    )


@float32_products(tf32=True)
def descend_codes(
    codes: Tensor,
    pull: Tensor,
    scales: Tensor,
    groups: Tensor,
    coupling: Tensor,
    top: int,
    passes: int,
    backend: str = "auto",
    codebook: Codebook = UNIFORM,
) -> None:
    """`passes` times, move each column in turn to its best level. Changes `codes` and `pull`.

    `codes` (uint8) and `pull` are contiguous [m, n], `scales` is [m, groups], `groups` [n], and
    `coupling` bfloat16 [n, n]. All but `groups` may have one batch dimension in front.
    """
    codebook.check_top(top)
    if choose_backend(backend, codes.device).for_codebooks(codebook).name == "cpu":
        groups = groups.long().contiguous()
        tensors = pull, codes, scales.float().contiguous(), coupling.contiguous()
        top, table = native_grid(codebook.levels, top)
        sizes = *codes.shape[-2:], scales.shape[-1], top, None, None, table
        for own in zip(*tensors, strict=True) if codes.dim() == 3 else [tensors]:
            pointers = [tensor.data_ptr() for tensor in (*own, groups)]
            for _ in range(passes):
                native.run("quant_descend", native.kernels(), byref(_Descent(*pointers, *sizes)))
        return

    # Elsewhere a pass is a sweep whose target is the old Q, whose carry is the pull, and whose
    # feedback is the coupling. Its errors are the moves, negated. No zero point matters to a move.
    own_codes, own_pull, scales = (x.mT.contiguous() for x in (codes, pull, scales))
    zeros, each_group = torch.zeros_like(scales), groups.expand(*codes.shape[:-2], -1)
    errors, residuals = torch.empty_like(own_pull), torch.empty_like(own_pull)
    for _ in range(passes):
        old = scales.index_select(-2, groups).mul_(codebook.decode(own_codes))
        for start in range(0, len(groups), BLOCK):
            span = slice(start, start + BLOCK)
            rows = coupling[..., span, :].float()
            views = (x[..., span, :] for x in (old, own_pull, errors, residuals, own_codes))
            block = Block(*views, rows[..., span])  # type: ignore[call-arg]
            grids = Grids(scales, zeros, each_group[..., span])
            sweep_on_grids(block, grids, top, backend, codebook)
            add_product(own_pull, rows.mT, block.errors)
        del old
    codes.copy_(own_codes.mT)
    pull.copy_(own_pull.mT)
