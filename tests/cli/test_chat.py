"""`quant chat`, and the KV cache that it keeps."""

import io
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from quant import chat
from quant.evaluation import conversation, native_decoder
from quant.formats import open_model
from quant_eval.generation import continue_prompt, stepper
from quant_kernels import backends, native

MESSAGES = ["the cat", "a dog ran", "café"]
FORGETFUL = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.revindex < 3 }}")
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
RECURRENT |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
RECURRENT |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}


@pytest.fixture
def talk(command, monkeypatch):
    def call(checkpoint, lines, *settings, is_terminal=False):
        monkeypatch.setattr("sys.stdin", typed := io.StringIO("\n".join(lines)))
        typed.isatty = lambda: is_terminal
        return command(
            chat,
            f"checkpoint={checkpoint}",
            "max_new_tokens=5",
            "device=cpu",
            "temperature=0",
            *settings,
        )

    return call


def with_template(model, template):
    folder = shutil.copytree(model, Path("source"))
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("template", [tiny.TEMPLATE, FORGETFUL], ids=["plain", "forgetful"])
def test_the_replies_are_those_of_transformers_starting_afresh(talk, llama, template):
    _, results, _ = talk(with_template(llama, template), MESSAGES, "system=sat, ran", "json=true")
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    messages = [{"role": "system", "content": "sat, ran"}]
    for message, turn in zip(MESSAGES, results["turns"], strict=True):
        messages.append({"role": "user", "content": message})
        options = {"chat_template": template, "add_generation_prompt": True}
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"]
        [whole] = model.generate(ids, max_new_tokens=5, do_sample=False)
        assert turn["token_ids"] == whole[ids.shape[1] :].tolist()
        messages.append({"role": "assistant", "content": turn["text"].strip()})


@pytest.mark.skipif(not native.library(), reason="built without a C compiler")
def test_the_native_decoder_reads_only_what_is_new_and_replies_the_same(talk, run, monkeypatch):
    checkpoint, call, spans = run(method="rtn")["checkpoint"], native.run, []

    def noted(name, *arguments):
        spans.extend([arguments[-2:]] * (name == "quant_decode"))
        return call(name, *arguments)

    monkeypatch.setattr(native, "run", noted)
    _, kept, _ = talk(checkpoint, MESSAGES, "json=true")
    starts = [position for position, count in spans if count > 1]
    assert kept["decoder"] == "lean" and len(starts) == 3
    assert all(a >= b["prompt_tokens"] for a, b in zip(starts[1:], kept["turns"], strict=False))
    monkeypatch.setattr(conversation, "PrefixCache", lambda decoder, _: decoder)
    _, afresh, _ = talk(checkpoint, MESSAGES, "json=true")
    assert [t["token_ids"] for t in kept["turns"]] == [t["token_ids"] for t in afresh["turns"]]


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, [10, 4, 2, 1]),
        ("mistral", {"sliding_window": 64}, [10, 4, 2, 1]),
        ("mistral", {"sliding_window": 6}, [10, 4, 9, 9]),
        ("qwen3_5_text", RECURRENT, [10, 4, 9, 9]),
    ],
)
@torch.no_grad()
def test_a_cache_is_cropped_or_else_read_again(family, changes, expected):
    model, text, read = tiny.model(family, **changes), torch.randint(3, 300, (1, 14)), []
    changed = torch.cat([text[:, :7], torch.tensor([[1, 2]])], dim=1)
    prompts = text[:, :10], text, changed, changed
    exact = [model(prompt).logits[:, -1] for prompt in prompts]
    model.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0].shape[1]))
    cache = conversation.PrefixCache(model, 14)
    torch.testing.assert_close([stepper(cache, 14)(p) for p in prompts], exact, atol=1e-4, rtol=0)
    assert read == expected


@pytest.mark.slow
@pytest.mark.skipif(not backends.has_triton(), reason="Triton is not installed")
def test_the_triton_decoder_goes_back(run, monkeypatch):
    monkeypatch.setattr("quant_kernels.triton_decoder.MOST_SPLITS", 1)
    source = open_model(run(method="rtn")["checkpoint"], "cpu", "float32", "triton")
    step = native_decoder.NativeModel(source).stepper(4)
    step(torch.tensor([[5, 6, 7]]))
    found = step(torch.tensor([[8]]), 1)
    torch.testing.assert_close(found, step(torch.tensor([[5, 8]]), 0), atol=1e-4, rtol=0)


def test_an_interrupt_between_two_blocks_spoils_no_later_reply():
    model, tokenizer, prompt = tiny.model("llama"), tiny.tokenizer(), [1, 40, 50, 60]
    expected, calls = continue_prompt(model, tokenizer, prompt, 6).token_ids, []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_pre_hook(interrupt)
    cache = conversation.PrefixCache(model, 16)
    with pytest.raises(KeyboardInterrupt):
        continue_prompt(cache, tokenizer, prompt, 6)
    assert continue_prompt(cache, tokenizer, prompt + expected[:3], 3).token_ids == expected[3:]


def test_ctrl_c_stops_only_the_reply(talk, llama, monkeypatch):
    pieces = []

    def stream(text):
        pieces.append(text)
        if len(pieces) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(chat, "stream", stream)
    _, results, err = talk(llama, ["the cat", "a \\", "dog"], "json=true")
    first, second = results["turns"]
    assert (first["ended_by"], first["text"]) == ("Ctrl-C", "".join(pieces[:2]))
    assert "[stopped]" in err and (second["message"], second["ended_by"]) == ("a \ndog", "length")


def test_a_full_context_ends_a_pipe_and_not_a_terminal(talk, llama):
    lines = ["the cat", "x" * 30, "/clear", "the cat"]
    code, out, err = talk(llama, lines, "context=48")
    assert code == 1 and out.strip() and "context is full" in err and "larger context=" in err
    _, results, err = talk(llama, lines, "context=48", "json=true", is_terminal=True)
    first, again = results["turns"]
    assert "context is full" in err and first["token_ids"] == again["token_ids"]
    _, results, _ = talk(llama, [], "prompt=a", "max_new_tokens=999", "context=24", "json=true")
    [turn] = results["turns"]
    assert (turn["ended_by"], turn["prompt_tokens"] + len(turn["token_ids"])) == ("context", 24)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "no system"),
    ],
)
def test_a_template_that_will_not_do_is_refused(talk, llama, template, message):
    code, out, err = talk(with_template(llama, template), MESSAGES, "system=a")
    assert (code, out) == (1, "") and message in err
