"""Each part of `plus` and `tuned`, against brute force or the formula that defines it."""

import itertools
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from places import PLACES, TRITON_PLACES
from problems import hessian, layer, statistics_of
from quant import solver
from quant.solver import Problem, Scheme, SearchGrid
from quant.solver.curvature import estimate_importance
from quant.solver.order import by_whole_groups
from quant.solver.refinement import descend, refit_scales
from quant.solver.tuning import Trainable, TunableMatrix
from quant_kernels.pivots import least_pivots
from quant_kernels.sweep import sweep_block


def losses(result, problem):
    """L for each row, in float64."""
    error = (problem.target - result.dequantize()).double()
    return ((error @ problem.curvature.hessian().double()) * error).sum(1)


def problem_of(outputs, inputs, scheme, seed=0, **changes):
    weight, x = layer(outputs, inputs, seed=seed)
    curvature = solver.factor(hessian(x), 0.01, solver.ActOrder())
    return Problem(weight, curvature, solver.MinMaxGrid(), scheme, **changes)


@pytest.mark.parametrize(("rows", "residual"), [(6, True), (6, False), (30, False)])
def test_the_corrected_target_is_the_least_squares_solution(rows, residual, monkeypatch):
    monkeypatch.setattr("quant.solver.strips.STRIP_SIZE", 8)
    weight, x = layer(rows, 20)
    y, gap, weights = x + 0.2 * torch.randn_like(x), torch.randn(len(x), rows), torch.rand(len(x))
    statistics = solver.Statistics(20, x.device)
    given = (None, (x - y) @ weight.T + gap) if residual else (x, None)
    statistics.add(y, *given, weights)
    target = weight + solver.CorrectedTarget(1.0, 2.0).shift(weight, deepcopy(statistics), 0.05)

    root = ((0.05 + 2 * (20 / 512) ** 0.5) * (y * weights[:, None]).square().sum(0).mean()).sqrt()
    wanted = x @ weight.T + gap * residual
    left = torch.cat([y * weights[:, None], root * torch.eye(20)]).double()
    right = torch.cat([wanted * weights[:, None], root * weight.T]).double()
    torch.testing.assert_close(
        target.double(), torch.linalg.lstsq(left, right).solution.T, atol=1e-4, rtol=0
    )
    half = weight + solver.CorrectedTarget(0.5, 2.0).shift(weight, statistics, 0.05)
    torch.testing.assert_close(half, (weight + target) / 2)


def test_min_pivot_is_the_greedy_elimination():
    h = hessian(layer(1, 150)[1]) + torch.eye(150)  # wider than one panel
    rest, left, expected = h.double(), set(range(150)), []
    while left:
        j = min(left, key=lambda k: rest[k, k])
        rest = rest - rest[:, j, None] * rest[j] / rest[j, j]
        left.remove(j)
        expected.insert(0, j)
    assert solver.MinPivot().permutation(h, "auto").tolist() == expected


@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
def test_pivots_in_triton_are_those_of_plain_torch(backend, device):
    h = hessian(layer(1, 150)[1]) + torch.eye(150)
    chosen, panel = least_pivots(h.to(device), 12, backend)
    expected = least_pivots(h, 12, "reference")
    assert chosen.tolist() == expected[0].tolist()
    torch.testing.assert_close(panel.cpu(), expected[1], rtol=1e-4, atol=1e-3)
    singular = least_pivots(torch.ones(6, 6, device=device), 6, backend)[0]
    assert sorted(singular.tolist()) == list(range(6))


def test_whole_groups_keep_their_inner_order():
    groups = torch.tensor([0, 0, 0, 1, 1, 1, 2])
    for order, expected in [("5134620", "5341206"), ("3456012", "3456012"), ("6103254", "6102354")]:
        found = by_whole_groups(torch.tensor([*map(int, order)]), groups)
        assert "".join(map(str, found.tolist())) == expected


@pytest.mark.parametrize("given", ["x", "output_gap"])
def test_dividing_the_inputs_gives_the_statistics_of_the_divided_inputs(given):
    weight, x = layer(6, 20)
    y, factors = x + 0.2 * torch.randn_like(x), torch.rand(20) + 0.5
    statistics = solver.Statistics(20, x.device)
    statistics.add(y, **{given: x if given == "x" else (x - y) @ weight.T})
    statistics.divide_inputs(factors)
    divided = (y / factors).double()
    for found, left in [
        (statistics.hessian(), divided),
        (statistics.take_pull(weight), ((x - y) @ weight.T).double()),
    ]:
        assert (found - left.T @ divided).norm() < 1e-4 * found.norm()


@pytest.mark.parametrize("sym", [False, True])
def test_grid_search_takes_its_best_candidate(sym):
    scheme, grid = Scheme(2, 16, sym), SearchGrid(5)
    weights, importance = torch.randn(3, 2, 16), torch.rand(2, 16)

    def cost(scales, zeros):
        levels = scales[..., None, None] * (torch.arange(4) - zeros[..., None, None])
        return ((weights[..., None] - levels).square().amin(-1) * importance).sum(-1)

    best = cost(*grid.fit(weights, importance, scheme))
    torch.testing.assert_close(best, cost(*grid.candidates(weights, scheme)).amin(0))
    assert best.sum() < cost(*solver.MinMaxGrid().fit(weights, importance, scheme)).sum()


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_trials_give_each_row_the_candidate_of_least_loss(backend, device):
    problem = replace(problem_of(70, 24, Scheme(3, -1, False)), grid=SearchGrid(2))
    curvature, target = problem.curvature, problem.target[:, problem.curvature.order].T
    ordered, costs = curvature.hessian()[curvature.order][:, curvature.order], []
    for grid in zip(*problem.grid.candidates(problem.target, problem.scheme), strict=True):
        given = target, torch.zeros_like(target), *grid, curvature.feedback
        _, errors = sweep_block(*given, 7, "reference")
        costs.append((errors * (ordered @ errors)).sum(0))
    moved = solver.factor(curvature.undamped.to(device), 0.01, solver.ActOrder())
    there = replace(problem, target=problem.target.to(device), curvature=moved, backend=backend)
    found = losses(solver.TrialSweep().round(there).to("cpu"), problem).float()
    assert torch.isclose(found, torch.stack(costs).amin(0), rtol=1e-3).float().mean() > 0.95


@given(
    inputs=st.integers(2, 300),
    size=st.sampled_from([-1, 8, 48, 128, 144]),
    static=st.booleans(),
    trials=st.booleans(),
)
def test_the_gradient_that_parts_hand_on_is_the_true_one(inputs, size, static, trials):
    """So a sweep's residuals are right too, wherever a short group falls in the order."""
    weight, x = layer(12, inputs, seed=inputs)
    scheme, rounding = Scheme(3, size, False), solver.TrialSweep() if trials else solver.Sweep()
    is_whole = static and rounding.takes_whole_groups(SearchGrid(), scheme.group_length(inputs))
    groups = scheme.groups(inputs) if is_whole else None
    curvature = solver.factor(hessian(x), 0.01, solver.ActOrder(), groups)
    problem = Problem(weight, curvature, SearchGrid(2), scheme, static)
    for steps in ([], [refit_scales], [descend, refit_scales, descend]):
        result = rounding.round(problem)
        for step in steps:
            result = step(result, problem)
        expected = (weight - result.dequantize()) @ curvature.hessian()
        assert (problem.take_gradient(result) - expected).norm() < 0.01 * expected.norm()


def test_a_result_that_was_changed_in_place_gets_a_new_gradient():
    problem = problem_of(6, 40, Scheme(3, 16, False))
    result = solver.Sweep().round(problem)
    result.scales.mul_(2)
    expected = (problem.target - result.dequantize()) @ problem.curvature.hessian()
    torch.testing.assert_close(problem.take_gradient(result), expected, rtol=1e-3, atol=1e-2)


def test_the_gain_undoes_the_shrinkage_of_each_row():
    problem = problem_of(20, 96, Scheme(2, 32, False))
    result = solver.Descent().refine(solver.Sweep().round(problem), problem)
    pull = problem.target @ problem.curvature.hessian()
    restored = solver.Unbiased().restore(result, problem).dequantize()
    wanted = (pull * problem.target).sum(1)
    torch.testing.assert_close((pull * restored).sum(1), wanted, rtol=1e-3, atol=0)


def test_importance_is_the_pivots_given_the_next_inputs(monkeypatch):
    h = hessian(layer(1, 100)[1])
    exact = solver.factor(h, 0.01, solver.ActOrder(), shrinkage=0.1)
    torch.testing.assert_close(estimate_importance(h, 0.01, 0.1), exact.importance())
    monkeypatch.setattr("quant.solver.curvature.WINDOW", 40)
    found, damped = estimate_importance(h, 0.01, 0.1), exact.hessian().double()
    for place, j in enumerate(exact.order):
        given = exact.order[place : place // 20 * 20 + 40]
        assert abs(found[j] * damped[given][:, given].inverse()[0, 0] - 1) < 1e-3


@given(
    inputs=st.integers(2, 140),
    bits=st.sampled_from([2, 3, 4, 8]),
    size=st.sampled_from([-1, 16, 40]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_refinement_never_raises_a_rows_loss(inputs, bits, size, flags):
    problem = problem_of(12, inputs, Scheme(bits, size, flags[0]), inputs, static_groups=flags[1])
    problem.target[0, :16] = 0  # a group of zeros, which makes the refit singular
    result = solver.Sweep().round(problem)
    for step in (refit_scales, descend) * 2:
        before, result = losses(result, problem), step(result, problem)
        assert (losses(result, problem) <= before * (1 + 1e-4) + 1e-12).all()
        assert torch.equal(result.scales, result.scales.half().float())


def test_refits_approach_the_best_scales():
    problem = problem_of(3, 40, Scheme(2, 16, False))
    result = solver.Sweep().round(problem)
    root = torch.linalg.cholesky(problem.curvature.hessian().double())
    for _ in range(6):
        result = refit_scales(result, problem)
    for steps, row, found in zip(result.steps(), problem.target, result.scales, strict=True):
        basis = steps.double() * (result.groups == torch.arange(3)[:, None])
        best = torch.linalg.lstsq((basis @ root).T, row.double() @ root).solution
        torch.testing.assert_close(found.double(), best, rtol=2e-3, atol=0)


def test_descent_takes_the_best_level_of_each_column_in_turn():
    problem = problem_of(5, 140, Scheme(2, 32, False))
    start = solver.round_to_nearest(problem.target, problem.grid, problem.scheme)
    codes = start.codes.clone()
    for j in range(140):
        options = []
        for level in range(4):
            codes[:, j] = level
            options.append(losses(replace(start, codes=codes), problem))
        codes[:, j] = torch.stack(options).argmin(0)
    assert torch.equal(descend(start, problem).codes, codes)


def test_scaling_minimizes_its_estimate_and_keeps_ties():
    weight, importance, ties = torch.randn(8, 6) * torch.rand(6), torch.rand(6), torch.arange(6) % 3
    factors = solver.BalancedScaling(0.25).factors([weight], importance, ties)

    def estimate(c):
        return (importance / c**2).sum() * (weight * c).square().sum()

    assert torch.equal(factors[:3], factors[3:])
    assert all(
        estimate(factors) <= estimate(factors * (0.5 + torch.rand(3))[ties]) for _ in range(100)
    )


def test_first_tokens_are_distinct_calibration_tokens_and_need_no_bos():
    windows = torch.randint(500, (8, 200))
    extra, factor = solver.TokenWeighting(sink=0.5, samples=60).openings(windows)
    assert len(extra.unique()) == 60
    assert torch.isin(extra, windows).all()
    assert (factor**2 - 1) * (8 + 60) == pytest.approx(0.5 * 1600)
    windows[:, 0] = 1
    assert len(solver.TokenWeighting().openings(windows)[0]) == 0


def test_row_feedback_lowers_the_two_sided_loss():
    weight, x = layer(64, 48)
    h, s = hessian(x), hessian(layer(1, 64, seed=1)[1])

    def loss(row_sets):
        method = solver.Method(
            solver.MinMaxGrid(), rounding=solver.Sweep(), guidance=solver.EndLoss(row_sets=row_sets)
        )
        [solution] = solver.solve(
            [(weight, Scheme(4, 16, False))], statistics_of(x), method, fishers=[s]
        )
        error = weight - solution.weight()
        return float(torch.trace(s @ error @ h @ error.T))

    assert loss(16) < 0.7 * loss(1)


def test_each_set_of_rows_compensates_best_for_the_errors_before_it():
    target, s = torch.randn(12, 16), hessian(layer(1, 12, seed=1)[1])
    aims, scheme = [], Scheme(2, 16, False)

    def round_set(rows):
        aims.append(rows)
        return solver.round_to_nearest(rows, solver.MinMaxGrid(), scheme)

    result = solver.EndLoss(row_sets=3, damp=0.05).round_rows(target, s, round_set)
    damped = (s + 0.05 * s.diagonal().mean() * torch.eye(12)).double()
    order, errors = s.diagonal().argsort(descending=True), (target - result.dequantize()).double()
    for count in (4, 8):
        done, rest = order[:count], order[count:]
        best = torch.linalg.solve(damped[rest][:, rest], damped[rest][:, done] @ errors[done])
        torch.testing.assert_close(
            aims[count // 4], (target[rest] + best)[:4].float(), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("static", [True, False])
def test_a_tunable_matrix_computes_what_it_will_store(static):
    problem = problem_of(6, 40, Scheme(2, 16, False), static_groups=static)
    solution = solver.Solution(solver.Sweep().round(problem), torch.rand(40) + 0.5, 0.0)
    trainable = Trainable(
        2, torch.randn(6, 3) / 9, torch.randn(20) / 9, torch.arange(40) // 2, torch.randn(6, 40) * 2
    )
    tunable = TunableMatrix(solution, problem.scheme, trainable, None)
    assert tunable.tuned().quantized.codes.max() == 3
    torch.testing.assert_close(
        tunable(torch.eye(40)).T, tunable.tuned().weight(), rtol=1e-3, atol=1e-6
    )


@given(st.integers(1, 6), st.integers(0, 2**31), st.floats(0, 1))
def test_the_allocation_is_optimal(items, seed, share):
    rng = np.random.default_rng(seed)
    sizes, costs = rng.integers(1, 30, (items, 4)), rng.integers(0, 50, (items, 4)).astype(float)
    budget = int(sizes.min(1).sum() + share * np.ptp(sizes, axis=1).sum())
    rows = np.arange(items)
    allowed = (
        c for c in itertools.product(range(4), repeat=items) if sizes[rows, c].sum() <= budget
    )
    chosen = solver.allocate(sizes, costs, budget)
    assert sizes[rows, chosen].sum() <= budget
    assert costs[rows, chosen].sum() == min(costs[rows, choice].sum() for choice in allowed)
