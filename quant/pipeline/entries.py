"""A block's solutions as the journal holds them, whatever the target is.

An entry holds each matrix packed, with the factors that divide its inputs.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from quant.errors import Refusal
from quant.pipeline.journal import Entry
from quant.pipeline.plan import Plan
from quant.solver import Quantized, Solution
from quant_kernels import PackedWeight

FACTORS = "input_factors"
_PARTS = ("qweight", "qzeros", "scales", "g_idx", "units")


def to_tensors(plan: Plan, solutions: dict[str, Solution]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, solution in solutions.items():
        parts = solution.quantized.pack(plan.schemes[name].bits).tensors()
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        if solution.factors is not None:
            tensors[f"{name}.{FACTORS}"] = solution.factors.clone()
    return tensors


def packed_weight(plan: Plan, name: str, tensors: Mapping[str, Tensor]) -> PackedWeight:
    parts = {part: tensors[key] for part in _PARTS if (key := f"{name}.{part}") in tensors}
    return PackedWeight(**parts, bits=plan.schemes[name].bits, codebook=plan.schemes[name].codebook)


def to_records(plan: Plan, index: int, solutions: dict[str, Solution]) -> list[dict[str, Any]]:
    """The `layers` of results.json."""
    writers = []
    if index < len(plan.blocks):
        prefix = plan.source.block_names[index]
        writers = [f"{prefix}.{name}" for name in plan.blocks[index].writers]
    return [
        {
            "name": name,
            "bits": plan.schemes[name].bits,
            "groupsize": plan.schemes[name].group_size,
            "damping": solution.damping,
            "attempts": solution.attempts,
            "error": solution.error,
            "tuning_gain": solution.tuning_gain,
            "scaled": solution.factors is not None,
            "adds_to_residual": name in writers,
        }
        for name, solution in solutions.items()
    ]


def grid_tensors(plan: Plan, solutions: dict[str, Solution]) -> dict[str, Tensor]:
    """Only the grids and factors, which in the last entry replace those of earlier ones."""
    tensors = to_tensors(plan, solutions)
    return {key: each for key, each in tensors.items() if not key.endswith((".qweight", ".g_idx"))}


def read_entry(plan: Plan, index: int) -> Entry:
    entry = plan.journal.read(index)
    if entry is None:
        raise Refusal(f"A file of {plan.journal.out} has vanished. Run again, to redo it.")
    return entry


def read_solutions(plan: Plan, index: int) -> dict[str, Solution]:
    """A journaled block's solutions, on the model's device."""
    entry, device = read_entry(plan, index), plan.source.runtime.device
    tensors = {name: tensor.to(device) for name, tensor in entry.tensors.items()}
    solutions = {}
    for layer in entry.record["layers"]:
        name = layer["name"]
        quantized = Quantized.unpack(packed_weight(plan, name, tensors))
        solutions[name] = Solution(quantized, tensors.get(f"{name}.{FACTORS}"), layer["error"])
    return solutions


def restored_block(plan: Plan, index: int) -> nn.Module:
    """A finished block, exactly as quantizing left it."""
    block = plan.source.block(index)
    for name, solution in read_solutions(plan, index).items():
        layer: Any = block.get_submodule(name.removeprefix(f"{plan.source.block_names[index]}."))
        layer.weight = solution.weight(plan.source.runtime.dtype)
    return block
