"""Our GGUF files in an Ollama that the tests start on 127.0.0.1, and that pulls nothing."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from datetime import date
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from gguf_families import GEMMA4_MOE, LANGUAGE_PARTS, MINISTRAL, TEXT_MODELS, gemma_tokenizer, save
from test_gguf import ROPE
from test_runtime_table import status
from transformers import AutoTokenizer

import quant
import tiny
from quant.formats.runtimes import TABLE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama"),
]


class Ollama:
    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = probe.getsockname()
        self.host = "{}:{}".format(*self.address)
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
        self.environment |= {"OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1"}

    def is_up(self):
        with socket.socket() as client:
            return client.connect_ex(self.address) == 0

    def create(self, checkpoint):
        """A `FROM` that names no file would be pulled, so that is checked first."""
        first_line = Path(checkpoint, "Modelfile").read_text().splitlines()[0]
        assert Path(checkpoint, first_line.removeprefix("FROM ")).is_file()
        command = ["ollama", "create", "ours"]
        done = subprocess.run(command, cwd=checkpoint, env=self.environment, capture_output=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def ask(self, route, tokens=1, **body):
        options = {"num_predict": tokens, "temperature": 0, "num_thread": 1, "repeat_penalty": 1}
        body |= {"model": "ours", "stream": False, "options": options}
        request = Request(f"http://{self.host}/api/{route}", json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    client = Ollama(home)
    with (home / "log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=client.environment, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not client.is_up():
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        server.wait()


DEFAULT_SYSTEM = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<s>system\n"
    'Say """\\{ ｜é🙂\t}}"""<end>\n{% endif %}'
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CHAT = [{"role": ("user", "assistant")[n % 2], "content": f"cat {n}"} for n in range(5)]


def test_ollama_renders_the_sources_template_and_stops_where_it_ends_a_turn(ollama, run):
    tokenizer, model = tiny.tokenizer(), tiny.model("llama")
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = DEFAULT_SYSTEM
    model.model.embed_tokens.weight.data[:, 0] = 30  # so that it always ends its turn
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<end>"), 0] = 5
    model.save_pretrained("source")
    tokenizer.save_pretrained("source")
    ollama.create(run("source", target="gguf_q8_0", method="rtn")["checkpoint"])
    for chat in (CHAT[:1], CHAT, [{"role": "system", "content": "a dog"}, *CHAT[:3]]):
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        shown = ollama.ask("chat", messages=chat, _debug_render_only=True)["_debug_info"]
        assert f"<s>{shown['rendered_template']}" == wanted
        reply = ollama.ask("chat", tokens=8, messages=chat)
        assert reply["prompt_eval_count"] == len(tokenizer.encode(wanted, add_special_tokens=False))
        assert (reply["done_reason"], reply["message"]["content"]) == ("stop", "")


def turns(start, end, model, prompt):
    return (
        "{% for m in messages %}"
        f"{start}{{{{ '{model}' if m.role == 'assistant' else m.role }}}}\n"
        f"{{{{ m.content }}}}{end}\n"
        "{% endfor %}{% if add_generation_prompt %}"
        f"{start}{model}\n{prompt}"
        "{% endif %}"
    )


GEMMA4 = "<|turn>", "<turn|>", "model"
TEMPLATES = {  # the family, the template, and what Ollama should be able to do beyond completion
    "qwen3_5": ("qwen3_5_text", turns("<|im_start|>", "<|im_end|>", "assistant", "<think>\n"), 2),
    "gemma4_small": ("gemma4_text", turns(*GEMMA4, ""), 2),
    "gemma4_large": ("gemma4_text", turns(*GEMMA4, "<|channel>thought\n<channel|>"), 2),
    "qwen3_5_tuned": ("qwen3_5_text", turns("<s>", "</s>", "assistant", ""), 0),
    "dated": ("llama", "{{ strftime_now('%Y-%m-%d') }} " + turns("<s>", "</s>", "bot", ""), 0),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollamas_own_renderer_is_taken_only_for_the_familys_template(ollama, run, name):
    family, template, abilities = TEMPLATES[name]
    folder, tokenizer = save(family), tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sampling = {"do_sample": True, "temperature": 0.5, "eos_token_id": [2, 0]}
    tiny.edit_json(folder / "generation_config.json", **sampling)
    ollama.create(run(folder, target="gguf_q8_0", method="rtn")["checkpoint"])
    think = {"think": name == "qwen3_5"}  # as each template's default is
    for chat in (CHAT, [{"role": "system", "content": "a dog"}, *CHAT[:3]]):
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        shown = ollama.ask("chat", messages=chat, _debug_render_only=True, **think)["_debug_info"]
        assert shown["rendered_template"].removeprefix("<bos>") == wanted.removeprefix("<s>")
    about = ollama.ask("show")
    assert len({"tools", "thinking"} & set(about["capabilities"])) == abilities
    assert {'"</s>"', '"<unk>"', "0.5"} <= set(about["parameters"].split())
    assert str(date.today()) not in about["template"]


def error_in(ollama, checkpoint):
    """How far its log-probabilities of the likeliest next tokens are from ours, at most."""
    ollama.create(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = quant.load(checkpoint, "cpu", "float32", "reference")

    def predicted(prompt):
        tokens = tokenizer(prompt, return_tensors="pt")["input_ids"]
        return tokens, model(tokens).logits[0, -1].detach().log_softmax(0).topk(20)

    def may_go_unreported(prompt):
        """It reports nothing for a special token, or one that is part of a character."""
        likeliest = predicted(prompt)[1].indices[:2]
        texts = [tokenizer.decode([n], skip_special_tokens=True) for n in likeliest]
        return not all(re.fullmatch(r"[ -~]+", text) for text in texts)

    prompts = (text for text in tiny.documents() if 100 < len(text) < 200)
    for prompt in sorted(prompts, key=may_go_unreported):
        reply = ollama.ask("generate", prompt=prompt, raw=True, logprobs=True, top_logprobs=20)
        if "logprobs" in reply:
            break
    tokens, ours = predicted(prompt)
    assert reply["prompt_eval_count"] == tokens.numel()
    theirs = torch.tensor([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]])
    return float((ours.values - theirs).abs().max())


[OLLAMA] = [row for row in TABLE if row.name == "Ollama"]


@pytest.mark.parametrize("family", [*OLLAMA.families, "gemma4_moe"])
def test_ollama_predicts_what_we_do(ollama, run, family):
    if family.startswith("gemma4"):
        changes = GEMMA4_MOE if family == "gemma4_moe" else {}
        changes = changes | {"sliding_window": 128}  # Ollama's is one token longer
        folder = save(family.replace("_moe", "_text"), **changes)
        gemma_tokenizer().save_pretrained(folder)  # it assumes this kind
        (folder / "chat_template.jinja").write_text(turns(*GEMMA4, ""))
    elif family.startswith("gemma3"):
        folder = save(family, sliding_window=128)
    elif family == "ministral3":  # as published, where YaRN's gain matters more
        published = {"factor": 16.0, "original_max_position_embeddings": 16384, "rope_theta": 1e6}
        folder = save(family, rope_parameters=MINISTRAL | published, max_position_embeddings=2**18)
    elif family in TEXT_MODELS | LANGUAGE_PARTS:
        folder = save(family)
    else:
        folder = tiny.save(
            family, Path("source"), **({"head_dim": 16} if family == "qwen3" else {})
        )
    results = run(folder, target="gguf_q8_0", method="rtn")
    assert status(results, "Ollama") == "runs"
    assert error_in(ollama, results["checkpoint"]) < 0.06  # it rounds activations


def test_ollama_is_not_named_for_the_yarn_that_it_gets_wrong(ollama, run):
    yarn = ROPE | {"rope_type": "yarn"}
    folder = tiny.save("qwen3", Path("source"), head_dim=16, rope_parameters=yarn)
    results = run(folder, target="gguf_q8_0", method="rtn")
    assert status(results, "Ollama") == "no"
    assert error_in(ollama, results["checkpoint"]) > 0.06


def test_ollama_is_not_named_for_a_gemma4_whose_template_it_would_ignore(ollama, run):
    results = run(save("gemma4_text"), target="gguf_q8_0", method="rtn")
    assert status(results, "Ollama") == "no"
    folder = Path(results["checkpoint"])
    (folder / "Modelfile").write_text("FROM ./model.gguf\nTEMPLATE ours {{ .Prompt }}")
    ollama.create(folder)
    shown = ollama.ask("chat", messages=CHAT[:1], _debug_render_only=True)["_debug_info"]
    assert "<|turn>user" in shown["rendered_template"]


def test_ollama_is_not_named_for_the_split_files_that_it_fails_on(ollama, run):
    results = run(target="gguf_q8_0", method="rtn", max_shard_size=50_000)
    assert status(results, "Ollama") == "no"
    folder = Path(results["checkpoint"])
    (folder / "Modelfile").write_text(f"FROM ./{min(folder.glob('*.gguf')).name}")
    ollama.create(folder)
    with pytest.raises(HTTPError):
        ollama.ask("generate", prompt="the cat")
