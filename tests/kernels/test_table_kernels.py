"""The native and Triton kernels on tables of levels, against brute force and plain torch."""

import pytest
import torch

from places import FAST_PLACES, TRITON_PLACES, needs_native
from quant_kernels import PackedLinear, checks, choose_backend, gpu_check, native
from quant_kernels.checks import TABLES
from quant_kernels.codebook import Codebook
from quant_kernels.sweep import sweep_block
from quant_kernels.table import float_format

each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def awkward_values(table):
    """Each level and each midpoint with their neighbours, and values in and beyond the range."""
    levels = torch.tensor(table.levels)
    marks = torch.cat([levels, (levels[1:] + levels[:-1]) / 2])
    beside = [marks.nextafter(torch.tensor(end)) for end in (-1e9, 1e9)]
    return torch.cat([marks, *beside, torch.randn(301) * levels[-1], levels * 3])


@each_table
def test_every_instruction_set_rounds_to_the_nearest_level_with_the_same_ties(table, monkeypatch):
    values, top = awkward_values(table), len(table.levels) - 1
    codes = table.encode(values.double(), top).float()  # which no kernel takes
    distances = (values.double()[:, None] - torch.tensor(table.levels)).abs()
    chosen = distances.gather(1, codes.long()[:, None])[:, 0]
    torch.testing.assert_close(chosen, distances.amin(1), rtol=1e-5, atol=0)
    ones = torch.ones(1, len(values))
    for isa in native.supported():
        monkeypatch.setenv("QUANT_CPU_ISA", isa)
        assert torch.equal(table.encode(values, top), codes)
        assert torch.equal(table.nearest(values, top), table.decode(codes))
        swept, _ = sweep_block(
            values[None], 0 * ones, ones, 0 * ones, ones[:, :1], top, "cpu", table
        )
        assert torch.equal(swept[0].float(), codes)


def test_a_float_format_is_recognized_and_rounds_as_a_cast_does():
    found = {name: float_format(table.levels) for name, table in TABLES.items()}
    assert {k: v for k, v in found.items() if v} == {"FP4": (1, 1, 6), "FP8": (3, 2**-6, 448)}
    assert not float_format(tuple(1.1 * level for level in TABLES["FP4"].levels))
    values = awkward_values(TABLES["FP8"]).clamp(-448, 448)
    assert torch.equal(TABLES["FP8"].nearest(values, 255), values.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("isa", native.supported())
@each_table
def test_the_native_sweeps_give_what_torch_does(table, isa, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", isa)
    shares = checks.solver_mismatches("cpu", "cpu", [(2, 13)], codebook=table)
    assert max(shares.values()) < checks.MISMATCHES, shares


def test_codes_beyond_the_table_never_reach_a_kernel():
    ones = torch.ones(1, 1)
    with pytest.raises(ValueError, match="0 to 7 do not fit 4 levels"):
        sweep_block(ones, ones, ones, ones, ones, 7, codebook=Codebook((-2, -1, 1, 3)))


@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
@pytest.mark.parametrize("name", ["16 levels", pytest.param("FP8", marks=pytest.mark.slow)])
def test_the_triton_sweeps_give_what_torch_does(name, backend, device):
    shares = checks.solver_mismatches(backend, device, [(2, 3)], codebook=TABLES[name])
    assert max(shares.values()) < checks.MISMATCHES, shares


@pytest.mark.parametrize("isa", native.supported())
@each_table
def test_the_native_product_is_as_exact_as_its_activations(table, isa, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", isa)
    errors = [checks.table_error(s, table, "cpu", "cpu", torch.float32) for s in checks.SHAPES]
    assert max(errors) < (1e-2 if len(table.levels) <= 16 else 1e-3), errors


@needs_native
@pytest.mark.parametrize(
    ("table", "allowed"),
    [
        (TABLES["16 integers"], 1e-6),
        (TABLES["FP4"], 1e-6),
        (TABLES["16 levels"], 2**-8),
        (TABLES["FP8"], 2**-14),
        (Codebook(sorted(sign * 4.0**power for sign in (-1, 1) for power in range(8))), 2**-15),
    ],
    ids=["16 integers", "FP4", "16 levels", "FP8", "too fine for bytes"],
)
def test_the_native_product_holds_each_level_to_a_fraction_of_the_largest(table, allowed):
    weight, matrix = checks.random_weight(
        16, 128, 32, len(table.levels).bit_length() - 1, False, table
    )
    found = PackedLinear(weight, backend="cpu")(torch.eye(128)).T
    assert (found - matrix).abs().max() < allowed * matrix.abs().max()


@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("FP4", 1, torch.float32),
        ("8 levels", 4, torch.float16),
        ("64 levels", 6, torch.float32),
        ("FP4", 4, torch.float16),
        ("FP8", 4, torch.float32),
    ],
)
def test_the_triton_product_is_exact(name, shape, dtype, backend, device):
    error = checks.table_error(checks.SHAPES[shape], TABLES[name], backend, device, dtype)
    assert error < checks.TOLERANCES[dtype]


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
@pytest.mark.parametrize("outputs", [20, 21], ids=["symmetric", "zero points"])
@each_table
def test_a_layer_gives_back_the_matrix_that_it_holds_once(table, outputs, backend, device):
    bits = len(table.levels).bit_length() - 1
    weight, _ = checks.random_weight(outputs, 40, 16, bits, True, table)
    layer = PackedLinear(weight, backend=backend).to(device)
    layer.prepare()
    assert not {"qweight", "scales"} & dict(layer.named_buffers()).keys()
    assert torch.equal(layer.packed.dequantize().cpu(), weight.dequantize())


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
def test_kernels_never_bypass_a_subclass(backend, device):
    class Own(Codebook):
        pass

    chosen = choose_backend(backend, torch.device(device)).for_codebooks(Own((-1, 0, 1, 3)))
    assert chosen.name == "reference" and f"{backend} back end has no kernel" in chosen.detail


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
def test_the_gpu_check_covers_tables(backend, device):
    found = gpu_check.run_tables(device)
    assert found["checks"] >= 5 and not found["failed"]
