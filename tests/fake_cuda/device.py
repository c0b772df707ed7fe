"""The fake GPU's state: its allocations, the streams that have used them, and the work's cost."""

import sys
import threading
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fake_cuda.streams import Race, Stream, Timeline

HOST = torch.device("cpu")
_MACHINERY = str(Path(__file__).parent), str(Path(torch.__file__).parent)
_NOT_PROJECT = (*_MACHINERY, str(Path(torch.__file__).parent.parent / "triton"))


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator or kernel; a graph's is one
    launch_lines: Counter = field(default_factory=Counter)  # the same, by "folder/file.py:line"
    syncs: Counter = field(default_factory=Counter)  # waits for a whole stream, by line and cause
    event_waits: Counter = field(default_factory=Counter)  # by line; later work stays queued
    moved: Counter = field(default_factory=Counter)  # bytes, by "in" or "out" and pinned or not
    peak: int = 0  # bytes on the device

    def __repr__(self):
        return (
            f"{self.launches.total()} launches {self.launch_lines.most_common(12)}\n"
            f"{self.syncs.total()} syncs {self.syncs.most_common(20)}\n"
            f"moved {dict(self.moved)}, peak {self.peak}"
        )


@dataclass
class Allocation:
    """A storage on the device, or in pinned memory."""

    place: torch.device
    stream: Stream | None = None  # whose pool it returns to
    write: dict = field(default_factory=dict)  # the last one, as {timeline: step}
    reads: dict = field(default_factory=dict)  # those since
    recorded: set = field(default_factory=set)  # by `record_stream`
    truth: bool = True  # what the host reads from it when there is no arithmetic


class _Thread(threading.local):
    def __init__(self):
        self.streams, self.index = [], 0
        self.place = HOST  # where the call in progress makes its tensors


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def allocation_of(tensor):
    return getattr(storage_of(tensor), "allocation", None)


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        found = getattr(tensor.untyped_storage(), "allocation", None)
        return found.place if found else tensor.device


class Gpu:
    """`counts` are since the start, and `used` is the bytes on the device now."""

    def __init__(self, capacity, arithmetic):
        self.capacity, self.arithmetic = capacity, arithmetic
        self.backing = HOST if arithmetic else torch.device("meta")
        self.used = self.peak_since_reset = 0
        self.counts = Counts()
        self._open = [self.counts]
        self.thread, self.host = _Thread(), Timeline()
        self.streams = []
        self.default_stream = Stream(self)
        self.graph = None  # the one that is being captured
        self.warns_of_syncs = False
        self.late_races = []  # found where nothing can be raised

    @contextmanager
    def counting(self):
        """The `Counts` of a stretch of code."""
        counts = Counts(peak=self.used)
        self._open.append(counts)
        try:
            yield counts
        finally:
            self._open.pop()

    @property
    def stream(self):
        return self.thread.streams[-1] if self.thread.streams else self.default_stream

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        is_current = device.type == "cuda" and device.index is None
        return torch.device("cuda", self.thread.index) if is_current else device

    def answer(self, tensor):
        """What the host reads from a tensor without values."""
        if tensor.dtype == torch.bool:
            return allocation_of(tensor).truth
        return 1.0 if tensor.dtype.is_floating_point else 0

    def line(self):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_PROJECT):
            frame = frame.f_back
        return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"

    def count(self, kind, key, amount=1):
        for counts in self._open:
            getattr(counts, kind)[key] += amount

    def launch(self, name, reads, writes):
        """Queue a kernel or a copy on the current stream."""
        if self.graph is not None:
            self.graph.note(reads, writes)
            return
        self.count("launches", name)
        self.count("launch_lines", self.line())
        self.stream.follow(self.host.seen)
        self.use(self.stream, name, reads, writes)

    def use(self, timeline, name, reads, writes):
        timeline.step()
        now = timeline.seen[timeline]
        for tensors, is_write in ((reads, False), (writes, True)):
            for found in filter(None, map(allocation_of, tensors)):
                if not timeline.is_after(found.write | found.reads if is_write else found.write):
                    raise Race(f"{name} at {self.line()} does not wait for an earlier use.")
                if is_write:
                    found.write, found.reads = {timeline: now}, {}
                else:
                    found.reads[timeline] = now

    def wait(self, cause, seen=None):
        """The host waits for the current stream, or for what has been `seen`."""
        if self.graph is not None:
            raise RuntimeError(f"CUDA error: {cause} is not permitted when a stream is capturing")
        self.count("syncs", f"{self.line()} {cause}")
        if self.warns_of_syncs:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.host.follow(self.stream.seen if seen is None else seen)

    def allocate(self, tensor, place):
        """Put a new tensor's storage on the device, or for the host in pinned memory."""
        storage = storage_of(tensor)
        if hasattr(storage, "allocation"):
            return
        if place == HOST:
            storage.allocation = Allocation(place)
            return
        size, stream = storage.nbytes(), self.stream
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        # Work that is queued on this stream may still be using the memory, for its last owner.
        earlier = {} if self.graph else {stream: stream.seen.get(stream, 0)}
        storage.allocation = Allocation(place, stream, earlier)
        self.used += size
        self.peak_since_reset = max(self.peak_since_reset, self.used)
        for counts in self._open:
            counts.peak = max(counts.peak, self.used)
        if self.graph is not None:
            storage.allocation.stream = None  # a graph has a pool of its own
        weakref.finalize(storage, self._free, storage.allocation, size).atexit = False

    def _free(self, found, size):
        self.used -= size
        if found.stream is None:
            return
        for stream, step in (found.write | found.reads).items():
            is_over = found.stream.is_after({stream: step}) or self.host.is_after({stream: step})
            if not is_over and stream not in found.recorded:
                self.late_races.append(f"Freed at {self.line()} in use, without record_stream.")
