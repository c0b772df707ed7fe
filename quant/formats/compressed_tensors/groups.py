"""The `config_groups` of a config: which one a module is in, and its `weights` as a scheme."""

import re
from collections.abc import Mapping
from typing import Any

from quant.formats.base import InvalidCheckpoint
from quant.solver import Scheme
from quant.solver.float_levels import E2M1, E4M3
from quant.solver.storage import E4M3Scales, PowersOfTwo, Tiles

INTEGER_BITS = (2, 3, 4, 5, 6, 8)


def group_of(groups: Mapping[str, Any], name: str) -> Any:
    """A module's group, or a `KeyError`.

    As in the package, its name goes first, then the patterns in sorted order, and then its class.
    """
    for group in reversed(list(groups.values())):  # a large MoE names thousands of modules
        if name in group["targets"]:
            return group
    by_target = {target: group for group in groups.values() for target in group["targets"]}
    patterns = [
        target
        for target in sorted(by_target)
        if target.startswith("re:") and re.match(target.removeprefix("re:"), name)
    ]
    # The name only hints at the class: NeoX's `embed_out` is a Linear, and `wte` an Embedding.
    classes = ["Embedding", "Linear"] if "embed" in name else ["Linear", "Embedding"]
    for target in (*patterns, *classes):
        if target in by_target:
            return by_target[target]
    raise KeyError(name)


def weight_settings(scheme: Scheme) -> dict[str, Any]:
    """A group's `weights`."""
    is_whole_row, storage = scheme.group_size == -1, scheme.storage
    settings = {
        "num_bits": scheme.bits,
        "type": "int" if scheme.codebook.is_uniform else "float",
        "symmetric": scheme.symmetric,
        "strategy": "channel" if is_whole_row else "group",
        "group_size": None if is_whole_row else scheme.group_size,
    }
    if isinstance(storage, Tiles):
        tile = [storage.rows, scheme.group_size]
        return settings | {"strategy": "block", "group_size": None, "block_structure": tile}
    if isinstance(storage, E4M3Scales):
        return settings | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    if isinstance(storage, PowersOfTwo):
        return settings | {"scale_dtype": "torch.uint8"}
    return settings


def weight_scheme(weights: Mapping[str, Any]) -> Scheme:
    """The inverse of `weight_settings`. Settings that are absent raise a `KeyError`."""
    bits, kind, strategy = weights["num_bits"], weights.get("type", "int"), weights.get("strategy")
    symmetric = bool(weights.get("symmetric", True))
    if strategy == "tensor":
        raise InvalidCheckpoint("it has one scale for a whole matrix, which is not run here")
    if strategy == "block":
        rows, size = weights["block_structure"]
    else:
        rows, size = 1, -1 if strategy == "channel" else weights["group_size"]
    if type(bits) is not int or bits not in INTEGER_BITS:
        raise InvalidCheckpoint(f"its config has bits={bits}, not one of {INTEGER_BITS}")
    if type(size) is not int or not (size > 0 or size == -1):
        raise InvalidCheckpoint(f"its config has group_size={size}")
    if type(rows) is not int or rows < 1:
        raise InvalidCheckpoint(f"its config has blocks of {rows} rows")
    match kind, bits, size, rows:
        case "int", _, _, 1:
            return Scheme(bits, size, symmetric)
        case "float", 4, 16, 1 if symmetric:
            return Scheme(bits, size, True, E4M3Scales(), E2M1)
        case "float", 4, 32, 1 if symmetric:
            return Scheme(bits, size, True, PowersOfTwo(), E2M1)
        case "float", 8, _, 1 if symmetric and weights.get("scale_dtype") != "torch.uint8":
            return Scheme(bits, size, True, codebook=E4M3)
        case "float", 8, _, _ if symmetric and rows > 1:
            return Scheme(bits, size, True, Tiles(rows=rows), E4M3)
    raise InvalidCheckpoint(f"its {bits}-bit {kind} codes, scaled by {strategy}, are not run here")
