"""The package's presets that are targets, each as the scheme that it fixes."""

from quant.solver import Scheme
from quant.solver.activations import FP8_GROUPS, FP8_PER_TOKEN, INT8_PER_TOKEN, NVFP4
from quant.solver.float_levels import E2M1, E4M3
from quant.solver.storage import E4M3Scales, PowersOfTwo, Tiles

PRESETS = {
    "nvfp4a16": Scheme(4, 16, True, E4M3Scales(), E2M1),
    "nvfp4": Scheme(4, 16, True, E4M3Scales(), E2M1, NVFP4),
    "mxfp4a16": Scheme(4, 32, True, PowersOfTwo(), E2M1),
    "fp8_dynamic": Scheme(8, -1, True, codebook=E4M3, activations=FP8_PER_TOKEN),
    "fp8_block": Scheme(8, 128, True, Tiles(rows=128), E4M3, FP8_GROUPS),
    "w8a8": Scheme(8, -1, True, activations=INT8_PER_TOKEN),
    "w4a8": Scheme(4, 128, True, activations=INT8_PER_TOKEN),
}
ANY_GROUP_SIZE = ("w4a8",)  # the presets that follow `groupsize`
WEIGHT_TYPES = {
    **dict.fromkeys(("nvfp4a16", "nvfp4"), "FP4 (E2M1), with E4M3 scales under a global scale"),
    "mxfp4a16": "FP4 (E2M1), with scales that are powers of two",
    "fp8_dynamic": "FP8 (E4M3), with a scale for each row",
    "fp8_block": "FP8 (E4M3), with a scale for each block of 128 × 128",
}
