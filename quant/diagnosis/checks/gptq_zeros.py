"""Check which of GPTQ's two conventions the zero points follow.

Version 1 stores each zero point minus one. In the wrong convention, every weight is a level off.
"""

import math
import statistics
from functools import partial

from quant.diagnosis.checkpoint import Checkpoint, float_matrix
from quant.diagnosis.findings import CONFIG, Findings
from quant.formats.gptq import Gptq, version_settings
from quant.formats.reader import Reader
from quant.model import LazyModel
from quant_eval.diagnosis import zero_offset
from quant_kernels import PackedWeight

_CLEAR = 0.1  # a standard error, in levels, below which a matrix's own offset is trusted


def check_zeros(checkpoint: Checkpoint, reference: LazyModel | None, findings: Findings) -> None:
    model = checkpoint.open()
    reader = model.packed
    assert reader
    offsets = {}  # how many levels too high each matrix lies, and the standard error of that
    constant = {}  # the same, exactly, for a matrix whose zero points are all alike
    for name in [name for name in model.shapes if name in reader.names]:
        weight = reader.matrix(name)
        assert isinstance(weight, PackedWeight)
        offsets[name] = zero_offset(weight, float_matrix(reference, name) if reference else None)
        zeros = weight.zeros().unique()
        if len(zeros) == 1:
            constant[name] = reader.schemes[name].middle - int(zeros)

    if any(reader.schemes[name].symmetric for name in offsets.keys() - constant.keys()):
        findings.add("wrong_config", CONFIG, "sym is true, but zero points vary.", repaired=True)
        for settings in (checkpoint.settings, *checkpoint.settings["dynamic"].values()):
            settings["sym"] = False
    if len(constant) == len(offsets):  # a symmetric grid has only one right answer
        shifts = {name: shift for name, shift in constant.items() if abs(shift) == 1}
    else:
        shifts = _estimated_shifts(offsets, is_measured=reference is not None)
    if shifts:
        _repair(checkpoint, reader, shifts, findings)


def _estimated_shifts(offsets: dict[str, tuple[float, float]], is_measured: bool) -> dict[str, int]:
    """1 or −1 for each matrix that lies a level too high or too low.

    A matrix takes the median offset if its own is noisy, or was measured with no reference.
    """
    means = [mean for mean, _ in offsets.values()]
    usual = _whole_level(statistics.median(means), statistics.pstdev(means) / math.sqrt(len(means)))
    shifts = {}
    for name, (mean, error) in offsets.items():
        shift = _whole_level(mean, error) if is_measured and error < _CLEAR else usual
        if shift:
            shifts[name] = shift
    return shifts


def _whole_level(offset: float, error: float) -> int:
    """−1 or 1 if the offset is surely that, given its standard error; else 0."""
    is_near_one = 0.6 < abs(offset) < 1.45
    is_far_from_zero = abs(offset) - 3 * error > 0.3
    return round(offset) if is_near_one and is_far_from_zero else 0


def _repair(
    checkpoint: Checkpoint, reader: Reader, shifts: dict[str, int], findings: Findings
) -> None:
    """Switch to the other version if that explains every shift, or else shift the zero points."""
    format = reader.format
    assert isinstance(format, Gptq)
    other_version, its_shift = (2, -1) if format.version == 1 else (1, 1)
    is_mislabelled = shifts == dict.fromkeys(reader.names, its_shift)
    direction = "high" if next(iter(shifts.values())) > 0 else "low"
    cause = f": they are version {other_version}, not {format.version}" if is_mislabelled else ""
    evidence = (
        f"In {len(shifts)} of {len(reader.names)} matrices the weights lie one level too "
        f"{direction}. The zero points are read in the wrong convention{cause}."
    )
    for name in shifts:
        findings.add("zero_convention", name, evidence, repaired=True)
    if is_mislabelled:
        checkpoint.settings |= version_settings(other_version)
        return
    for name, shift in shifts.items():
        outputs = checkpoint.tensors.stored[f"{reader.on_disk[name]}.scales"].shape[1]
        bits = reader.schemes[name].bits
        shifted = partial(format.shifted_zeros, bits=bits, outputs=outputs, shift=shift)
        checkpoint.tensors.change(f"{reader.on_disk[name]}.qzeros", shifted)
