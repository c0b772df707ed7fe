"""A step of a run, with its own costs and its own entries in the journal."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

from quant.memory import Budget
from quant.pipeline import entries
from quant.pipeline.journal import Entry, Journal
from quant.pipeline.plan import Workload
from quant.pipeline.state import Run
from quant.solver import Solution


class Disk(NamedTuple):
    """Bytes in the run's folder."""

    kept: int = 0  # until the checkpoint is saved, or for good
    scratch: int = 0  # only while the phase runs


class Phase:
    """Only `run` must be given. Preflight calls the other methods, before any work."""

    name = ""  # of a built-in phase; an outside one goes by its key under `phases`
    before = "save"  # the built-in phase that an outside one precedes
    always_runs = False  # if False, a run whose checkpoint is saved already skips the phase

    def applies(self, work: Workload) -> bool:
        """Whether such a run has this phase."""
        return True

    def check(self, work: Workload, journal: Journal) -> None:
        """Raise `Refusal` if the phase is bound to fail."""

    def memory(self, work: Workload, budget: Budget) -> None:
        """Reserve the phase's peak in `budget`, which refuses if it has no room for that."""

    def disk(self, work: Workload) -> Disk:
        return Disk()

    def seconds(self, work: Workload) -> float:
        return 0.0

    def run(self, run: Run) -> None:
        """Do the work, on every rank. After a kill or an OOM it is called again, so it keeps what
        was costly in `run.journal`."""
        raise NotImplementedError


class Revision(Phase):
    """A phase that replaces matrices once all are quantized. Only `revise` must be given."""

    def revise(self, run: Run) -> Iterator[dict[str, Solution]]:
        """For each block in turn, and then for the embedding and the LM head, the new solutions by
        module name. It may leave matrices out, or stop early. `run.solutions` has the old ones."""
        raise NotImplementedError

    def disk(self, work: Workload) -> Disk:
        return Disk(kept=work.schemes.stored_bits(work.source) // 8)

    def run(self, run: Run) -> None:
        journal, number, last = run.journal, run.revisions + 1, len(run.source.block_names)
        kind = f"revision{number}"
        if is_resumed := journal.holds_all(last + 1, kind):
            record = journal.read_finished(last, kind).record
        else:
            journal.forget(first_revision=number)
            revised = chain(self.revise(run), repeat({}))
            for index in range(last + 1):
                tensors = entries.to_tensors(next(revised), run.schemes.by_name)
                record = run.new_record([]) if index == last else {}
                journal.write(index, Entry(tensors, record), kind)
        run.log(last + number, record, is_resumed)
        run.revisions = number
