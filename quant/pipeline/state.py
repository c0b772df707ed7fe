"""What the phases of a run share: the journal, the fallbacks, the ranks, and their outputs."""

import time
from functools import cached_property, partial
from itertools import chain
from typing import Any

from torch import Tensor

from quant.model.quantizers import cache_scheme, find_caches, input_scheme
from quant.pipeline import entries
from quant.pipeline.block import Block, BlockActivations
from quant.pipeline.block.rounding import ActivationRounding
from quant.pipeline.block.solving import StageSolver
from quant.pipeline.journal import EntryRecord, Journal
from quant.pipeline.plan import Plan
from quant.pipeline.tracking import Tracker
from quant.results import Layer, Note, RunResults
from quant.solver import Scheme, Solution
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime
from quant.utils.distributed import ProcessGroup


class Run:
    """A `Plan` being carried out. Each phase reads here what those before it have left."""

    results: RunResults  # left by the evaluation

    def __init__(self, plan: Plan, group: ProcessGroup, fallbacks: Fallbacks) -> None:
        self.plan, self.group, self.fallbacks = plan, group, fallbacks
        self.journal = Journal(plan.out, plan.identity, group)
        self.tracker = Tracker(plan.config, fallbacks, is_logging=group.rank == 0)
        self.records: list[EntryRecord] = []  # of each block, then of the head and each revision
        self.resumed = 0  # how many of those an earlier process made
        self._first_note = len(fallbacks.records)  # those before it are preflight's
        self.start(plan.source.runtime)

    def start(self, runtime: Runtime) -> None:
        """Begin at the first phase, as a retry does too."""
        self.source = self.plan.source.on(runtime)
        self.calibration = self.plan.calibration  # self-generated windows replace the zeros
        self.schemes = self.plan.schemes  # mixed precision replaces the stand-in
        self.activations: BlockActivations | None = None  # after the last quantized block
        self.revisions = 0  # how many are finished
        self._since = time.perf_counter()

    @property
    def windows(self) -> Tensor:
        """This rank's shard of the calibration, int64 [windows, length]."""
        return self.calibration.windows[self.group.shard(len(self.calibration.windows))]

    @property
    def solver(self) -> StageSolver:
        return StageSolver(self.plan.method, self.source.runtime, self.group, self.fallbacks)

    def block(self, index: int) -> Block:
        source, prefix = self.source, self.source.block_names[index]
        shapes, schemes = source.matrices(index), self.schemes.by_name
        own = {name: schemes[key] for name in shapes if (key := f"{prefix}.{name}") in schemes}
        structure, load = self.plan.structures[index], partial(source.block, index)
        rounding = self._rounding(prefix, own)
        return Block(index, prefix, structure, shapes, own, load, source.copy_block, rounding)

    def _rounding(self, prefix: str, schemes: dict[str, Scheme]) -> ActivationRounding:
        """As the format's runtime rounds, unless `abits` or `kv_bits` simulate something else."""
        abits, caches = self.plan.config.abits, {}
        wanted = {k: input_scheme(abits) if abits else s.activations for k, s in schemes.items()}
        if scheme := cache_scheme(self.plan.config.kv_bits):
            names = [name for name in self._caches if name.startswith(f"{prefix}.")]
            caches = {name.removeprefix(f"{prefix}."): scheme for name in names}
        inputs = {name: scheme for name, scheme in wanted.items() if scheme}
        return ActivationRounding(inputs, caches, self.schemes.cache is not None)

    @cached_property
    def _caches(self) -> list[str]:
        return find_caches(self.source)

    def solved_block(self, index: int) -> Block:
        """A `block` that the journal holds, with what was calibrated for its activations."""
        block = self.block(index)
        if self.schemes.has_static_scales:
            for key, tensor in self.journal.read_finished(index).tensors.items():
                name, _, field = key.removeprefix(f"{block.name}.").rpartition(".")
                if field == entries.PEAKS:
                    block.rounding.peaks[name] = tensor
        return block

    def packed_tensors(self, index: int) -> dict[str, Tensor]:
        """A block's quantized matrices as the journal holds them, after the revisions so far.

        The index after the last block's stands for the embedding and the LM head.
        """
        tensors = self.journal.read_finished(index).tensors
        for number in range(1, self.revisions + 1):
            revised = self.journal.read_finished(index, f"revision{number}").tensors
            tensors = entries.replaced(tensors, revised)
        return tensors

    def solutions(self, index: int) -> dict[str, Solution]:
        """The same as solutions, by module name and on the model's device."""
        device = self.source.runtime.device
        tensors = {name: each.to(device) for name, each in self.packed_tensors(index).items()}
        errors = {layer.name: layer.error for layer in self.records[index].layers}
        return entries.to_solutions(tensors, self.schemes.by_name, errors)

    def new_record(self, layers: list[Layer]) -> dict[str, Any]:
        """For a journal entry: its layers, and all ranks' fallbacks and the time since the last."""
        for note in chain(*self.group.all_gather(self.fallbacks.records[self._first_note :])):
            self.fallbacks.add(**note)
        logged = [note.as_dict() for record in self.records for note in record.fallbacks]
        notes = [note for note in self.fallbacks.records[self._first_note :] if note not in logged]
        fallbacks, seconds = [Note(**note) for note in notes], time.perf_counter() - self._since
        return EntryRecord(layers=layers, fallbacks=fallbacks, seconds=seconds).as_dict()

    def log(self, number: int, values: dict[str, Any], is_resumed: bool) -> None:
        """Count that entry's record towards the results, once however often a retry passes it."""
        self._since = time.perf_counter()
        if number == len(self.records):
            self.records.append(record := EntryRecord(**values))
            self.resumed += is_resumed
            self.tracker.block(record, is_resumed)
            for note in record.fallbacks:
                self.fallbacks.add(note.kind, note.message)
