"""The solver on trellis codes, against the block recursion in float64 and against plain grids."""

from dataclasses import replace

import pytest
import scipy.linalg
import torch

from places import needs_native
from problems import layer, statistics_of
from quant import solver
from quant.solver import strips
from quant.solver.transformed import typical_errors
from quant.solver.trellis import TrellisQuantized

pytestmark = needs_native
METHOD = solver.Method(
    solver.MinMaxGrid(),
    order=solver.TileOrder(),
    rounding=solver.ViterbiSweep(),
    transform=solver.RandomHadamard(),
)


def solved(weight, x, method=METHOD, bits=3, multiple=16, **how):
    scheme = solver.Trellis(bits=bits, multiple=multiple).scheme()
    return solver.solve([(weight, scheme)], statistics_of(x), method, **how)[0]


def loss(weight, solution, x):
    return float(
        ((weight - solution.weight()) @ x.T).square().sum() / (weight @ x.T).square().sum()
    )


def rotation(length, size):
    block = torch.from_numpy(scipy.linalg.hadamard(size)).double() / size**0.5
    return torch.block_diag(*[block] * (length // size))


def test_each_tile_is_searched_at_the_point_of_the_block_recursion(monkeypatch):
    (weight, x), seen, encode = layer(32, 96), [], solver.Trellis.encode
    monkeypatch.setattr(
        solver.Trellis, "encode", lambda s, u, **k: seen.append(u) or encode(s, u, **k)
    )
    result = solved(weight, x).quantized
    u, v = result.input_scales.double(), result.scales.double()
    left, right = rotation(32, 32), rotation(96, 32)
    target = left @ (weight / u / v) @ right
    rounded = left @ (result.dequantize() / u / v) @ right
    hessian = right @ (x.double() * u).T @ (x.double() * u) @ right
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(96)
    tiles = sorted(torch.arange(96).split(16), key=lambda j: -hessian[j, j].sum())
    for number, point in enumerate(seen):
        # The columns that are left take the least-squares answer to the errors so far.
        done, left = torch.cat([tiles[0][:0], *tiles[:number]]), torch.cat(tiles[number:])
        pull = (target - rounded)[:, done] @ hessian[done][:, left]
        wanted = target[:, left] + pull @ hessian[left][:, left].inverse()
        torch.testing.assert_close(point.double(), wanted[:, :16], atol=2e-3, rtol=0)
    assert len(seen) == 6


@pytest.mark.parametrize("bits", [2, 4])
def test_it_beats_searched_groups_that_store_more(bits):
    weight, x = layer(64, 128)
    grids = solver.Method(
        solver.SearchGrid(), order=solver.ActOrder(), rounding=solver.TrialSweep()
    )
    [plain] = solver.solve([(weight, solver.Scheme(bits, 64, False))], statistics_of(x), grids)
    solution = solved(weight, x, bits=bits)
    assert loss(weight, solution, x) < 0.75 * loss(weight, plain, x)
    assert solution.error == pytest.approx(loss(weight, solution, x), rel=1e-3)


def test_outliers_zero_rows_and_dead_inputs_cost_little():
    weight, x = layer(48, 64)
    usual = loss(weight, solved(weight, x), x)
    weight[:, 3] *= 300
    weight[5], weight[32:], x[:, 7] = 0, 0, 0
    x[:, 3] /= 300
    assert loss(weight, solved(weight, x), x) < 2 * usual
    assert solved(0 * weight, x).weight().abs().max() < 1e-5


def test_padding_is_solved_and_packed_away():
    weight, x = layer(24, 40)
    solution = solved(weight, x, replace(METHOD, gain=solver.Unbiased()), multiple=128)
    packed = solution.quantized.pack(3)
    assert packed.trellis.shape == (8, 8, 48) and loss(weight, solution, x) < 0.01
    torch.testing.assert_close(packed.dequantize(), solution.weight())
    again = TrellisQuantized.from_packed(packed, solution.quantized.codebook)
    assert torch.equal(replace(solution, quantized=again).weight(), solution.weight())


def test_spans_of_rows_change_nothing(monkeypatch):
    (weight, x), method = layer(96, 32), replace(METHOD, gain=solver.Unbiased())
    whole = solved(weight, x, method)
    monkeypatch.setitem(strips.WEIGHTS_AT_ONCE, "cpu", 1600)  # 32 rows and 64, of blocks of 32
    torch.testing.assert_close(solved(weight, x, method).weight(), whole.weight())


def test_the_gain_leaves_each_row_unbiased():
    weight, x = layer(32, 64)
    rounded = solved(weight, x, replace(METHOD, gain=solver.Unbiased(), damp=0.0), 2).weight()
    ratios = (rounded @ x.T * (weight @ x.T)).sum(1) / (weight @ x.T).square().sum(1)
    assert (ratios - 1).abs().max() < 2e-3


def test_guidance_lowers_the_loss_under_the_fisher_matrix():
    weight, x = layer(64, 32)
    gradients = torch.randn(500, 8) @ torch.randn(8, 64) + 0.3 * torch.randn(500, 64)
    method, fisher = replace(METHOD, guidance=solver.EndLoss()), gradients.T @ gradients
    plain, guided = (solved(weight, x, method, fishers=[each]).weight() for each in (None, fisher))
    plain, guided = ((gradients @ (weight - each) @ x.T).square().sum() for each in (plain, guided))
    assert guided < 0.6 * plain


def test_a_fisher_diagonal_moves_the_error_to_rows_that_matter_less():
    (weight, x), costs = layer(64, 32), torch.randn(64).mul(1.5).exp()
    method = replace(METHOD, guidance=solver.EndLoss())
    plain, guided = (solved(weight, x, method, fishers=[each]).weight() for each in (None, costs))
    plain, guided = (costs @ ((weight - each) @ x.T).square().sum(1) for each in (plain, guided))
    assert guided < 0.8 * plain


def test_a_singular_hessian_gets_more_damping():
    weight, x = layer(16, 64, tokens=8)
    solution = solved(weight, x, replace(METHOD, damp=0.0))
    assert solution.attempts > 1 and loss(weight, solution, x) < 0.01


def test_typical_errors_cost_what_the_search_does():
    weight, x = layer(64, 64)
    codebooks = [solver.Trellis(bits=bits) for bits in (2, 5)]
    drawn = typical_errors(weight, codebooks, statistics_of(x).hessian(), METHOD)
    for codebook, error in zip(codebooks, drawn, strict=True):
        expected = (error @ x.T).square().sum() / (weight @ x.T).square().sum()
        assert 0.7 < expected / solved(weight, x, bits=codebook.bits).error < 1.2


@pytest.mark.parametrize(
    "change",
    [{"order": solver.ActOrder()}, {"rounding": solver.Sweep()}, {"refinement": solver.Descent()}],
)
def test_parts_for_single_weights_are_refused(change):
    with pytest.raises(ValueError, match=f"This {next(iter(change))} .* does not suit a trellis"):
        solved(*layer(16, 16), replace(METHOD, **change))
