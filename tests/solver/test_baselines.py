"""AWQ, SmoothQuant and HQQ, against their papers' algorithms written out in plain loops."""

import pytest
import torch

import quant
import tiny
from problems import hessian, layer
from quant import solver
from quant.solver import Problem, Scheme, Statistics, Storage

SCHEME = Scheme(3, 16, False)


def rounded(values, bits=3):
    """One group, on a min-max grid with a float16 scale and an integer zero point."""
    low, high, top = values.min().clamp(max=0), values.max().clamp(min=0), 2**bits - 1
    scale = ((high - low) / top).half().float()
    zero = (-low / scale).round()
    return ((values / scale + zero).round().clamp(0, top) - zero) * scale


def with_magnitudes(x):
    statistics = Statistics(x.shape[1], x.device, magnitudes=True)
    for batch in x.split(100):
        statistics.add(batch)
    return statistics


def test_awq_takes_the_exponent_whose_outputs_change_least():
    weight, x = layer(6, 32)
    x = x * torch.logspace(-1, 1, 32)

    def loss(factors):
        groups = (weight * factors).view(-1, 16)
        result = torch.stack([*map(rounded, groups)]).view_as(weight) / factors
        return (x @ (weight - result).T).square().sum()

    candidates = [x.abs().mean(0) ** (step / 20) for step in range(20)]
    best = min((each / (each.max() * each.min()).sqrt() for each in candidates), key=loss)
    halves = [(half, SCHEME) for half in weight.split(3)]
    found = solver.AwqScaling().search(halves, with_magnitudes(x), torch.arange(32))
    torch.testing.assert_close(found, best)
    assert loss(found) < 0.7 * loss(torch.ones(32))


def test_each_group_is_clipped_where_its_own_output_changes_least():
    weight, x = layer(5, 40)  # the last group is short
    problem = Problem(weight, solver.factor(hessian(x), 0.01, None), solver.MinMaxGrid(), SCHEME)
    found = solver.ClippedNearest().round(problem).dequantize()
    for row in range(5):
        for span in (slice(0, 16), slice(16, 32), slice(32, 40)):
            group, peak = weight[row, span], weight[row, span].abs().max()
            limits = [peak * (1 - step / 20) for step in range(10)]
            results = torch.stack([rounded(group.clamp(-each, each)) for each in limits])
            losses = ((group - results) @ x[:, span].T).square().sum(1)
            torch.testing.assert_close(found[row, span], results[losses.argmin()])


def test_smoothquant_gives_inputs_and_weights_the_same_peaks():
    weight, x = layer(6, 32)
    x[:, 3] *= 80
    search, matrices = solver.SmoothScaling().search, [(half, SCHEME) for half in weight.split(3)]
    factors = search(matrices, with_magnitudes(x), torch.arange(32))
    ratios = (x / factors).abs().amax(0) / (weight * factors).abs().amax(0)
    torch.testing.assert_close(ratios, ratios[0].expand(32))
    tied = search(matrices, with_magnitudes(x), torch.arange(32) % 16)
    assert torch.equal(tied[:16], tied[16:]) and tied.argmax() == 3


@pytest.mark.parametrize("size", [0.02, 3.0])  # at which no error is an outlier, and many are
def test_hqq_reaches_the_loss_of_the_half_quadratic_iteration(size):
    weight, scheme = size * torch.randn(3, 40), Scheme(3, 16, False, Storage(offsets=True))
    found = solver.round_to_nearest(weight, solver.HalfQuadraticGrid(), scheme)
    for row, scales, left in zip(weight, found.scales, weight - found.dequantize(), strict=True):
        for group, scale, ours in zip(row.split(16), scales, left.split(16), strict=True):
            zero, beta, tried = -group.min().clamp(max=0) / scale, 10, []
            for _ in range(20):
                codes = (group / scale + zero).round().clamp(0, 7)
                error = group - (codes - zero) * scale
                tried.append(float(error.abs().mean()))
                outliers = error.sign() * (error.abs() - error.abs() ** -0.3 / beta).relu()
                zero, beta = (codes - (group - outliers) / scale).mean(), beta * 1.01
            assert float(ours.abs().mean()) == pytest.approx(min(tried), rel=0.005)
    plain = solver.round_to_nearest(weight, solver.MinMaxGrid(), scheme)
    assert (weight - found.dequantize()).abs().sum() < (weight - plain.dequantize()).abs().sum()


@pytest.mark.parametrize(("method", "family"), [("awq", "mixtral"), ("smoothquant", "llama")])
def test_a_baseline_scales_its_inputs_and_stays_near_the_float_model(run, tmp_path, method, family):
    folder = tiny.save(family, tmp_path / "source")
    results = run(folder, method=method, wbits=8)
    assert any(each["scaled"] for each in results["layers"])
    tokens = torch.randint(tiny.VOCABULARY, (2, 24))
    paths = results["checkpoint"], folder
    ours, floats = (
        quant.load(path, "cpu", "float32", "reference")(tokens).logits for path in paths
    )
    assert (ours - floats).norm(dim=-1).median() < 0.03 * floats.norm(dim=-1).median()


@pytest.mark.parametrize("target", ["gptq", "mlx"])
def test_hqq_says_where_a_format_cannot_hold_its_zero_points(run, target):
    notes = run(calibration=None, method="hqq", target=target)["fallbacks"]
    assert any("HQQ needs" in note["message"] for note in notes) == (target == "gptq")
