"""The walk over the blocks: each is loaded, quantized, journaled and dropped."""

import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from quant.console import Fallbacks, progress
from quant.formats import gptq
from quant.formats.folder import write_folder
from quant.pipeline import needs
from quant.pipeline.block import quantize_block
from quant.pipeline.journal import Entry
from quant.pipeline.memory import HEADROOM, Budget
from quant.pipeline.methods import describe
from quant.pipeline.preflight import Plan
from quant.pipeline.replay import Shell, Stream
from quant.pipeline.store import Store
from quant.source.skeleton import Dense

MAX_PAUSED_BYTES = 2**30  # in host memory, so that the peak does not grow with the calibration
MAX_SHARD_BYTES = 2 * 2**30


def walk(plan: Plan, fallbacks: Fallbacks) -> Iterator[tuple[dict[str, Any], bool]]:
    """Journal every block. Yields each one's record, and whether an earlier run had done it."""
    stream, keep = _start(plan, fallbacks)
    intact = True  # a block's journal entry holds only if all those before it do
    for index in progress(range(len(plan.blocks)), "Quantizing"):
        entry = plan.journal.read(index) if intact else None
        intact = entry is not None
        if entry is None:
            start, earlier = time.perf_counter(), len(fallbacks.records)
            tensors, layers = quantize_block(plan, index, stream, keep, fallbacks)
            notes, seconds = fallbacks.records[earlier:], time.perf_counter() - start
            entry = Entry(tensors, {"layers": layers, "fallbacks": notes, "seconds": seconds})
            plan.journal.write(index, entry)
        elif stream:
            stream.advance(_restored(plan, index, entry), index)
        yield entry.record, intact


def _start(plan: Plan, fallbacks: Fallbacks) -> tuple[Stream | None, int]:
    """The calibration windows at the first block, and how many batches may stay paused."""
    source, windows, device = plan.source, plan.calibration.windows, plan.source.runtime.device
    if not windows.numel():
        return None, 0
    budget = Budget.measure(plan.config, device)
    budget.reserve(needs.quantizing(source, windows, plan.method.true_sequential), "Quantizing")
    place = budget.place(needs.hidden(source, windows))
    if place != device:
        fallbacks.add(
            "memory", f"Calibration activations wait in {place or 'a file'}, to save memory."
        )
    stream = Shell(source).embed(windows, Store(place, device, plan.journal.out))
    spare = HEADROOM * budget.on_device
    spare = min(spare, MAX_PAUSED_BYTES) if device.type == "cpu" else spare
    return stream, int(spare // needs.one_pass(source, windows))


def _restored(plan: Plan, index: int, entry: Entry) -> Any:
    """A finished block, exactly as quantizing left it."""
    block = plan.source.block(index)
    for name, layer in block.named_modules():
        if isinstance(layer, Dense):
            full = f"{plan.source.block_names[index]}.{name}"
            packed = gptq.from_tensors(full, entry.tensors, plan.scheme.bits, plan.scheme.symmetric)
            layer.weight.copy_(packed.dequantize())
    return block


def save(plan: Plan) -> None:
    """Write the checkpoint: the journal's tensors, and the source's others as they are stored."""
    source, method = plan.source, plan.method
    replaced = {f"{name}.weight" for name in plan.shapes} | source.weights.aliases.keys()

    def parts() -> Iterator[dict[str, Tensor]]:
        for index in (None, *range(len(plan.blocks))):
            entry = None if index is None else plan.journal.read(index)
            kept = source.weights.read(set(source.tensor_names(index)) - replaced)
            yield kept | (entry.tensors if entry else {})

    reordered = bool(method.order and not method.static_groups and plan.scheme.group_size != -1)
    details = {"method": describe(method), "calibration": plan.calibration.record}
    settings = gptq.settings(plan.scheme, reordered, details)
    limit = min(MAX_SHARD_BYTES, Budget.measure(plan.config, source.runtime.device).host // 3)
    write_folder(plan.journal.checkpoint, source, parts(), settings, limit)
