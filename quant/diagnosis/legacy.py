"""Read the bare state dicts of early tools, which have no config, as GPTQ checkpoints.

pyllama and the first GPTQ-for-LLaMa hold `scales` [N, 1], and `zeros` multiplied by the scales;
those become version 2. Later GPTQ-for-LLaMa is version 1.
"""

from typing import Any

from quant.formats.base import Shape
from quant.formats.gptq import Gptq, version_settings
from quant.model.overlay import Overlay
from quant_kernels import WIDTHS, pack

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
TENSORS = (*Gptq.suffixes, "zeros")


def convert_to_gptq(tensors: Overlay, shapes: dict[str, Shape]) -> dict[str, Any]:
    """Convert the tensors. Returns the settings, without the bit-width and the group size."""
    early = [name for name in shapes if f"{name}.zeros" in tensors.stored]
    for name in early:
        _pack_zeros(tensors, name, shapes[name])
    return {"quant_method": "gptq", "sym": False, **version_settings(2 if early else 1)}


def _pack_zeros(tensors: Overlay, name: str, shape: Shape) -> None:
    """Replace `zeros` by `qzeros`. If the other tensors do not fit, later checks miss `qzeros`."""
    outputs, inputs = shape
    scales_key, zeros_key = f"{name}.scales", f"{name}.zeros"
    for key in (scales_key, zeros_key):
        if key in tensors.stored and tensors.stored[key].shape in ((outputs,), (outputs, 1)):
            tensors.change(key, lambda grid: grid.reshape(1, -1))
    words = tensors.stored.get(f"{name}.qweight")
    scales = tensors.stored.get(scales_key)
    if words and scales and scales.shape == tensors.stored[zeros_key].shape:
        stored_bits = 8 * words.nbytes / (outputs * inputs)
        bits = min(WIDTHS, key=lambda each: abs(each - stored_bits))
        zeros = (tensors.one(zeros_key) / tensors.one(scales_key)).nan_to_num()
        qzeros = pack(zeros.round().clamp(0, 2**bits - 1).T, bits).T.contiguous()
        tensors.put(f"{name}.qzeros", qzeros.clone)
    tensors.drop(zeros_key)
