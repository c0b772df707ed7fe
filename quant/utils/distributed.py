"""The processes that `torchrun` or `accelerate launch` started for one run. Usually there is one.

Every rank makes the same calls here in the same order. Only tensors and plain values travel, and
they arrive on the host. Only rank zero touches the run's folder, so no disk need be shared.
"""

import atexit
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from quant.errors import Refusal, first_line
from quant.utils.console import say

T = TypeVar("T")
TIMEOUT = timedelta(days=7)  # the others wait while rank zero samples, saves and evaluates


class SharedRefusal(Refusal):
    """One that every rank raises at the same point, so that none is left waiting."""


class ProcessGroup:
    """The ranks of one run. `ProcessGroup()` is a single process; see `process_group`."""

    def __init__(self, groups: dict[str, Any] | None = None) -> None:
        """`groups` are torch's, by the type of device whose tensors they carry."""
        self._groups = groups or {}

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if self._groups else 1

    @property
    def rank(self) -> int:
        return dist.get_rank() if self._groups else 0

    def shard(self, count: int) -> slice:
        """This rank's part of `count` items."""
        rank, ranks = self.rank, self.world_size
        return slice(count * rank // ranks, count * (rank + 1) // ranks)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Have rank zero do `work` as a single process. Its result or refusal comes to all."""
        if self.world_size == 1:
            return work()
        outcome: dict[str, Any] = {}
        if self.rank == 0:
            groups, self._groups = self._groups, {}
            try:
                outcome = {"value": work()}
            except Refusal as refusal:
                outcome = {"refusal": str(refusal)}
            finally:
                self._groups = groups
        found = self._broadcast(outcome, 0)
        if "refusal" in found:
            raise SharedRefusal(found["refusal"])
        return found["value"]

    def all_gather(self, value: T) -> list[T]:
        """Each rank's `value`, in order of rank."""
        if self.world_size == 1:
            return [value]
        return [self._broadcast(value, sender) for sender in range(self.world_size)]

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> None:
        """Replace `tensor` by its sum, or else its `maximum`, over all ranks."""
        if self.world_size > 1:
            operation = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
            with _refusing_lost_peers(), torch.cuda.device_of(tensor):
                dist.all_reduce(tensor, operation, group=self._groups[tensor.device.type])

    def size(self) -> int:
        """With `map`, this makes the group the solver's `Workers`."""
        return self.world_size

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """`work` on every item. Each rank does its shard, and gets all the results."""
        shards = self.all_gather([*map(work, items[self.shard(len(items))])])
        return [result for shard in shards for result in shard]

    def _broadcast(self, value: Any, sender: int) -> Any:
        """torch's own collectives for objects would unpickle without `weights_only`."""
        buffer, is_sender = io.BytesIO(), self.rank == sender
        if is_sender:
            torch.save(value, buffer)
        length = torch.tensor(buffer.tell())
        with _refusing_lost_peers():
            dist.broadcast(length, sender, self._groups["cpu"])
            data = bytearray(buffer.getbuffer()) if is_sender else bytearray(int(length))
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), sender, self._groups["cpu"])
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)

    def close(self, failure: BaseException | None) -> None:
        """After a `failure` of this rank alone, the ranks that wait for it fail too."""
        if not self._groups:
            return
        if isinstance(failure, Exception):  # said at once: the launcher soon kills this process
            is_expected = isinstance(failure, Refusal | OSError)
            text = str(failure) if is_expected else "".join(traceback.format_exception(failure))
            say(f"Rank {self.rank} of {self.world_size} has failed: {text.rstrip()}", always=True)
            sys.stderr.flush()
        dist.destroy_process_group(self._groups.pop("cpu"))
        if "cuda" in self._groups:
            # Destroying NCCL's group would wait for peers that are waiting in a collective. Unlike
            # the group's own `abort`, this one also keeps it from being destroyed at exit.
            abort = dist.distributed_c10d._abort_process_group
            (abort if failure else dist.destroy_process_group)(self._groups.pop("cuda"))


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    """The ranks that the launcher started, for the length of one run."""
    group, failure = ProcessGroup(_connect()), None
    try:
        yield group
    except BaseException as error:
        failure = None if isinstance(error, SharedRefusal) else error
        raise
    finally:
        group.close(failure)


def _connect() -> dict[str, Any]:
    """New groups, since the caller's own may lack a back end for the host, or a long timeout."""
    if not dist.is_available():
        return {}
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=TIMEOUT)
            atexit.register(dist.destroy_process_group)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return {}
        groups = {"cpu": dist.new_group(backend="gloo", timeout=TIMEOUT)}
        has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
        if all(ProcessGroup(groups).all_gather(has_nccl)):  # it connects only when first used
            groups["cuda"] = dist.new_group(backend="nccl", timeout=TIMEOUT)
        return groups
    except (ValueError, RuntimeError) as error:
        raise Refusal(
            f"WORLD_SIZE is set, but the processes cannot connect: {first_line(error)}. "
            "Start them with torchrun, or unset it."
        ) from error


@contextmanager
def _refusing_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own for a lost peer
        raise Refusal(
            f"The ranks have lost their connection ({first_line(error)}), most likely because one "
            "has failed. Finished blocks are kept: fix what it reported, and run again."
        ) from error
