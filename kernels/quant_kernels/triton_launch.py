"""Launching a Triton kernel: compiled on a GPU, interpreted on a CPU."""

from functools import cache
from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction


@cache
def _interpreted(kernel: Any) -> Any:
    return InterpretedFunction(kernel.fn)


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Run `kernel`. Choosing here spares users `TRITON_INTERPRET`, which must precede imports."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
    else:
        _interpreted(kernel)[grid](*args, **options)
