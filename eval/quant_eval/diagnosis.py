"""Tell rounding error from damage in one matrix, as functions of tensors.

Q [m, n] is what a checkpoint holds, and W [m, n] the float matrix that it should stand for.
"""

from torch import Tensor
from torch.nn import functional as F

from quant_kernels import PackedWeight

UNRELATED = 0.2  # a cosine below this is not rounding, at any bit-width
_SLACK = {2: 0.3, 3: 0.3, 4: 0.2}  # the error allowed on top, by the lowest bit-width; else 0.1


def cosine(q: Tensor, w: Tensor) -> float:
    return float(F.cosine_similarity(q.flatten(), w.flatten(), dim=0, eps=1e-30))


def relative_error(q: Tensor, w: Tensor) -> float:
    return float((q - w).norm() / w.norm().clamp(min=1e-30))


def damage(q: Tensor, w: Tensor, rounded: Tensor, least_bits: int) -> str | None:
    """Why Q is no rounding of W, if it is none. `rounded` is W at its nearest levels.

    A solver leaves weights further from W than that, on purpose: it also makes up for other
    matrices, of which the coarsest has `least_bits`. So the limits are wide.
    """
    error = relative_error(q, w)
    expected = relative_error(rounded, w)
    is_far = error > 3 * expected + _SLACK.get(least_bits, 0.1)
    is_unrelated = cosine(q, w) < UNRELATED and cosine(rounded, w) > 2 * UNRELATED
    if is_far or is_unrelated:
        return f"it is {error:.0%} from the reference, where rounding explains about {expected:.0%}"

    gain = float((q * w).sum() / w.square().sum().clamp(min=1e-30))
    is_fine_grid = least_bits >= 4 and expected < 0.25  # a coarse one changes the gain itself
    if is_fine_grid and w.any() and not 0.8 < gain < 1.2:
        return f"it is {gain:.2f} times as strong as the reference"

    rows = _outliers(q, w, rounded, dim=1, least_error=0.8)
    columns = _outliers(q, w, rounded, dim=0, least_error=1.0)
    # A single column may take up the errors of others. A lost word of codes spoils a run of them.
    nearby = F.avg_pool1d(columns[None].float(), kernel_size=5, stride=1, padding=2)[0]
    columns &= nearby > 0.7
    for side, wrong in (("rows", rows), ("columns", columns)):
        if wrong.any():
            count = int(wrong.sum())
            first = int(wrong.nonzero()[0])
            return f"{count} of its {side}, from number {first} on, are unlike the reference's"
    return None


def _outliers(q: Tensor, w: Tensor, rounded: Tensor, dim: int, least_error: float) -> Tensor:
    """A mask of the rows (`dim=1`) or columns (`dim=0`) of Q that are far from those of W.

    That is far beyond both their own rounding error and the error of the others.
    """
    sizes = w.norm(dim=dim)
    sizes = sizes.clamp(min=float(sizes.median()) + 1e-30)  # a small one's error means little
    errors = (q - w).norm(dim=dim) / sizes
    rounding_errors = (rounded - w).norm(dim=dim) / sizes
    floor = max(least_error, 5 * float(errors.median()))
    return errors > (4 * rounding_errors).clamp(min=floor)


def zero_offset(weight: PackedWeight, reference: Tensor | None) -> tuple[float, float]:
    """How many levels too high the weights lie on average, and the standard error of that.

    Without W, their true mean is taken as 0.
    """
    groups = weight.g_idx.long()
    steps = weight.codes().float() - weight.zeros()[groups]
    if reference is not None:
        steps -= (reference.T / weight.scales.float()[groups]).nan_to_num().clamp(-256, 256)
    by_input = steps.mean(1)
    return float(steps.mean()), float(by_input.std()) / len(by_input) ** 0.5
