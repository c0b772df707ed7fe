"""Launching a Triton kernel: compiled on a GPU, interpreted on a CPU."""

from functools import cache
from typing import Any

import torch


@cache
def _interpreted(kernel: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(kernel.fn)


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
        options.pop("num_warps", None)
        _interpreted(kernel)[grid](*args, **options)
