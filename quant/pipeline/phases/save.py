"""The checkpoint, made from the journal's entries and the source's other tensors.

Input factors are folded into the norms and matrices that make those inputs only here, so that a
resumed run sees exactly the numbers that the first one did.
"""

from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from quant.errors import some
from quant.formats.base import Contents, TensorGroup
from quant.formats.side_files import side_contents
from quant.pipeline.entries import FACTORS, packed_weight, read_entry
from quant.pipeline.plan import Plan
from quant.solver import Quantized, Scheme
from quant.utils import checksums
from quant.utils.console import Fallbacks, command
from quant_kernels import PackedWeight


def save_checkpoint(plan: Plan) -> None:
    source, method, floats = plan.source, plan.method, plan.float_names()
    last = read_entry(plan, len(plan.blocks)).tensors

    def packed(tensors: dict[str, Tensor]) -> TensorGroup:
        names = (name for name in plan.schemes if f"{name}.qweight" in tensors)
        return {name: packed_weight(plan, name, tensors) for name in names}

    def parts() -> Iterator[TensorGroup]:
        for name in filter(floats.__contains__, source.tensor_names(None)):
            yield {**source.weights.read([name])}
        yield packed(last)
        for index in range(len(plan.blocks)):
            tensors = read_entry(plan, index).tensors
            tensors |= {k: tensor for k, tensor in last.items() if source.in_block(k, index)}
            part = packed(tensors)
            part |= source.weights.read(floats.intersection(source.tensor_names(index)))
            _fold(plan, index, tensors, part)
            yield part

    grouped = any(scheme.group_size != -1 for scheme in plan.schemes.values())
    contents = Contents(
        source,
        plan.choice.default,
        plan.schemes,
        parts,
        reordered=bool(method.order and not method.static_groups and grouped),
        details={"method": plan.journal.identity["method"], "calibration": plan.calibration.record},
        max_shard_size=plan.config.max_shard_size,
    )
    plan.choice.target.write(plan.journal.checkpoint, contents)


def _fold(plan: Plan, index: int, entry: dict[str, Tensor], part: TensorGroup) -> None:
    """Divide the outputs of the module that makes each stage's inputs by the stage's factors."""
    prefix = plan.source.block_names[index]
    for stage, fold in plan.blocks[index].folds.items():
        if (factors := entry.get(f"{prefix}.{stage[0]}.{FACTORS}")) is None:
            continue
        producer = f"{prefix}.{fold.producer}"
        for attribute in ("weight", "bias"):
            if isinstance(tensor := part.get(key := f"{producer}.{attribute}"), Tensor):
                part[key] = fold.divided(attribute, tensor, factors)
        if isinstance(weight := part.get(producer), PackedWeight):
            gains = 1 / fold.spread(factors, weight.outputs)
            part[producer] = _rescaled(weight, gains, plan.schemes[producer])


def _rescaled(weight: PackedWeight, gains: Tensor, scheme: Scheme) -> PackedWeight:
    """Each row times its gain [N], with the codes left packed."""
    grids = weight.scales.T.float(), weight.zeros().T.float()
    units = None if weight.units is None else weight.units.float()
    new = Quantized(torch.empty(0), *grids, weight.g_idx, units).rescaled(gains[:, None], scheme)
    return weight.with_grids(new.scales, new.zeros, new.units)


def follow_side_files(plan: Plan, fallbacks: Fallbacks) -> None:
    """Pass on to a finished checkpoint the changes to the source's tokenizer, stop tokens and such.

    They do not affect the weights, so they need not cost the run.
    """
    contents = side_contents(plan.source)
    digests = {name: xxhash.xxh3_128_hexdigest(data) for name, data in contents.items()}
    earlier = plan.journal.remembered("files", lambda: digests, dict[str, str])
    changed = [name for name in digests if digests[name] != earlier.get(name)]
    if not changed:
        return
    folder = plan.journal.checkpoint
    checksums.adopt(folder, earlier)
    for name in changed:
        checksums.write_output(folder, name, contents[name], fallbacks)
    plan.journal.remember("files", digests)
    fallbacks.add("files", f"{some(changed)} changed in the source, and so in the checkpoint.")
    if (target := plan.choice.target).holds_tokenizer:
        export = command("export", checkpoint=plan.journal.out, target=target.name, out="FOLDER")
        fallbacks.add(
            "files",
            f"The runtime's own file still has the old tokenizer and stop tokens. {export} writes "
            "it anew.",
        )
