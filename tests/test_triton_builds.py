"""The Triton kernels, compiled for three generations of GPU that need not be present."""

import re

import pytest

from quant_kernels import WIDTHS

pytest.importorskip("triton")

from quant_kernels import triton_tiles as tiles
from triton_compile import CAPABILITIES, compile_without_spills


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
