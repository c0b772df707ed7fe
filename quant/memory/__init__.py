"""Memory budgets, estimates of what each step needs, and recovery from OOM."""

from quant.memory.allocator import (
    peak_resident_bytes,
    release,
    reset_peak,
    resident_bytes,
    return_freed_memory,
    reusing_memory,
)
from quant.memory.budget import Budget
from quant.memory.oom import retry_on_oom
from quant.memory.placement import Placement, hold_next_block, place_activations
