"""Saving the checkpoint, from the journal's entries and the source's other tensors.

Input factors are folded into the norms and matrices that make those inputs only here, so that a
resumed run sees exactly the numbers that the first one did.
"""

from collections.abc import Iterator
from functools import partial

import torch
import xxhash
from torch import Tensor

from quant.errors import some
from quant.formats import Contents
from quant.formats.base import TensorGroup
from quant.formats.side_files import side_contents
from quant.memory import release
from quant.model.quantizers import Quantizers
from quant.pipeline import Disk, Phase, Run, Workload
from quant.pipeline.block import Block
from quant.pipeline.entries import FACTORS, to_packed
from quant.solver import Quantized, Scheme
from quant.utils import checksums
from quant.utils.console import command
from quant_kernels import PackedWeight


class Save(Phase):
    name, always_runs = "save", True

    def disk(self, work: Workload) -> Disk:
        return Disk(kept=work.schemes.checkpoint_bytes(work.source))

    def run(self, run: Run) -> None:
        run.activations = None
        if records := run.journal.finished():
            for number, record in enumerate(records):
                run.log(number, record, is_resumed=True)
        else:
            release()
            run.journal.close(run.records, partial(save_checkpoint, run))
        run.group.on_rank_zero(partial(_follow_side_files, run))


def save_checkpoint(run: Run) -> None:
    source, method, schemes = run.source, run.plan.method, run.schemes.by_name
    floats, count = run.schemes.float_names(source), len(source.block_names)

    def tensor_groups() -> Iterator[TensorGroup]:
        for name in filter(floats.__contains__, source.tensor_names(None)):
            yield {**source.weights.read([name])}
        # In a journal of version 1 this entry also holds the blocks' distilled scales.
        outer = {k: v for k, v in run.packed_tensors(count).items() if source.in_block(k, None)}
        yield {**to_packed(outer, schemes)}
        for index in range(count):
            packed = run.packed_tensors(index)
            tensors: TensorGroup = {**to_packed(packed, schemes)}
            tensors |= source.weights.read(floats.intersection(source.tensor_names(index)))
            _fold(run.block(index), packed, tensors)
            yield tensors

    grouped = any(scheme.group_size != -1 for scheme in schemes.values())
    contents = Contents(
        source,
        run.schemes.default,
        schemes,
        tensor_groups,
        reordered=bool(method.order and not method.static_groups and grouped),
        details={"method": run.plan.identity["method"], "calibration": run.calibration.record},
        max_shard_size=run.schemes.format.shard_bytes(run.plan.config.max_shard_size),
        quantizers=_quantizers(run),
    )
    run.schemes.format.write(run.journal.checkpoint, contents)


def _quantizers(run: Run) -> Quantizers:
    """Those whose static scales the checkpoint holds, whatever was simulated."""
    found = Quantizers()
    for index in range(len(run.source.block_names) if run.schemes.has_static_scales else 0):
        block, packed = run.solved_block(index), run.packed_tensors(index)
        inputs = {
            name: (scheme.activations, packed.get(f"{block.full_name(name)}.{FACTORS}"))
            for name, scheme in block.schemes.items()
            if scheme.activations
        }
        found |= block.rounding.stored(block.name, inputs)
    return found


def _fold(block: Block, packed: dict[str, Tensor], tensors: TensorGroup) -> None:
    """Divide the outputs of the module that makes each stage's inputs by the stage's factors."""
    for stage, fold in block.structure.folds.items():
        if (factors := packed.get(f"{block.full_name(stage[0])}.{FACTORS}")) is None:
            continue
        producer = block.full_name(fold.producer)
        for attribute in ("weight", "bias"):
            if isinstance(tensor := tensors.get(key := f"{producer}.{attribute}"), Tensor):
                tensors[key] = fold.divided(attribute, tensor, factors)
        if isinstance(weight := tensors.get(producer), PackedWeight):
            gains = 1 / fold.spread(factors, weight.outputs)
            tensors[producer] = _rescaled(weight, gains, block.schemes[fold.producer])


def _rescaled(weight: PackedWeight, gains: Tensor, scheme: Scheme) -> PackedWeight:
    """Each row times its gain [N], with the codes left packed."""
    grids = weight.scales.T.float(), weight.zeros().T.float()
    units = None if weight.units is None else weight.units.float()
    new = Quantized(torch.empty(0), *grids, weight.g_idx, units).rescaled(gains[:, None], scheme)
    return weight.with_grids(new.scales, new.zeros, new.units)


def _follow_side_files(run: Run) -> None:
    """Pass on to a finished checkpoint the changes to the source's tokenizer, stop tokens and such.

    They do not affect the weights, so they need not cost the run.
    """
    contents, fallbacks = side_contents(run.source), run.fallbacks
    digests = {name: xxhash.xxh3_128_hexdigest(data) for name, data in contents.items()}
    earlier = run.journal.remembered("files", lambda: digests, dict[str, str])
    changed = [name for name in digests if digests[name] != earlier.get(name)]
    if not changed:
        return
    folder = run.journal.checkpoint
    checksums.adopt(folder, earlier)
    for name in changed:
        checksums.write_output(folder, name, contents[name], fallbacks)
    run.journal.remember("files", digests)
    fallbacks.add("files", f"{some(changed)} changed in the source, and so in the checkpoint.")
    if (format_ := run.schemes.format).holds_tokenizer:
        export = command("export", checkpoint=run.journal.out, target=format_.name, out="FOLDER")
        fallbacks.add(
            "files",
            f"The runtime's own file still has the old tokenizer and stop tokens. {export} writes "
            "it anew.",
        )
