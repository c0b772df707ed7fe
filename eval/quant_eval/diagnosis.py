"""Telling rounding from damage in one matrix, as functions of tensors.

Q [m, n] is what a checkpoint holds, and W [m, n] the float matrix that it should stand for.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import PackedWeight

UNRELATED = 0.2  # a cosine below this is not rounding, at any width
_SLACK = {2: 0.3, 3: 0.3, 4: 0.2}


def cosine(q: Tensor, w: Tensor) -> float:
    return float(F.cosine_similarity(q.flatten(), w.flatten(), dim=0, eps=1e-30))


def relative_error(q: Tensor, w: Tensor) -> float:
    return float((q - w).norm() / w.norm().clamp(min=1e-30))


def damage(q: Tensor, w: Tensor, rounded: Tensor, least_bits: int) -> str | None:
    """Why Q is no rounding of W, if it is none. `rounded` is W at its nearest levels.

    A solver leaves weights further from W than that, on purpose: it also makes up for other
    matrices, of which the narrowest has `least_bits`. So the limits are wide.
    """
    error, expected = relative_error(q, w), relative_error(rounded, w)
    if (
        error > 3 * expected + _SLACK.get(least_bits, 0.1)
        or cosine(q, w) < UNRELATED < cosine(rounded, w) / 2
    ):
        return f"it is {error:.0%} from the reference, where rounding explains about {expected:.0%}"
    gain = float((q * w).sum() / w.square().sum().clamp(min=1e-30))
    if least_bits >= 4 and expected < 0.25 and w.any() and not 0.8 < gain < 1.2:
        return f"it is {gain:.2f} times as strong as the reference"
    for side, dim, least in (("rows", 1, 0.8), ("columns", 0, 1.0)):
        sizes = w.norm(dim=dim)
        sizes = sizes.clamp(min=float(sizes.median()) + 1e-30)
        errors, floors = ((each - w).norm(dim=dim) / sizes for each in (q, rounded))
        wrong = errors > (4 * floors).clamp(min=max(least, 5 * float(errors.median())))
        if side == "columns":  # single ones may take up others' errors; a lost word takes a run
            wrong &= F.avg_pool1d(wrong[None].float(), 5, 1, 2)[0] > 0.7
        if wrong.any():
            first = int(wrong.nonzero()[0])
            return (
                f"{int(wrong.sum())} of its {side}, from number {first} on, are unlike the "
                "reference's"
            )
    return None


def zero_offset(weight: PackedWeight, reference: Tensor | None) -> tuple[float, float]:
    """How many levels too high the weights lie on average, and the standard error of that.

    Without W, their true mean is taken as 0.
    """
    groups = weight.g_idx.long()
    steps = weight.codes().float() - weight.zeros()[groups]
    if reference is not None:
        steps -= (reference.T / weight.scales.float()[groups]).nan_to_num().clamp(-256, 256)
    return float(steps.mean()), float(steps.mean(1).std()) / len(steps) ** 0.5


def likeliest_groups(weight: PackedWeight, reference: Tensor) -> tuple[Tensor, float]:
    """For each input, the group whose grids make its codes point most nearly as W's column does.

    Also returns the misfit that is then left, as a share of the misfit under `g_idx`.
    """
    codes, scales, zeros = weight.codes().float(), weight.scales.float(), weight.zeros().float()
    fit = weight.dequantize()
    gains = (fit.norm(dim=1) / reference.norm(dim=1)).nan_to_num(1.0, 1.0)  # rows may be rescaled
    w = F.normalize(reference.T * gains, dim=1)
    squares = scales.square()
    products = (w * codes) @ scales.T - w @ (scales * zeros).T
    sizes = codes.square() @ squares.T - 2 * codes @ (squares * zeros).T
    misfits = 1 - products / (sizes + (squares * zeros.square()).sum(1)).clamp(min=1e-30).sqrt()
    best = misfits.min(1)
    now = misfits.gather(1, weight.g_idx.long()[:, None])
    return best.indices.to(torch.int32), float(best.values.sum() / now.sum().clamp(min=1e-9))
