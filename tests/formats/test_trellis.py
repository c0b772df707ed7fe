"""The trellis and EXL3 formats: what we write, and what exllamav3 writes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import naive
import quant
import tiny
from damage import change_tensors, changed
from families import FAMILIES
from outcomes import PROBE_TOKENS, logits, matrices
from quant import export
from quant.formats import open_model
from quant.results import RunResults
from quant.summary import describe_plan
from quant_kernels import TrellisWeight
from quant_kernels.checks import distance

MARKERS = {"mul1": 0x83DCD12D - 2**32, "mcg": 0xCBAC1FED - 2**32}
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"
SMALL = {"num_hidden_layers": 1, "vocab_size": tiny.VOCABULARY + 1}
TRELLIS = {"target": "trellis", "groupsize": "auto"}
EXL3 = TRELLIS | {"target": "exl3"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tmp_path_factory, text_file):
    """A tied model with biases and an odd vocabulary, in both formats."""
    folder = tmp_path_factory.mktemp("trellis")
    tiny.save("qwen2", folder / "float", tie_word_embeddings=True, **SMALL)
    common = {
        "nsamples": 16,
        "seqlen": 32,
        "eval": "none",
        "device": "cpu",
        "overrides": "v_proj:7",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CACHE_DIR", str(folder / "cache"))
        for name in ("trellis", "exl3"):
            quant.quantize(folder / "float", text_file, out=folder / name, target=name, **common)
    return folder


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def setting(**changes):
    def change(folder):
        settings = config_of(folder)["quantization_config"] | changes
        tiny.edit_json(Path(folder, "config.json"), quantization_config=settings)

    return change


def random_trellis(outputs, inputs, bits):
    words = torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, int(16 * bits))).short()
    return words, (0.1 * torch.randn(inputs)).half(), torch.randn(outputs).half()


def theirs(family, choose, signs=False, **changes):
    """Write a random model as exllamav3 would, and return the float model that it stands for.

    `choose` gives a matrix's bit-width and codebook, from a number that all experts share.
    """
    source = tiny.save(family, Path("float"), **SMALL | changes)
    shutil.copytree(source, "theirs")
    floats, stored = {key: each.clone() for key, each in naive.tensors(source).items()}, {}
    pattern = re.compile(r"(.*(_proj|\.w\d|lm_head))\.weight")
    names = [found[1] for key in sorted(floats) if (found := pattern.fullmatch(key))]
    numbers = {}
    for name in names:
        holder, _, local = name.rpartition(".")
        number = numbers.setdefault(local, len(numbers))
        weight, parts = floats[f"{name}.weight"], {name: slice(None)}
        if local == "qkv_proj":
            spans = slice(64), slice(64, 96), slice(96, None)
            parts = {f"{holder}.{x}_proj": span for x, span in zip("qkv", spans, strict=True)}
        elif local == "gate_up_proj":
            parts = {f"{holder}.gate_proj": slice(96), f"{holder}.up_proj": slice(96, None)}
        for part, rows in parts.items():
            (outputs, inputs), (bits, codebook) = weight[rows].shape, choose(number)
            words, suh, svh = random_trellis(outputs + -outputs % 128, 128, bits)
            own = {"trellis": words, "suh": suh, "svh": svh}
            if signs:
                svh = svh.sign() + (svh == 0)
                own["sv"] = ((svh.view(-1, 16) < 0) << torch.arange(16)).sum(1).short()
                del own["svh"]
            if codebook in MARKERS:
                own[codebook] = torch.tensor(MARKERS[codebook], dtype=torch.int32)
            if (bias := floats.get(f"{part}.bias")) is not None:
                own["bias"] = F.pad(bias.copy_(bias.half()).half(), (0, -outputs % 128))
            stored |= {f"{part}.{suffix}": tensor for suffix, tensor in own.items()}
            weight[rows] = naive.trellis_matrix(words, suh, svh, codebook)[:outputs, :inputs]
    packed = {f"{name}.weight" for name in names}
    save_file(
        {k: v for k, v in floats.items() if k not in packed} | stored, "theirs/model.safetensors"
    )
    settings = {"quant_method": "exl3", "version": "0.0.4", "bits": 3.25, "head_bits": 6}
    tiny.edit_json(Path("theirs/config.json"), quantization_config=settings)
    save_file(floats, source / "model.safetensors")
    return source


def exported(command, checkpoint, target, out="new"):
    return command(export, f"checkpoint={checkpoint}", f"target={target}", f"out={out}")


@pytest.mark.parametrize(
    ("bits", "codebook"),
    [*((bits, "mul1") for bits in (1, 1.5, 2, 2.5, 3.5, 7, 8)), (3, "mcg"), (5, "3inst")],
)
def test_every_kind_of_trellis_decodes_as_the_naive_decoder_does(bits, codebook):
    tensors = random_trellis(48, 32, bits)
    weight = TrellisWeight(*tensors, 45, 30, codebook=codebook)
    assert distance(weight.dequantize(), naive.trellis_matrix(*tensors, codebook)[:45, :30]) < 1e-6
    assert weight.has_kernels == (bits in (2, 7, 8))


def test_a_trellis_file_has_no_padding_and_stays_tied(made):
    folder = made / "trellis/model"
    stored, config = naive.tensors(folder), config_of(folder)
    assert config["tie_word_embeddings"] and not any("lm_head" in key for key in stored)
    assert (
        config["quantization_config"].items() >= {"quant_method": "trellis", "version": 1}.items()
    )
    assert stored[f"{Q.replace('q_', 'v_')}.trellis"].shape == (4, 2, 16 * 7)
    expected = naive.trellis_matrix(*(stored[f"{UP}.{end}"] for end in ("trellis", "suh", "svh")))
    assert distance(matrices(folder)[UP], expected) < 1e-6
    assert distance(logits(folder), logits(made / "float")) < 0.15


def test_an_exl3_file_is_padded_marked_and_listed(made):
    folder = made / "exl3/model"
    stored, config = naive.tensors(folder), config_of(folder)
    assert not config["tie_word_embeddings"]
    wanted = {"quant_method": "exl3", "bits": 4.2, "head_bits": 6, "codebook": "mul1"}
    assert config["quantization_config"].items() >= wanted.items()
    assert stored["lm_head.trellis"].shape == (8, 384 // 16, 16 * 6)
    assert stored[f"{Q}.mul1"].tolist() == MARKERS["mul1"]
    bias = naive.tensors(made / "float")[f"{Q}.bias"]
    assert torch.equal(stored[f"{Q}.bias"], F.pad(bias.half(), (0, 64)))
    whole = naive.trellis_matrix(*(stored[f"{UP}.{end}"] for end in ("trellis", "suh", "svh")))
    assert distance(matrices(folder)[UP], whole[:96, :64]) < 1e-6
    assert not whole[96:].any()  # exllamav3 hands these outputs to down_proj
    storage = json.loads((folder / "quantize_config.json").read_text())["tensor_storage"]
    listed = {key: own for each in storage.values() for key, own in each["stored_tensors"].items()}
    assert listed == {
        key: {"shape": list(each.shape), "torch_dtype": str(each.dtype).removeprefix("torch.")}
        for key, each in stored.items()
        if not key.endswith(".weight")
    }
    assert distance(logits(folder), logits(made / "float")) < 0.15


def test_the_plan_the_card_and_reports_speak_of_no_grid(made):
    plan = describe_plan(RunResults.read(made / "exl3/results.json"), with_modules=True)
    card = (made / "exl3/model/README.md").read_text()
    assert "trellis codes" in plan and "a trellis, with a scale" in card
    assert not re.search("symmetric|group|whole rows", plan.partition("\n")[2] + card)
    assert "In ExLlamaV3 (only its rules" in card and "Not in GPTQModel" in card
    assert [each.label for each in quant.load_runs(made)] == ["target=trellis", "target=exl3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TRELLIS | {"groupsize": 32}, "Leave groupsize unset"),
        (TRELLIS | {"sym": False}, "Leave sym unset"),
        (TRELLIS | {"overrides": "q_proj:4:32"}, "take it out"),
        (EXL3 | {"embedding_bits": 4}, "Leave embedding_bits unset"),
        (TRELLIS | {"head_bits": 4}, "lm_head.*multiples of 16.*target=exl3.*head_bits unset"),
        ({"wbits": 7}, "target=gptq has no 7-bit grid"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_work(run, made, settings, message):
    with pytest.raises(quant.Refusal, match=message):
        run(made / "float", **settings)
    assert not Path("out").exists()


@slow
def test_both_remedies_for_a_shape_work(run):
    model = tiny.save("llama", Path("odd"), intermediate_size=72, **SMALL)
    with pytest.raises(quant.Refusal, match=r"72 × 64\. Use target=exl3") as refusal:
        run(model, **TRELLIS)
    skip = re.search(r"skip=\[(.*?)\]", str(refusal.value))[1].split(",")
    for number, remedy in enumerate([EXL3, TRELLIS | {"skip": skip}]):
        checkpoint = run(model, out=str(number), **remedy)["checkpoint"]
        assert distance(logits(checkpoint), logits(model)) < 0.2


@slow
def test_a_budget_gives_a_blocks_experts_one_bit_width_in_exl3(run):
    model = tiny.save("mixtral", Path("moe"), num_local_experts=2, **SMALL)
    with pytest.raises(quant.Refusal, match=r"fuses .*experts\.0\.w1"):
        run(model, overrides="experts.0:5", **EXL3)
    results = run(model, bpw=17, **EXL3)
    assert 16 < results["bits_per_weight"] <= 17  # most of which is padding
    bits = {layer["name"]: layer["bits"] for layer in results["layers"]}
    assert all(bits[name.replace("experts.1", "experts.0")] == bits[name] for name in bits)
    assert distance(logits(results["checkpoint"]), logits(model)) < 0.3


@slow
def test_a_budget_and_a_packed_head(run, llama):
    results = run(bpw=3.9, head_bits=4, **TRELLIS)
    bits = {layer["name"]: layer["bits"] for layer in results["layers"]}
    assert 3.7 < results["bits_per_weight"] <= 3.9 and bits.pop("lm_head") == 4
    assert len(set(bits.values())) > 1
    grid = run(bpw=3.9, head_bits=4, out="grid")["checkpoint"]
    assert distance(logits(results["checkpoint"]), logits(llama)) < distance(
        logits(grid), logits(llama)
    )


def test_a_later_version_is_refused(made):
    shutil.copytree(made / "trellis/model", "later")
    setting(version=2)("later")
    with pytest.raises(quant.Refusal, match=r"version 2.*Upgrade"):
        quant.load("later")


def test_a_config_that_has_lost_its_settings_is_named(made):
    shutil.copytree(made / "trellis/model", "bare")
    tiny.edit_json(Path("bare/config.json"), quantization_config=None)
    with pytest.raises(quant.Refusal, match="no quantization_config"):
        quant.load("bare")
    assert quant.diagnose("bare")["verdict"] == "wrong config"


def test_a_trellis_is_saved_again_and_exl3_says_what_to_do(made):
    model = quant.load(made / "trellis", "cpu")
    model.save_pretrained("again")
    assert torch.equal(quant.load("again", "cpu")(PROBE_TOKENS).logits, model(PROBE_TOKENS).logits)
    with pytest.raises(quant.Refusal, match="Copy its folder"):
        quant.load(made / "exl3", "cpu").save_pretrained("padded")


KINDS = [(2.5, "mul1"), (3, "mcg"), (1, "mul1"), (4, "3inst"), (6, "mul1")]


@slow
@pytest.mark.parametrize("family", ["qwen2", "phi3", "mixtral", "qwen3_moe"])
def test_exllamav3s_files_are_run_copied_and_quantized_again(run, command, family):
    signs = family == "qwen2"
    changes = FAMILIES[family][0] | ({"mlp_only_layers": []} if family == "qwen3_moe" else {})
    expected = logits(theirs(family, lambda number: KINDS[number % 5], signs, **changes))
    assert distance(logits("theirs", "auto"), expected) < 1e-4
    record = open_model("theirs", "cpu").backend_record
    assert record["backend"] == "reference" and "-bit trellis with the" in record["backend_detail"]

    assert exported(command, "theirs", "exl3")[0] == 0
    assert torch.equal(logits("new"), logits("theirs"))
    assert ("num_experts" in config_of("new")) == (family == "qwen3_moe")  # as exllamav3 spells it
    as_written = {re.sub(r"\.sv$", ".svh", key) for key in naive.tensors("theirs")}
    assert naive.tensors("new").keys() == as_written
    again = run("theirs", None, dequantize=True, method="rtn", wbits=8)
    assert distance(logits(again["checkpoint"]), expected) < 0.1


@slow
def test_their_extra_layers_are_passed_over_and_their_packed_embedding_is_refused():
    layers = {"layer_types": ["full_attention"], "head_dim": 16}
    expected = logits(theirs("qwen3_5_text", lambda _: (4, "mul1"), **layers))
    extra = dict(zip(("trellis", "suh", "svh"), random_trellis(128, 128, 4), strict=True))
    change_tensors("theirs", lambda state: state.update({f"mtp.fc.{k}": extra[k] for k in extra}))
    assert distance(logits("theirs"), expected) < 1e-4
    changed("model.embed_tokens.trellis", lambda _: extra["trellis"])("theirs")
    with pytest.raises(quant.Refusal, match=r"embedding .* is a trellis"):
        quant.load("theirs")


@slow
def test_export_goes_both_ways_where_nothing_is_padded(run, command):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}
    model = tiny.save("llama", Path("even"), num_hidden_layers=1, vocab_size=384, **sizes)
    results = run(model, None, method="rtn", head_bits=3, **TRELLIS)
    assert results["runtimes"]["conversion"]["runtimes"].keys() == {"ExLlamaV3", "GPTQModel"}
    assert exported(command, results["checkpoint"], "exl3", "there")[0] == 0
    assert exported(command, "there", "trellis", "back")[0] == 0
    assert torch.equal(logits("there"), logits(results["checkpoint"]))
    files = (Path(folder, "model.safetensors") for folder in ("back", results["checkpoint"]))
    assert len({file.read_bytes() for file in files}) == 1


@slow
def test_export_refuses_other_padding_and_grids(run, made, command):
    grid = run(made / "float", None, method="rtn")["checkpoint"]
    for checkpoint, target, reason in [
        (made / "trellis", "exl3", "covers 64 × 64 weights, where the format's covers 128 × 128"),
        (made / "exl3", "trellis", "covers 128 × 128"),
        (made / "trellis", "gptq", "on a trellis, and not on a grid"),
        (grid, "trellis", "on a grid, and not on a trellis"),
    ]:
        code, _, error = exported(command, checkpoint, target)
        assert code == 1 and reason in error and f"target={target}" in error, error
    assert not Path("new").exists()


def swapped(name):
    def change(state):
        state[f"{name}.suh"], state[f"{name}.svh"] = state[f"{name}.svh"], state[f"{name}.suh"]

    return lambda folder: change_tensors(folder, change)


def lost(key):
    return lambda folder: change_tensors(folder, lambda state: state.pop(key))


def with_entry(key, value):
    return changed(key, lambda tensor: tensor.index_fill(0, torch.tensor(3), value))


def marked_as_mcg(folder):
    lost(f"{UP}.mul1")(folder)
    changed(f"{UP}.mcg", lambda _: torch.tensor(MARKERS["mcg"], dtype=torch.int32))(folder)


def marked_by_others(folder):
    marked_as_mcg(folder)
    setting(meta={})(folder)


@slow
@pytest.mark.parametrize("target", ["trellis", "exl3"])
def test_a_sound_file_is_healthy(made, target):
    assert quant.diagnose(made / target)["healthy"]
    results = quant.diagnose(made / target, made / "float")
    assert results["healthy"] and 0 < results["scores"]["layer_errors"][UP] < 0.02


@slow
@pytest.mark.parametrize(
    ("target", "plant", "kind", "needs_reference", "is_repairable"),
    [
        ("trellis", with_entry(f"{UP}.suh", torch.nan), "not_finite", False, False),
        ("exl3", with_entry(f"{UP}.svh", 0), "zero_scale", False, False),
        ("trellis", with_entry(f"{UP}.suh", 0), "zero_scale", False, False),
        ("trellis", lost(f"{UP}.svh"), "missing_tensor", False, False),
        ("exl3", lost(f"{UP}.trellis"), "missing_tensor", False, False),
        (
            "trellis",
            changed(f"{UP}.trellis", lambda t: t[..., 3:].clone()),
            "damaged_tensor",
            False,
            False,
        ),
        ("trellis", changed(f"{UP}.trellis", lambda t: t.flip(0)), "damaged_tensor", True, False),
        ("trellis", swapped(UP), "swapped_scales", False, True),
        ("exl3", swapped(UP), "swapped_scales", True, True),
        ("exl3", lost(f"{UP}.mul1"), "wrong_marker", False, True),
        ("exl3", changed(f"{UP}.mul1", lambda t: t + 2), "wrong_marker", False, True),
        ("exl3", marked_as_mcg, "wrong_marker", False, True),
        ("exl3", marked_by_others, "wrong_marker", True, True),
    ],
)
def test_a_planted_fault(made, target, plant, kind, needs_reference, is_repairable):
    plant(shutil.copytree(made / target / "model", Path("broken")))
    for number, reference in enumerate([made / "float"] + [None] * (not needs_reference)):
        results = quant.diagnose("broken", reference, repair=f"repaired-{number}")
        assert [(each["kind"], each["modules"]) for each in results["findings"]] == [(kind, [UP])]
        assert bool(results["repaired"]) == is_repairable
        if is_repairable:
            assert torch.equal(logits(results["repaired"]), logits(made / target))


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lost(f"{UP}.mul1"), r"codebook=mul1, but .*up_proj\.mul1 is missing"),
        (changed(f"{UP}.mul1", lambda t: t + 2), "marker does not hold 0x83dcd12d"),
        (
            changed(f"{UP}.suh", lambda t: t[:64].clone()),
            r"96 × 64 calls for torch.float16 \[128\]",
        ),
        (with_entry(f"{UP}.svh", torch.inf), r"up_proj\.svh holds a value that is not finite"),
    ],
)
def test_a_damaged_file_is_refused(made, plant, message):
    plant(shutil.copytree(made / "exl3/model", Path("broken")))
    with pytest.raises(quant.Refusal, match=message):
        quant.load("broken", "cpu")
