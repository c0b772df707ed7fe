"""The Triton kernels, compiled for three generations of GPU that need not be present."""

import re
import subprocess
from pathlib import Path

import pytest

from quant_kernels import WIDTHS

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from quant_kernels import pivots, triton_pivots  # noqa: E402
from quant_kernels import triton_tiles as tiles  # noqa: E402
from quant_kernels.triton_sweep import BLOCK_ROWS, WARPS, sweep_kernel  # noqa: E402

CAPABILITIES, FUSED = (75, 80, 90), {"enable_fp_fusion": True}


def compile_without_spills(capability, kernel, pointers, constants, **options):
    """The PTX. Pointers are aligned, as the launcher finds them to be."""
    kinds = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = triton.compiler.ASTSource(kernel, kinds | pointers, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | FUSED)
    Path("kernel.cubin").write_bytes(compiled.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump.path
    assert b"STACK:0 " in subprocess.check_output([tool, "-res-usage", "kernel.cubin"])
    assert compiled.metadata.shared <= {75: 64, 80: 99, 90: 227}[capability] * 1024
    return compiled.asm["ptx"]


def products():
    """Every shipped configuration at every width. A quick run takes sm_80's, at one each."""
    count = 0
    for capability in CAPABILITIES:
        for path in ("vector", "split", "prefill"):
            for kinds in [("fp16", "bf16"), ("fp32",)] if capability > 75 else [("fp16", "fp32")]:
                units = tiles.units_of(capability // 10, kinds == ("fp32",))
                for config in tiles.configurations(path, units):
                    variants = [(bits, kinds[0]) for bits in WIDTHS] + [(3, k) for k in kinds[1:]]
                    count += 3
                    for variant in variants:
                        is_quick = variant == variants[count % len(variants)]
                        is_quick &= capability == 80 and kinds != ("fp32",)
                        marks = [] if is_quick else [pytest.mark.slow]
                        yield pytest.param(capability, path, config, *variant, marks=marks)


@pytest.mark.parametrize(("capability", "path", "config", "bits", "kind"), list(products()))
def test_the_product_has_wide_loads_and_no_spills(capability, path, config, bits, kind):
    pointers = {"x_ptr": f"*{kind}", "words_ptr": "*i32", "grids_ptr": "*i32"}
    pointers["y_ptr"] = "*fp32" if path == "split" else f"*{kind}"
    constants = {"N": 4096, "K": 11008, "WIDE": 4096, "GROUP": 128, "BITS": bits} | config.kwargs
    units = tiles.units_of(capability // 10, kind == "fp32")
    if path != "vector":
        constants |= {"SPLITS": 4 if path == "split" else 1, "IS_PAIRED": path == "prefill"}
        constants |= {"HAS_PTX": True, "BLOCK_K": tiles.tile_depth(128, units)}
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    ptx = compile_without_spills(capability, tiles.kernel_of(path), pointers, constants, **options)
    assert re.search(r"ld\.global\S*\.v[24]\.b32|cp\.async\.cg", ptx)
    assert ("mma" in ptx) == (path != "vector" and capability > 75 and kind != "fp32")
    assert ".ftz" not in ptx  # the vector path needs its subnormals


def test_pruning_drops_tiles_of_mostly_padding():
    configs = tiles.configurations("split", "sm_80")
    assert tiles.prune(configs, {"bucket": 4}, K=4096) == configs[:1]
    assert tiles.prune(configs, {"bucket": 64}, K=4096) == configs
    assert len(tiles.prune(tiles.configurations("vector", "sm_80"), {}, K=576)) == 1
    assert tiles.tuned("split", "sm_80", "any").cache_results


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("absent", ["codes_ptr", "pivots_ptr"])
def test_the_sweep_has_no_spills(capability, absent):
    pointers = {name: "*fp32" for name in sweep_kernel.arg_names if name.endswith("_ptr")}
    pointers["codes_ptr"] = "*u8"
    del pointers[absent]
    constants = {"BLOCK_COLUMNS": 128, "BLOCK_ROWS": BLOCK_ROWS, absent: None}
    ptx = compile_without_spills(capability, sweep_kernel, pointers, constants, num_warps=WARPS)
    assert f"sm_{capability}" in ptx


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_pivot_step_has_no_spills(capability):
    kernel = triton_pivots.pivot_kernel
    pointers = {name: "*fp32" for name in kernel.arg_names if name.endswith("_ptr")}
    pointers["chosen_ptr"] = "*i64"
    sizes = {"SCAN": triton_pivots.SCAN, "PANEL": pivots.PANEL, "BLOCK": triton_pivots.BLOCK}
    ptx = compile_without_spills(capability, kernel, pointers, sizes | {"SCANS": 4}, num_warps=8)
    assert f"sm_{capability}" in ptx
