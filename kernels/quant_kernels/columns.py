"""The order in which kernels read a matrix's inputs.

Inputs are sorted by group, and each group is padded to whole *steps* of 32 inputs. So a kernel
meets one scale and one zero point at a time, whatever order the quantizer chose.
"""

import torch
from torch import Tensor

from quant_kernels.packing import WIDTHS, PackedWeight

STEP = 32


def sorted_columns(weight: PackedWeight, step: int = STEP) -> Tensor:
    """The input at each position of each padded group, or -1: int32 [groups, steps · step]."""
    if not weight.codebook.has_kernels:
        raise ValueError(f"Only the reference back end takes a {type(weight.codebook).__name__}.")
    g_idx, groups = weight.g_idx.long(), len(weight.scales)
    sizes = torch.bincount(g_idx, minlength=groups)
    positions = torch.arange(-(-int(sizes.max()) // step) * step, device=g_idx.device)
    columns = g_idx.new_full((groups, len(positions)), -1)
    columns[positions < sizes[:, None]] = g_idx.argsort(stable=True)
    return columns.int()


def is_in_order(columns: Tensor, inputs: int) -> bool:
    """Whether a kernel can read its inputs as they come."""
    return torch.equal(columns.flatten(), torch.arange(inputs).to(columns))


def unsorted(codes: Tensor, columns: Tensor | None, inputs: int) -> Tensor:
    """Codes [positions, N] in the order of `sorted_columns`, back in their own: [inputs, N]."""
    if columns is None:
        return codes
    return codes[columns.flatten().argsort()[-inputs:]]  # padding sorts first


def laid_out_bytes(outputs: int, inputs: int, bits: int, group_size: int) -> int:
    """A matrix's bytes in a kernel's layout, where a group has 4 bytes for its grid."""
    steps = -(-min(group_size, inputs) // STEP)
    return outputs * -(-inputs // group_size) * 4 * (1 + steps * (bits if bits in WIDTHS else 8))
