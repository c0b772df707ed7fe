"""Every part with a table of levels, against brute force; and what parts and storages declare."""

from dataclasses import replace

import pytest
import torch

from places import FAST_PLACES
from problems import hessian, layer, statistics_of
from quant import solver
from quant.solver import Codebook, Method, MinMaxGrid, Problem, Scheme, SearchGrid, Storage
from quant.solver.refinement import descend
from quant.solver.storage import Multiples
from quant.solver.tuning import Trainable, TunableMatrix
from quant_kernels import PackedEmbedding, PackedLinear

LEVELS = torch.tensor([-1.25, -0.625, -0.25, -0.0625, 0.125, 0.3125, 0.5625, 1])
TABLE = Codebook(LEVELS)
SYMMETRIC = Scheme(3, 16, True, codebook=TABLE)
SCHEMES = {
    "symmetric": SYMMETRIC,
    "signed": replace(SYMMETRIC, storage=Storage(signed=True)),
    "offsets": replace(SYMMETRIC, symmetric=False, storage=Storage(offsets=True)),
    "super-blocks": replace(SYMMETRIC, storage=Multiples(signed=True, shared=3)),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def values_of(result):
    """All the values [m, n, levels] that each weight could take."""
    scales, zeros = (each[:, result.groups, None] for each in (result.scales, result.zeros))
    return scales * (LEVELS - zeros)


def decoded(result):
    return values_of(result).gather(2, result.codes.long()[..., None])[..., 0]


def solved(scheme, grid, rounding, **parts):
    """A result, and its squared error on the calibration."""
    weight, x = layer(24, 48)
    method = Method(grid, order=solver.ActOrder(), rounding=rounding, **parts)
    [solution] = solver.solve([(weight, scheme)], statistics_of(x), method)
    return solution.quantized, float((x @ (weight - decoded(solution.quantized)).T).square().sum())


@each_scheme
def test_rounding_takes_the_nearest_level_of_a_grid_that_spans_the_group(scheme):
    weight = torch.randn(24, 48)
    result = solver.round_to_nearest(weight, MinMaxGrid(), scheme)
    distances = (values_of(result) - weight[..., None]).abs()
    torch.testing.assert_close((result.dequantize() - weight).abs(), distances.amin(-1))
    assert len(result.codes.unique()) == 8
    assert (result.dequantize() - weight).norm() < 0.25 * weight.norm()


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("rounding", [solver.Sweep(), solver.TrialSweep()])
def test_a_sweep_is_the_papers_recursion_on_the_grids_that_it_chose(rounding, static):
    weight, x = layer(24, 140)
    curvature = solver.factor(hessian(x), 0.01, None)
    result = rounding.round(Problem(weight, curvature, SearchGrid(2), SCHEMES["offsets"], static))
    upper = torch.linalg.cholesky(curvature.hessian().double().inverse(), upper=True)
    rest, values, codes = weight.double(), values_of(result), torch.empty_like(result.codes)
    for j in range(140):
        codes[:, j] = code = (values[:, j] - rest[:, j, None]).abs().argmin(1)
        rest -= (rest[:, j] - values[range(24), j, code])[:, None] / upper[j, j] * upper[j]
    assert (codes == result.codes).all(1).float().mean() > 0.9


@each_scheme
def test_each_part_lowers_the_error(scheme):
    steps = [
        (MinMaxGrid(), None, {}),
        (MinMaxGrid(), solver.Sweep(), {}),
        (SearchGrid(8), solver.Sweep(), {}),
        (SearchGrid(8), solver.TrialSweep(), {}),
        (SearchGrid(8), solver.TrialSweep(), {"refinement": solver.Descent()}),
    ]
    errors = [solved(scheme, grid, rounding, **parts)[1] for grid, rounding, parts in steps]
    assert errors == sorted(set(errors), reverse=True)


def test_descent_takes_the_best_level_and_the_gain_undoes_shrinkage():
    weight, x = layer(5, 40)
    problem = Problem(weight, solver.factor(hessian(x), 0.01, None), MinMaxGrid(), SYMMETRIC)
    start, h = solver.round_to_nearest(weight, MinMaxGrid(), SYMMETRIC), problem.curvature.hessian()
    codes = start.codes.clone()
    for j in range(40):
        losses = []
        for code in range(8):
            codes[:, j] = code
            error = (weight - decoded(replace(start, codes=codes))).double()
            losses.append((error @ h.double() * error).sum(1))
        codes[:, j] = torch.stack(losses).argmin(0)
    result = descend(start, problem)
    assert torch.equal(result.codes, codes)
    lost = (weight @ h * (weight - decoded(solver.Unbiased().restore(result, problem)))).sum(1)
    assert (lost.abs() < 1e-3 * (weight @ h * weight).sum(1)).all()


def test_tuning_moves_codes_from_level_to_level():
    start, _ = solved(SYMMETRIC, MinMaxGrid(), solver.Sweep())
    changes = (2 * torch.randn(24, 48)).requires_grad_()
    trainable = Trainable(3, torch.zeros(24, 3), None, None, changes)
    matrix = TunableMatrix(solver.Solution(start, None, 0.0), SYMMETRIC, trainable, None)
    weight, tuned = matrix(torch.eye(48)).T, matrix.tuned().quantized
    assert torch.equal(tuned.codes, (start.codes + changes.round()).clamp(0, 7).byte())
    torch.testing.assert_close(weight, decoded(tuned))
    assert (torch.autograd.grad(weight.sum(), changes)[0] > 0).all()


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
@each_scheme
def test_packed_layers_decode_the_table(scheme, backend, device):
    result = solver.round_to_nearest(torch.randn(24, 48), MinMaxGrid(), scheme)
    packed, expected = result.pack(3), decoded(result)
    assert torch.equal(solver.Quantized.unpack(packed).dequantize(), expected)
    linear = PackedLinear(packed, backend=backend).to(device, torch.bfloat16)
    torch.testing.assert_close(
        linear(torch.eye(48, device=device)).T.cpu(), expected, atol=1e-2, rtol=0
    )
    embedding = PackedEmbedding(linear, torch.nn.Embedding(24, 48))
    assert torch.equal(embedding(torch.arange(24, device=device)).cpu(), expected)


@pytest.mark.parametrize(
    ("levels", "symmetric", "reason"),
    [
        ([1, 0, 2, 3], True, "ascending"),
        ([-1, 0, 1, float("inf")], True, "finite"),
        ([-1, 0, 1], True, "needs 4"),
        ([0, 1, 2, 4], True, "both sides"),
        ([-2, 0, 1, 2], False, "integer zero points"),
    ],
)
def test_a_table_that_cannot_work_is_refused(levels, symmetric, reason):
    with pytest.raises(ValueError, match=reason):
        Scheme(2, 16, symmetric, codebook=Codebook(levels))


def test_only_a_table_changes_the_text_that_cache_keys_hash():
    storage = "Storage(signed=False, offsets=False, least_zero=0, bfloat16=False)"
    released = f"Scheme(bits=3, group_size=16, symmetric=True, storage={storage})"
    assert repr(Scheme(3, 16, True)) == released
    assert repr(SYMMETRIC) == f"{released[:-1]}, codebook=Codebook(levels={TABLE.levels}))"


def test_a_subclass_makes_no_promise_that_it_does_not_repeat():
    class Silent(solver.Sweep):
        def round(self, problem):
            assert problem.curvature.hessian().shape == (48, 48)
            return super().round(problem)

    class Declared(solver.Sweep):
        needs_hessian, supports_codebooks = False, True

    solved(Scheme(3, 16, True), MinMaxGrid(), Silent())
    with pytest.raises(ValueError, match=r"method.rounding \(Silent\).*supports_codebooks"):
        solved(SYMMETRIC, MinMaxGrid(), Silent())
    assert Method(MinMaxGrid(), rounding=Declared()).factors_in_place
    errors = {solved(SYMMETRIC, MinMaxGrid(), each)[1] for each in (Declared(), solver.Sweep())}
    assert len(errors) == 1
