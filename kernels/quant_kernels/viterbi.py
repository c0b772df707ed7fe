"""Rounding rings of samples to the nearest paths through a tail-biting bit-shift trellis.

A state's top L − b bits are its *overlap* with the state before it, and its low L − b bits that
with the next. Viterbi's algorithm keeps the least cost of reaching each overlap. A ring must end
in the overlap that it began in. Trying each of those would be exact, and 2^(L − b) times as slow.
So that overlap is taken from one pass that is free at both ends, and that starts a little before
the seam, as in QTIP.
"""

import ctypes

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend
from quant_kernels.trellis import RING, STATE_BITS
from quant_kernels.triton_launch import processors

WARM_UP = 48  # the steps before the seam
_STATES_AT_ONCE = 2**21  # in the plain version, over all the rings of a batch


class _Search(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("samples", "values", "codes")),
        *((name, ctypes.c_int64) for name in ("rings", "length", "bits", "state_bits")),
        ("scratch", ctypes.c_void_p),
        ("scratch_length", ctypes.c_int64),
    )


def search(samples: Tensor, values: Tensor, bits: int, backend: str = "auto") -> Tensor:
    """The codes, in uint8 [rings, length], whose values are nearest to `samples` [rings, length].

    `values` [2^L] is the value of each state, within ±3.5. A ring has at most 256 samples, and
    there are at least 2^5 overlaps.
    """
    state_bits = len(values).bit_length() - 1
    if not (2 <= bits <= min(8, state_bits - 5) and 0 < samples.shape[1] <= 256):
        raise ValueError(
            f"Cannot search {state_bits}-bit states at {bits} bits, on {samples.shape}."
        )
    samples, values = samples.float().nan_to_num().contiguous(), values.float().contiguous()
    name = choose_backend(backend, samples.device).name
    if name == "cpu":
        codes = torch.empty_like(samples, dtype=torch.uint8)
        pointers = (tensor.data_ptr() for tensor in (samples, values, codes))
        arguments = _Search(*pointers, *samples.shape, bits, state_bits)
        native.run("quant_search", native.kernels(), ctypes.byref(arguments))
        return codes
    if name == "triton":
        from quant_kernels import triton_viterbi

        return triton_viterbi.search(samples, values, bits, WARM_UP)
    batches = samples.split(max(1, _STATES_AT_ONCE >> state_bits))
    return torch.cat([_search(batch, values, bits) for batch in batches])


def gpu_scratch_bytes(bits: int, device: torch.device) -> int:
    """The most that `search` takes on a GPU beside its result, for any number of a matrix's rings.

    Each multiprocessor has a choice for each overlap at each step, and two rows of costs.
    """
    return processors(device) * (RING + 8) * 2 ** (STATE_BITS - bits)


def _search(samples: Tensor, values: Tensor, bits: int) -> Tensor:
    """In plain torch."""
    length, start = samples.shape[1], samples.new_zeros(len(samples), len(values) >> bits)
    warmed, _ = _forward(start, samples[:, torch.arange(-WARM_UP, 0) % length], values, bits)
    costs, choices = _forward(warmed, samples, values, bits)
    _, seam = _trace_back(choices, costs.argmin(1, keepdim=True), bits)
    _, choices = _forward(start.add(torch.inf).scatter_(1, seam, 0), samples, values, bits)
    return _trace_back(choices, seam, bits)[0]


def _forward(
    costs: Tensor, samples: Tensor, values: Tensor, bits: int
) -> tuple[Tensor, list[Tensor]]:
    """From `costs` [rings, overlaps], those after `samples`, and each step's best top bits."""
    choices = []
    for sample in samples.T:
        totals = (values - sample[:, None]).square_().view(len(costs), -1, 2**bits)
        costs, tops = totals.add_(costs[..., None]).view(len(costs), 2**bits, -1).min(1)
        choices.append(tops.to(torch.uint8))
    return costs, choices


def _trace_back(choices: list[Tensor], overlap: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes of the best paths that end in `overlap` [rings, 1], and where they began."""
    codes = []
    for tops in reversed(choices):
        state = tops.gather(1, overlap).long() * tops.shape[1] + overlap
        codes.append(state & (2**bits - 1))
        overlap = state >> bits
    return torch.cat(codes[::-1], 1).to(torch.uint8), overlap
