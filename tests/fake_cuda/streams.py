"""The order of work on streams and on the host, as vector clocks. The work itself runs at once."""

import time


class Race(AssertionError):
    """Two uses of one storage, of which one writes, that a real GPU could run in either order."""


class Timeline:
    """A stream or the host. `seen` is how many steps of each timeline precede its next one."""

    def __init__(self):
        self.seen = {}

    def step(self):
        self.seen[self] = self.seen.get(self, 0) + 1

    def follow(self, seen):
        for timeline, steps in list(seen.items()):
            self.seen[timeline] = max(steps, self.seen.get(timeline, 0))

    def is_after(self, uses):
        return all(self.seen.get(timeline, 0) >= step for timeline, step in list(uses.items()))


class Stream(Timeline):
    def __init__(self, gpu, device=None, priority=0):
        super().__init__()
        self.gpu, self.device, self.cuda_stream = gpu, gpu.resolve(device or "cuda"), id(self)
        gpu.streams.append(self)

    def wait_stream(self, other):
        self.follow(other.seen)

    def wait_event(self, event):
        self.follow(event.seen)

    def record_event(self, event=None):
        event = event or Event(self.gpu)
        event.record(self)
        return event

    def synchronize(self):
        self.gpu.wait("Stream.synchronize", self.seen)

    def __enter__(self):
        self.gpu.thread.streams.append(self)
        return self

    def __exit__(self, *_):
        self.gpu.thread.streams.pop()


class Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self.gpu, self.seen, self.time = gpu, {}, None

    def record(self, stream=None):
        self.seen, self.time = dict((stream or self.gpu.stream).seen), time.perf_counter()

    def wait(self, stream=None):
        (stream or self.gpu.stream).wait_event(self)

    def query(self):
        self.gpu.host.follow(self.seen)
        return True

    def synchronize(self):
        self.gpu.host.follow(self.seen)
        self.gpu.count("event_waits", self.gpu.line())

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)
