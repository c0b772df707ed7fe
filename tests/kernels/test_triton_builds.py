"""The Triton kernels, compiled for three generations of GPU that need not be present."""

import re

import pytest

from quant_kernels import WIDTHS

pytest.importorskip("triton")

from triton_compile import CAPABILITIES, compile_without_spills

from quant_kernels import triton_decoder, triton_step
from quant_kernels import triton_tiles as tiles


def products():
    """Every shipped configuration at every bit-width. A quick run takes sm_80's, at one each."""
    count = 0
    for capability in CAPABILITIES:
        for path in ("vector", "split", "prefill"):
            for kinds in [("fp16", "bf16"), ("fp32",)] if capability > 75 else [("fp16", "fp32")]:
                hardware = tiles.matmul_hardware(capability // 10, kinds == ("fp32",))
                for config in tiles.configurations(path, hardware):
                    variants = [(bits, kinds[0]) for bits in WIDTHS] + [(3, k) for k in kinds[1:]]
                    count += 3
                    for variant in variants:
                        is_quick = variant == variants[count % len(variants)]
                        is_quick &= capability == 80 and kinds != ("fp32",)
                        marks = [] if is_quick else [pytest.mark.slow]
                        yield pytest.param(capability, path, config, *variant, marks=marks)


@pytest.mark.parametrize(("capability", "path", "config", "bits", "kind"), list(products()))
def test_the_matmul_has_wide_loads_and_no_spills(capability, path, config, bits, kind):
    check_product(capability, path, config, bits, kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "bits", "kind", "mantissa"),
    [
        ("vector", 4, "bf16", 0),
        ("split", 8, "fp16", 0),
        ("prefill", 4, "bf16", 0),
        ("split", 4, "bf16", 1),
        ("prefill", 8, "fp16", 3),
    ],
)
def test_so_has_the_matmul_with_a_table(path, bits, kind, mantissa):
    check_product(80, path, tiles.configurations(path, "sm_80")[0], bits, kind, True, mantissa)


def check_product(capability, path, config, bits, kind, has_table=False, mantissa=0):
    pointers = {"x_ptr": f"*{kind}", "words_ptr": "*i32", "grids_ptr": "*i32"}
    pointers["y_ptr"] = "*fp32" if path == "split" else f"*{kind}"
    constants = {"N": 4096, "K": 11008, "STRIDE": 4096, "GROUP": 128, "BITS": bits} | config.kwargs
    (pointers if has_table else constants)["levels_ptr"] = "*fp32" if has_table else None
    hardware = tiles.matmul_hardware(capability // 10, kind == "fp32")
    if path != "vector":
        constants |= {"SPLITS": 4 if path == "split" else 1, "IS_PAIRED": path == "prefill"}
        constants |= {
            "HAS_PTX": True,
            "MANTISSA": mantissa,
            "BLOCK_K": tiles.tile_depth(128, hardware),
        }
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    options["maxnreg"] = config.maxnreg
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


@pytest.mark.parametrize(
    ("capability", "kind", "size", "has_options"),
    [
        (90, "bf16", 128, True),
        pytest.param(90, "fp16", 64, False, marks=pytest.mark.slow),
        pytest.param(80, "fp32", 256, False, marks=pytest.mark.slow),
        pytest.param(75, "fp16", 80, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ["norm", "rotary", "attention", "merge", "gate"])
def test_the_decoder_has_no_spills(name, capability, kind, size, has_options):
    kernel = getattr(triton_step, f"{name}_kernel")
    size *= 64 if name in ("norm", "gate") else 1
    padded = 1 << (size - 1).bit_length()
    known = {"EPSILON": 1e-5, "HEADS": 64, "KV_HEADS": 8, "SIZE": size, "PADDED": padded}
    known |= {"WINDOW": 4096 * has_options, "SPLITS": triton_decoder.MOST_SPLITS}
    known["BLOCK"] = triton_decoder.GATED if name == "gate" else triton_decoder.TILE // padded
    if not has_options:
        known["update_ptr" if name == "norm" else "gamma_ptr"] = None
    constants = {key: known[key] for key in kernel.arg_names if key in known}
    kinds = {f"{key}_ptr": "*fp32" for key in ("residual", "gamma", "rope", "sums", "weights")}
    kinds["position_ptr"] = "*i32"
    pointers = {key: kinds.get(key, f"*{kind}") for key in kernel.arg_names if key not in known}
    warps = {"norm": triton_decoder.norm_warps(padded), "rotary": 1}.get(name, 4)
    ptx = compile_without_spills(capability, kernel, pointers, constants, num_warps=warps)
    assert name != "attention" or re.search(r"ld\.global\S*\.v4\.b32", ptx)
