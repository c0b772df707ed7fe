"""`quantize_layer` against a naive GPTQ, and `capture_layer` against hooks in transformers."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import naive
import problems
import quant
import tiny
from quant import Refusal, solver

WEIGHT, X = problems.layer(32, 64)
SMALL = {"wbits": 3, "groupsize": 32}


def output_error(outputs, weight, x):
    wanted = x.double() @ weight.double().T
    return float((outputs.double() - wanted).square().sum() / wanted.square().sum())


def test_gptq_is_the_papers_however_the_layer_and_its_inputs_are_given():
    wanted = naive.gptq(WEIGHT, X, 3, 32, act_order=True).float()
    conv, hessian = Conv1D(32, 64), X.T @ X
    conv.weight.data = WEIGHT.T.clone()
    for layer, given in (
        (WEIGHT, {"inputs": X.view(4, 8, -1, 64)}),
        (conv, {"inputs": ((batch,) for batch in X.double().split(100))}),
        (WEIGHT.numpy(), {"hessian": hessian / 512}),
        (WEIGHT, {"inputs": hessian}),
    ):
        packed = quant.quantize_layer(layer, **given, method="gptq", **SMALL)
        assert torch.isclose(packed.dequantize(), wanted, atol=1e-4).float().mean() > 0.99
        assert (packed.damping, packed.notes) == (0.01, [])
    assert torch.equal(hessian, X.T @ X) and torch.equal(WEIGHT, problems.layer(32, 64)[0])
    assert packed.bits_per_weight == 3 + (16 + 3) / 32


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((300, 100), SMALL),  # with more rows than the solver's sketch, and a short last group
        ((32, 64), SMALL | {"method": "awq"}),
        ((32, 64), {"wbits": 2, "target": "trellis"}),
        ((8, 256), {"target": "gguf_q4_k_m"}),
        ((8, 64), {"target": "nvfp4"}),
    ],
)
def test_the_layer_has_the_error_that_it_states_and_beats_rtn(shape, settings):
    layer = nn.Linear(*reversed(shape))
    layer.weight.data, x = problems.layer(*shape, tokens=1024)
    x, held_out = x.chunk(2)
    packed = quant.quantize_layer(layer, x, **settings)
    for error, inputs in ((packed.error, x), (packed.error_on(layer, held_out), held_out)):
        measured = output_error((packed(inputs) - layer.bias).detach(), layer.weight.data, inputs)
        assert error == pytest.approx(measured, rel=0.05)  # the CPU kernel rounds x to int8
    plain = quant.quantize_layer(layer, **settings | {"method": "rtn"})
    assert packed.error < plain.error_on(layer, x) and plain.damping is None
    assert packed.bfloat16()(x[None].bfloat16()).dtype == torch.bfloat16


def test_parts_are_settings_or_objects():
    class Recorded:
        def round(self, problem):
            self.result = solver.Sweep().round(problem)
            return self.result

    own = Recorded()
    packed = quant.quantize_layer(WEIGHT, X, method="rtn", rounding=own, **SMALL)
    assert torch.equal(packed.dequantize(), own.result.dequantize())
    whole = solver.Method(solver.MinMaxGrid(), rounding=solver.Sweep())
    for settings in ({"method": whole}, {"method": "gptq", "order": None}):
        assert quant.quantize_layer(WEIGHT, X, **settings, **SMALL).error == packed.error
    descent = {"_target_": "quant.solver.Descent", "rounds": 2}
    refined = quant.quantize_layer(
        WEIGHT, X, method="gptq", order=None, refinement=descent, **SMALL
    )
    assert refined.error < packed.error


def test_a_run_takes_an_object_as_it_takes_its_settings(run):
    as_settings = {"method.grid._target_": "quant.solver.SearchGrid", "method.grid.steps": 3}
    wanted = run(**as_settings, dry_run=True)
    given = run(grid=solver.SearchGrid(steps=3), dry_run=True)
    assert (given["config"], given["identity"]) == (wanted["config"], wanted["identity"])

    class Local(solver.MinMaxGrid):
        pass

    with pytest.raises(Refusal, match="top level"):
        run(grid=Local())


def test_it_says_what_it_left_out_and_the_damping_that_it_needed():
    notes = quant.quantize_layer(WEIGHT, hessian=X.T @ X, method="tuned").notes
    for slot in ("weighting", "target", "guidance", "tuning", "distillation", "shrinkage"):
        assert f"method.{slot}" in " ".join(notes)
    singular = quant.quantize_layer(WEIGHT.bfloat16(), X[:4].bfloat16(), method="gptq", damp=0)
    assert singular.damping > 0 and "needed damping" in singular.notes[0]


@pytest.mark.parametrize(
    ("layer", "given", "message"),
    [
        (nn.ReLU(), {"inputs": X}, "Pass an nn.Linear"),
        (WEIGHT[0], {"inputs": X}, r"weight is \[64\]"),
        (WEIGHT / 0, {"inputs": X}, "weight holds a NaN"),
        (WEIGHT.T, {"inputs": X}, r"takes \[..., 32\]"),
        (WEIGHT, {"inputs": X.long()}, "capture_layer"),
        (WEIGHT, {"inputs": X / 0}, "inputs hold a NaN"),
        (WEIGHT, {"inputs": []}, "no tokens"),
        (WEIGHT, {}, "or their Hessian"),
        (WEIGHT, {"inputs": X, "hessian": X.T @ X}, "Pass one"),
        (WEIGHT, {"hessian": X @ X.T}, "has 64 inputs"),
        (WEIGHT, {"hessian": X[:64]}, "symmetric"),
        (WEIGHT, {"hessian": X.T @ X, "method": "awq"}, "magnitudes"),
        (WEIGHT[:5], {"inputs": X, "target": "trellis"}, "16 × 16"),
        (WEIGHT, {"inputs": X, "target": "gguf_q4_k"}, "1 × 256"),
        (WEIGHT, {"inputs": X, "nsamples": 4}, "does not apply"),
        (WEIGHT, {"inputs": X, "bits": 4}, "Did you mean wbits"),
        (WEIGHT, {"inputs": X, "rounding": solver.Sweep}, r"Sweep\(\)"),
        (WEIGHT, {"inputs": X, "grid": solver.Sweep()}, "`fit` method"),
    ],
)
def test_bad_arguments_are_refused(layer, given, message):
    with pytest.raises(Refusal, match=message):
        quant.quantize_layer(layer, **given)


def hooked(folder, windows, names):
    model, seen = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), {}
    for name in names:
        model.get_submodule(name).register_forward_hook(
            lambda _, args, output, name=name: seen.update({name: (args, output)})
        )
    model(windows)
    return seen


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_captured_layers_are_what_hooks_see(family, request):
    folder, windows = request.getfixturevalue(family), torch.randint(3, 200, (20, 64))
    found = quant.capture_layers(folder, ["1", "lm_head"], windows, device="cpu")
    assert len(found) == {"llama": 8, "gpt2": 5}[family]
    for name, ((x, *_), output) in hooked(folder, windows, found).items():
        x, own = x.flatten(0, 1), found[name]
        assert own.tokens == windows.numel()
        torch.testing.assert_close(own.inputs, x, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(own.layer(x), output.flatten(0, 1), atol=1e-3, rtol=1e-3)
        assert (own.hessian - x.T @ x).norm() < 1e-4 * own.hessian.norm()


def test_an_expert_gets_the_tokens_that_are_routed_to_it(tmp_path):
    folder = tiny.save("mixtral", tmp_path / "moe", num_local_experts=3)
    windows, moe = torch.randint(3, 200, (2, 32)), "model.layers.1.mlp.experts"
    (hidden, chosen, _), _ = hooked(folder, windows, [moe])[moe]
    x = hidden[(chosen == 2).any(1)]
    found = quant.capture_layer(
        folder, "layers.1.*.experts.2.w1", windows, keep_inputs=False, device="cpu"
    )
    assert found.inputs is None and 0 < found.tokens == len(x) < windows.numel()
    assert (found.hessian - x.T @ x).norm() < 1e-4 * found.hessian.norm()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("q_proj", {}, "capture_layers"),
        ("layers.7", {}, "matches no matrix"),
        ("lm_head", {"max_memory": "1MiB", "nsamples": 2}, "keep_inputs=False"),
        ("lm_head", {"wbits": 3}, "does not apply"),
    ],
)
def test_a_bad_capture_is_refused(name, settings, message, llama, text_file):
    with pytest.raises(Refusal, match=message):
        quant.capture_layer(llama, name, text_file, **settings)


def test_a_packed_layer_survives_a_cast_and_is_not_quantized_again():
    packed = quant.quantize_layer(WEIGHT, X, method="plus", **SMALL)
    weight = packed.dequantize()
    assert packed.factors is not None and torch.equal(packed.bfloat16().dequantize(), weight)
    with pytest.raises(Refusal, match="already quantized"):
        quant.quantize_layer(packed.linear, X)
