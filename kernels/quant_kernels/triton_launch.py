"""Launching a Triton kernel: compiled on a GPU, interpreted on a CPU."""

from functools import cache
from typing import Any
from unittest.mock import patch

import torch


@cache
def _interpreted(kernel: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(kernel.fn)


def interpret(kernel: Any, grid: Any, *args: Any, **options: Any) -> None:
    """Run `kernel` on the host, and with it the functions that it calls."""
    from triton.runtime.jit import JITFunction

    with patch.object(JITFunction, "__call__", lambda f, *given: _interpreted(f).rewrite()(*given)):
        _interpreted(kernel)[grid](*args, **options)


def processors(device: torch.device) -> int:
    """A GPU's multiprocessors. The interpreter counts as one."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1


def launch(kernel: Any, grid: Any, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel`. Choosing here avoids `TRITON_INTERPRET`, which must precede imports."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[grid](*args, enable_fp_fusion=True, **options)
    else:
        interpret(kernel, grid, *args, **options)
