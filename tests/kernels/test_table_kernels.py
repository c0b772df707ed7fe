"""The native and Triton kernels on tables of levels, against brute force and plain torch."""

import pytest
import torch

from quant_kernels import checks, native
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
