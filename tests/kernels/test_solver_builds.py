"""The solver's Triton kernels, compiled for three generations of GPU that need not be present."""

import re

import pytest

pytest.importorskip("triton")

from triton_compile import CAPABILITIES, compile_for, compile_without_spills, dump

from quant_kernels import checks, triton_pivots, triton_sweep

EVERY_GPU = [pytest.param(each, marks=[pytest.mark.slow] * (each != 90)) for each in CAPABILITIES]


def sweep_arguments(window, levels=()):
    kernel = triton_sweep.sweep_kernel
    absent = ["groups_ptr"] if window else ["trial_scales_ptr", "trial_zeros_ptr", "pivots_ptr"]
    absent += [] if levels else ["table_ptr"]
    pointers = {name: "*fp32" for name in kernel.arg_names if name.endswith("_ptr")}
    pointers |= {"codes_ptr": "*u8", "groups_ptr": "*i64", "top": "fp32"}
    tiles = triton_sweep.WITH_TRIALS if window else triton_sweep.PLAIN
    constants = {"COLUMNS": 128, "NEAR": triton_sweep.NEAR, "WINDOW": window}
    constants |= tiles | dict.fromkeys(absent) | triton_sweep.table_constants(levels)
    return kernel, {k: v for k, v in pointers.items() if k not in absent}, constants


def loop_lengths(sass):
    """The instructions in each loop that has no other inside it."""
    jumps = re.findall(r"/\*([0-9a-f]{4,})\*/[^;]* BRA[^;]*0x([0-9a-f]+)", sass)
    loops = [(int(to, 16), int(at, 16)) for at, to in jumps if int(to, 16) < int(at, 16)]
    return [
        (end - start) // 16
        for start, end in loops
        if not any(start <= a and b < end for a, b in loops)
    ]


@pytest.mark.parametrize("capability", EVERY_GPU)
@pytest.mark.parametrize("window", [0, 16, pytest.param(128, marks=pytest.mark.slow)])
def test_the_sweep_stays_in_registers_with_few_instructions_a_column(capability, window):
    """A layout that repeats a trial's arithmetic in every thread would take over a thousand."""
    compiled = compile_for(capability, *sweep_arguments(window), num_warps=1)
    assert int(re.search(r"STACK:(\d+)", dump(compiled, "-res-usage"))[1]) <= 64
    assert 0 < max(loop_lengths(dump(compiled, "-sass"))) <= 200 + 2 * window


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 32])
def test_a_table_adds_at_most_half_to_the_instructions_of_a_column(window):
    lengths = []
    for levels in ((), checks.TABLES["16 levels"].levels, checks.TABLES["FP8"].levels):
        compiled = compile_for(80, *sweep_arguments(window, levels), num_warps=1)
        assert int(re.search(r"STACK:(\d+)", dump(compiled, "-res-usage"))[1]) <= 64
        lengths.append(max(loop_lengths(dump(compiled, "-sass"))))
    assert max(lengths) <= 1.5 * lengths[0], lengths


@pytest.mark.parametrize("capability", EVERY_GPU)
def test_the_pivots_have_no_spills(capability):
    kernel = triton_pivots.pivot_kernel
    pointers = {name: "*fp32" for name in kernel.arg_names if name.endswith("_ptr")}
    pointers["chosen_ptr"] = "*i64"
    tiles = dict(triton_pivots.TILES)
    warps = tiles.pop("num_warps")
    ptx = compile_without_spills(capability, kernel, pointers, tiles, num_warps=warps)
    assert f"sm_{capability}" in ptx
