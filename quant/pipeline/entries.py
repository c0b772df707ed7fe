"""A block's solutions as the journal holds them, and the checkpoint that is made from those.

An entry holds each matrix packed, with the factors that divide its inputs. They are folded into
the norms and matrices that make those inputs only when the checkpoint is written, so that a
resumed run sees exactly the numbers that the first one did.
"""

from collections.abc import Iterator
from typing import Any

import xxhash
from torch import Tensor, nn

from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.files import written_aside
from quant.formats import gptq
from quant.formats.folder import side_contents, write_folder
from quant.pipeline.journal import Entry
from quant.pipeline.methods import describe
from quant.pipeline.plan import Plan
from quant.solver import Quantized, Solution, storable

_FACTORS = "input_factors"


def to_tensors(plan: Plan, solutions: dict[str, Solution]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, solution in solutions.items():
        scheme = plan.schemes[name]
        tensors |= gptq.tensors(name, solution.quantized.pack(scheme.bits), scheme)
        if solution.factors is not None:
            tensors[f"{name}.{_FACTORS}"] = solution.factors.clone()
    return tensors


def to_records(plan: Plan, index: int, solutions: dict[str, Solution]) -> list[dict[str, Any]]:
    """The `layers` of results.json."""
    in_block = index < len(plan.blocks)
    writers = (
        {f"{plan.source.block_names[index]}.{name}" for name in plan.blocks[index].writers}
        if in_block
        else ()
    )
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


def scale_tensors(solutions: dict[str, Solution]) -> dict[str, Tensor]:
    """Only the scales and factors, which in the last entry replace those of earlier ones."""
    tensors = {f"{k}.scales": s.quantized.scales.T.half() for k, s in solutions.items()}
    return tensors | {
        f"{k}.{_FACTORS}": s.factors.clone() for k, s in solutions.items() if s.factors is not None
    }


def _entry(plan: Plan, index: int) -> Entry:
    entry = plan.journal.read(index)
    if entry is None:
        raise Refusal(f"A file of {plan.journal.out} has vanished. Run again, to redo it.")
    return entry


def read_solutions(plan: Plan, index: int) -> dict[str, Solution]:
    """A journaled block's solutions, on the model's device."""
    entry, solutions = _entry(plan, index), {}
    tensors = {
        name: tensor.to(plan.source.runtime.device) for name, tensor in entry.tensors.items()
    }
    for layer in entry.record["layers"]:
        name, scheme = layer["name"], plan.schemes[layer["name"]]
        packed = gptq.from_tensors(name, tensors, scheme.bits, scheme.symmetric)
        solutions[name] = Solution(
            Quantized.unpack(packed), tensors.get(f"{name}.{_FACTORS}"), layer["error"]
        )
    return solutions


def restored_block(plan: Plan, index: int) -> nn.Module:
    """A finished block, exactly as quantizing left it."""
    block = plan.source.block(index)
    for name, solution in read_solutions(plan, index).items():
        layer: Any = block.get_submodule(name.removeprefix(f"{plan.source.block_names[index]}."))
        layer.weight = solution.weight(plan.source.runtime.dtype)
    return block


def _fold(plan: Plan, index: int, tensors: dict[str, Tensor]) -> None:
    """Move each stage's factors out of `tensors`, into the module that makes the stage's inputs."""
    prefix = plan.source.block_names[index]
    for stage, fold in plan.blocks[index].folds.items():
        factors, *_ = (tensors.pop(f"{prefix}.{name}.{_FACTORS}", None) for name in stage)
        if factors is None:
            continue
        producer = f"{prefix}.{fold.producer}"
        for attribute in ("weight", "bias"):
            if (key := f"{producer}.{attribute}") in tensors:
                tensors[key] = fold.divided(attribute, tensors[key], factors)
        if (key := f"{producer}.scales") in tensors:
            scales = tensors[key].float()
            tensors[key] = storable(scales / fold.spread(factors, scales.shape[1])).half()


def follow_side_files(plan: Plan, fallbacks: Fallbacks) -> None:
    """Pass on to a finished checkpoint the changes to the source's tokenizer, stop tokens and such.

    They do not affect the weights, so they need not cost the run.
    """
    contents = side_contents(plan.source)
    digests = {name: xxhash.xxh3_128_hexdigest(data) for name, data in contents.items()}
    earlier = plan.journal.remembered("files", lambda: digests)
    if changed := [name for name in digests if digests[name] != earlier.get(name)]:
        for name in changed:
            with written_aside(plan.journal.checkpoint / name) as aside:
                aside.write_bytes(contents[name])
        plan.journal.remember("files", digests)
        fallbacks.add("files", f"{some(changed)} changed in the source, and so in the checkpoint.")


def save_checkpoint(plan: Plan) -> None:
    """Write the journal's tensors, and the source's others in their stored types."""
    source, method, floats = plan.source, plan.method, plan.float_names()

    last = _entry(plan, len(plan.blocks)).tensors

    def parts() -> Iterator[dict[str, Tensor]]:
        for name in filter(floats.__contains__, source.tensor_names(None)):
            yield source.weights.read([name])
        yield {name: tensor for name, tensor in last.items() if source.in_block(name, None)}
        for index in range(len(plan.blocks)):
            tensors = source.weights.read(floats.intersection(source.tensor_names(index)))
            tensors |= _entry(plan, index).tensors
            tensors |= {k: tensor for k, tensor in last.items() if source.in_block(k, index)}
            _fold(plan, index, tensors)
            yield tensors

    grouped = any(scheme.group_size != -1 for scheme in plan.schemes.values())
    reordered = bool(method.order and not method.static_groups and grouped)
    details = {"method": describe(method), "calibration": plan.calibration.record}
    towers = filter(source.in_tower, source.shapes)
    schemes = dict.fromkeys([*source.block_shapes, *towers]) | plan.schemes
    settings = gptq.settings(
        plan.choice.default, schemes, source.head_name in schemes, reordered, details
    )
    if source.towers:  # or transformers would look for the blocks elsewhere
        settings["block_name_to_quantize"] = source.block_names[0].removesuffix(".0")
    changes: dict[str, Any] = {"quantization_config": settings}
    if plan.unties() or source.weights.untied:
        changes["tie_word_embeddings"] = False
    write_folder(plan.journal.checkpoint, source, parts, changes)
