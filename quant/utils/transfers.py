"""Move tensors between the disk, the host and a GPU while the GPU works on something else."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Background:
    """A thread with a CUDA stream of its own, which does one task after another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._thread = ThreadPoolExecutor(1, "transfers", torch.cuda.set_device, (device,))

    def submit(self, task: Callable[[], T], waits: bool = True) -> Future[T]:
        """Run `task`; if it `waits`, then behind what the caller has queued on the GPU so far.

        The future is done once the GPU has finished the task's copies. The task holds its tensors
        until then, so that the allocator cannot hand them out again too early.
        """
        queued = torch.cuda.current_stream(self.device).record_event() if waits else None
        inference = torch.is_inference_mode_enabled()

        def run() -> T:
            with torch.inference_mode(inference), torch.no_grad(), torch.cuda.stream(self._stream):
                if queued is not None:
                    self._stream.wait_event(queued)
                try:
                    return task()
                finally:
                    self.wait()

        return self._thread.submit(run)

    def wait(self) -> None:
        """Within a task, wait for its copies so far."""
        done = torch.cuda.Event(blocking=True)  # which spares the core that waits
        done.record(self._stream)
        done.synchronize()

    def close(self) -> None:
        """Wait for every task."""
        self._thread.shutdown()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)` without waiting. torch keeps the pinned copy for as long as it must."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
