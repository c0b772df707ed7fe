"""The search of viterbi.py on a GPU: each program takes whole rings, one after another.

A step reads one row of a program's costs and writes the other, and a barrier ends it. Only a
program's own threads touch its scratch memory, so that barrier is all the ordering there is.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quant_kernels.triton_launch import launch, processors

WARPS, STATES_AT_ONCE = 16, 4096  # eight states a thread, whose values are one wide load


@triton.jit
def _least(x: tl.tensor) -> tl.tensor:
    return tl.reduce(x, 0, tl.standard._elementwise_min)


@triton.jit
def _advance(
    sample: tl.tensor,
    floor: tl.tensor,  # the least of the old costs, which is taken off them all
    values_ptr: tl.tensor,
    old_ptr: tl.tensor,
    new_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    BITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
    TOPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """One step, over tiles of TOPS candidates for BLOCK overlaps. Gives the least new cost.

    No cost is negative, so costs have the order of their bits. A candidate's top bits replace its
    cost's lowest ones, and then one integer minimum finds both the best cost and whose it is.
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    least, top = tl.full((BLOCK,), 0x7F800000, tl.int32), tl.arange(0, TOPS)[:, None]
    for first in tl.static_range(0, OVERLAPS, BLOCK):
        overlap = first + tl.arange(0, BLOCK)
        best = tl.full((TOPS, BLOCK), 0x7F800000, tl.int32)
        state = top * OVERLAPS + overlap[None, :]
        for first_top in tl.static_range(0, 1 << BITS, TOPS):
            error = tl.load(values_ptr + state + first_top * OVERLAPS).to(tl.float32) - sample
            before = tl.load(old_ptr + (state >> BITS) + (first_top * OVERLAPS >> BITS)) - floor
            cost = tl.fma(error, error, before).to(tl.int32, bitcast=True)
            best = tl.minimum(best, cost & ~MASK | first_top)
        chosen = _least(best | top)
        tl.store(choices_ptr + overlap, (chosen & MASK).to(tl.uint8), cache_modifier=".cg")
        tl.store(new_ptr + overlap, (chosen & ~MASK).to(tl.float32, bitcast=True))
        least = tl.minimum(least, chosen & ~MASK)
    return _least(least).to(tl.float32, bitcast=True)


@triton.jit
def _state(overlap: tl.tensor, choices_ptr: tl.tensor, OVERLAPS: tl.constexpr) -> tl.tensor:
    """The last state of the best path to `overlap`."""
    return tl.load(choices_ptr + overlap, cache_modifier=".cg").to(tl.int32) * OVERLAPS + overlap


@triton.jit(do_not_specialize=["rings"])
def search_kernel(
    samples_ptr: tl.tensor,  # float32 [rings, LENGTH]
    values_ptr: tl.tensor,  # float16 [states], which can stay in the L1 cache
    codes_ptr: tl.tensor,  # uint8 [rings, LENGTH]
    costs_ptr: tl.tensor,  # float32 [programs, 2, OVERLAPS]
    choices_ptr: tl.tensor,  # uint8 [programs, LENGTH, OVERLAPS]
    rings: tl.tensor,
    LENGTH: tl.constexpr,
    WARM_UP: tl.constexpr,  # even, so that step t reads the row t mod 2 in either pass
    BITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
    TOPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A first pass is free at both ends, and fixes the seam. If the best path to the seam does not
    also begin there, a second pass allows no other beginning."""
    ring = tl.program_id(0).to(tl.int64)
    costs_ptr += ring * (2 * OVERLAPS)
    choices_ptr += ring * (LENGTH * OVERLAPS)
    every, seam = tl.arange(0, OVERLAPS), rings * 0 - 1
    while ring < rings:
        is_free = seam < 0
        tl.store(costs_ptr + every, tl.where(is_free | (every == seam), 0.0, 1e30))
        tl.debug_barrier()
        t, floor = tl.where(is_free, -WARM_UP, 0), tl.full((), 0.0, tl.float32)
        while t < LENGTH:
            at = (t + WARM_UP * LENGTH) % LENGTH
            # Far beyond the values, a sample's error would only drown the other costs.
            sample = tl.minimum(tl.maximum(tl.load(samples_ptr + ring * LENGTH + at), -8.0), 8.0)
            old, new = costs_ptr + (t & 1) * OVERLAPS, costs_ptr + (~t & 1) * OVERLAPS
            choices = choices_ptr + at * OVERLAPS
            floor = _advance(
                sample, floor, values_ptr, old, new, choices, BITS, OVERLAPS, TOPS, BLOCK
            )
            tl.debug_barrier()
            t += 1

        end = seam
        if is_free:
            last = tl.load(costs_ptr + LENGTH % 2 * OVERLAPS + every)
            end = _least(tl.where(last == floor, every, OVERLAPS - 1))
        codes, start = codes_ptr + ring * LENGTH, end
        while t > 0:
            t -= 1
            state = _state(start, choices_ptr + t * OVERLAPS, OVERLAPS)
            tl.store(codes + t, (state % (1 << BITS)).to(tl.uint8))
            start = state >> BITS
        # The path that ends in `start` differs from this one only until they meet.
        t, closed = t + LENGTH, start
        while (t > 0) & (closed != end):
            t -= 1
            state = _state(closed, choices_ptr + t * OVERLAPS, OVERLAPS)
            tl.store(codes + t, (state % (1 << BITS)).to(tl.uint8))
            closed, end = state >> BITS, _state(end, choices_ptr + t * OVERLAPS, OVERLAPS) >> BITS
        is_done = (closed == end) | ~is_free
        seam = tl.where(is_done, -1, start)
        ring += tl.where(is_done, tl.num_programs(0), 0)
        tl.debug_barrier()  # no thread may start the next pass while another reads this one's


def sizes(bits: int, state_bits: int) -> dict[str, int]:
    """The kernel's constants. Where overlaps are too few for a tile, candidates fill it."""
    overlaps = 2 ** (state_bits - bits)
    block = min(overlaps, STATES_AT_ONCE)
    tops = min(2**bits, STATES_AT_ONCE // block)
    return {"BITS": bits, "OVERLAPS": overlaps, "TOPS": tops, "BLOCK": block}


def search(samples: Tensor, values: Tensor, bits: int, warm_up: int) -> Tensor:
    """As `viterbi.search`, for finite and contiguous float32 `samples`."""
    (rings, length), device = samples.shape, samples.device
    constants = sizes(bits, len(values).bit_length() - 1)
    programs, overlaps = min(rings, processors(device)), constants["OVERLAPS"]
    codes = torch.empty_like(samples, dtype=torch.uint8)
    scratch = samples.new_empty(programs, 2, overlaps), codes.new_empty(programs, length, overlaps)
    arguments = samples, values.half(), codes, *scratch, rings, length, warm_up
    launch(search_kernel, (programs,), device, *arguments, **constants, num_warps=WARPS)
    return codes
