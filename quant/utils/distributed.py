"""The processes that `torchrun` or `accelerate launch` started for one run. Usually there is one.

Every process makes the same calls here in the same order. Only tensors and plain values travel, and
they arrive on the host. Only the leader touches the run's folder, so no disk need be shared.
"""

import atexit
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from quant.errors import Refusal, first_line
from quant.utils.console import say

T = TypeVar("T")
PATIENCE = timedelta(days=7)  # the others wait while the leader samples, saves and evaluates
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_together = ContextVar("together", default=False)


class SharedRefusal(Refusal):
    """One that every process raises at the same point, so that they can go on to another run."""


@dataclass
class _Link:
    groups: dict[str, Any] = field(default_factory=dict)  # our own, by the type of device
    is_broken: bool = False


_link = _Link()


def _meet() -> bool:
    """Whether there are other processes. The first call connects to them."""
    if _link.is_broken:
        raise Refusal("An earlier run failed in one of the processes. Start them again.")
    if not dist.is_available():
        return False
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=PATIENCE)
            atexit.register(dist.destroy_process_group)
        if dist.is_initialized() and dist.get_world_size() > 1:
            _group("cpu")
    except (ValueError, RuntimeError) as error:
        raise Refusal(
            f"WORLD_SIZE is set, but the processes cannot meet: {first_line(error)}. "
            "Start them with torchrun, or unset it."
        ) from error
    return bool(_link.groups)


def _group(kind: str) -> Any:
    """The caller's own group may lack a back end for the host, or the patience."""
    if kind not in _link.groups:
        _link.groups[kind] = dist.new_group(backend=_BACKENDS[kind], timeout=PATIENCE)
    return _link.groups[kind]


@contextmanager
def joined() -> Iterator[None]:
    """The scope of a run. Outside it, each process works for itself."""
    token = _together.set(_meet())
    try:
        yield
    except SharedRefusal:
        raise
    except BaseException as error:
        if _link.groups:
            _report(error)
            _break_off()
        raise
    finally:
        _together.reset(token)


def _report(error: BaseException) -> None:
    """Say it at once: when the others fail in turn, the launcher kills this process too."""
    if isinstance(error, Exception):
        is_expected = isinstance(error, Refusal | OSError)
        text = str(error) if is_expected else "".join(traceback.format_exception(error)).rstrip()
        say(f"Rank {rank()} of {world_size()} has failed: {text}", always=True)
        sys.stderr.flush()


def _break_off() -> None:
    """Close our groups, which makes the processes that wait for this one fail too.

    NCCL's group is aborted: destroying it would wait for peers that are waiting in a collective.
    """
    _link.is_broken = True
    dist.destroy_process_group(_link.groups.pop("cpu"))
    if "cuda" in _link.groups:
        # Unlike the group's own `abort`, this also keeps it from being destroyed at exit.
        dist.distributed_c10d._abort_process_group(_link.groups.pop("cuda"))


def world_size() -> int:
    return dist.get_world_size() if _together.get() else 1


def rank() -> int:
    return dist.get_rank() if _together.get() else 0


def shard(count: int) -> slice:
    """This process's run of `count` items."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


def on_rank_zero(work: Callable[[], T]) -> T:
    """Have the leader do `work` by itself. Its result, or its refusal, comes to everyone."""
    if world_size() == 1:
        return work()
    outcome: dict[str, Any] = {}
    if rank() == 0:
        token = _together.set(False)
        try:
            outcome = {"value": work()}
        except Refusal as refusal:
            outcome = {"refusal": str(refusal)}
        finally:
            _together.reset(token)
    found = _broadcast(outcome, 0)
    if "refusal" in found:
        raise SharedRefusal(found["refusal"])
    return found["value"]


def all_gather(value: T) -> list[T]:
    """Each process's `value`, in order of rank."""
    return (
        [value]
        if world_size() == 1
        else [_broadcast(value, sender) for sender in range(world_size())]
    )


def all_reduce(tensor: Tensor) -> None:
    """Replace `tensor` by its sum over all processes."""
    if world_size() > 1:
        with _connection(), torch.cuda.device_of(tensor):
            dist.all_reduce(tensor, group=_group(tensor.device.type))


class Workers:
    """The team, as the solver takes it."""

    def size(self) -> int:
        return world_size()

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return [each for own in all_gather([*map(work, items[shard(len(items))])]) for each in own]


def _broadcast(value: Any, sender: int) -> Any:
    buffer = io.BytesIO()
    if rank() == sender:
        torch.save(value, buffer)
    length = torch.tensor(buffer.tell())
    with _connection():
        dist.broadcast(length, sender, _group("cpu"))
        data = bytearray(buffer.getbuffer()) if rank() == sender else bytearray(int(length))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), sender, _group("cpu"))
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


@contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own for a lost peer
        raise Refusal(
            f"The processes have lost touch ({first_line(error)}), most likely because one has "
            "failed. Finished blocks are kept: mend what it reported, and run again."
        ) from error
