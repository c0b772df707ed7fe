"""Chats in any layout reach the template as one, and what it drops is counted."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import tiny
from quant import Refusal, generate
from quant.data import readers
from quant.data.templates import ChatTemplate
from quant.utils.console import Fallbacks
from quant_eval.generation import end_of_turn_tokens

TOOLS = (
    "{% for t in tools or [] %}[{{ t | tojson(sort_keys=True) }}]{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}</s>{% endfor %}"
)


def function(name):
    parameters = {"type": "object", "properties": {name: {"type": "string"}}}
    return {"name": name, "parameters": parameters}


def openai(name, spell=dict):
    call = {"type": "function", "function": {"name": name, "arguments": spell({name: "café"})}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": 'It\'s {a} {b}\nor "c"?'},
        {"role": "assistant", "content": None, "tool_calls": [call | {"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": '{"n": 1}'},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": function(name)}]}


def share_gpt(name):
    call = json.dumps({"name": name, "arguments": {name: "café"}})
    values = ['It\'s {a} {b}\nor "c"?', call, '{"n": 1}']
    roles = ["human", "function_call", "observation"]
    turns = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    return {"conversations": turns, "system": "Be brief.", "tools": json.dumps([function(name)])}


def anthropic(name):
    parts = [
        [{"type": "text", "text": "It's {a} {b}\n"}, {"type": "text", "text": 'or "c"?'}],
        [{"type": "tool_use", "id": "1", "name": name, "input": {name: "café"}}],
        [{"type": "tool_result", "tool_use_id": "1", "content": '{"n": 1}'}],
    ]
    roles = ["user", "assistant", "user"]
    turns = [{"role": role, "content": each} for role, each in zip(roles, parts, strict=True)]
    tool = {"name": name, "input_schema": function(name)["parameters"]}
    return {"system": "Be brief.", "messages": turns, "tools": [tool]}


def legacy(name):
    _, question, reply, _ = openai(name, json.dumps)["messages"]
    messages = [
        {"role": "developer", "content": "Be brief."},
        question,
        {"role": "assistant", "function_call": reply["tool_calls"][0]["function"]},
        {"role": "function", "name": name, "content": {"n": 1}},
    ]
    return {"messages": messages, "functions": [function(name)]}


def expected(name):
    tool = json.dumps({"type": "function", "function": function(name)}, sort_keys=True)
    return (
        f'[{tool}]system: Be brief.</s>user: It\'s {{a}} {{b}}\nor "c"?</s>'
        f'assistant: <{name} {{"{name}": "café"}}></s>tool: {{"n": 1}}</s>'
    )


def json_lines(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def rendered(name, source=TOOLS, column=None):
    """Each document's text, and the notes."""
    tokenizer, notes = tiny.tokenizer(), Fallbacks()
    tokenizer.chat_template = source
    template = ChatTemplate(tokenizer)
    documents = readers.file_corpus(Path(name), column, None, notes).documents()
    texts = [each if isinstance(each, str) else template.render(each) for each in documents]
    template.report(name, "dataset", notes)
    return texts, " ".join(note["message"] for note in notes.records)


NAMES = ["find", "walk"]  # whose arguments differ, so that Arrow fills each with the other's
RIGHT = ([expected(name) for name in NAMES], "")


@pytest.mark.parametrize(
    "layout", [openai, lambda name: openai(name, json.dumps), share_gpt, anthropic, legacy]
)
def test_every_layout_is_the_same_chat(layout):
    assert rendered(json_lines(map(layout, NAMES))) == RIGHT


def through_arrow(frame):
    frame.to_parquet("between.parquet")
    return pd.read_parquet("between.parquet")


SAVERS = {
    "printed.csv": lambda frame, path: frame.to_csv(path),
    "numpy.csv": lambda frame, path: through_arrow(frame).to_csv(path),
    "dumped.csv": lambda frame, path: frame.map(json.dumps).to_csv(path),
    "filled.parquet": lambda frame, path: frame.to_parquet(path),
    "dumped.parquet": lambda frame, path: frame.map(json.dumps).to_parquet(path),
    "each.parquet": lambda frame, path: frame.map(lambda v: [*map(json.dumps, v)]).to_parquet(path),
    "filled.jsonl": lambda f, path: through_arrow(f).to_json(path, orient="records", lines=True),
    "columns.json": lambda frame, path: frame.to_json(path),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "index.json": lambda frame, path: frame.to_json(path, orient="index"),
    "filled.feather": lambda frame, path: frame.to_feather(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_chats_as_pandas_saves_them(name):
    SAVERS[name](pd.DataFrame(map(openai, NAMES)), name)
    assert rendered(name) == RIGHT


def test_mixed_types_in_a_saved_dataset():
    rows = [anthropic("find"), anthropic("walk")]
    rows[1]["messages"][0]["content"] = 'It\'s {a} {b}\nor "c"?'
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk("saved")
    assert rendered("saved") == RIGHT


def test_a_null_that_the_user_wrote_stays():
    row = openai("find", lambda _: {"limit": None})
    [text], _ = rendered(json_lines([row]))
    assert '<find {"limit": null}>' in text


def test_a_printed_chat_that_is_cut_short_is_refused():
    pd.DataFrame({"messages": ["[{'role': 'user', 'content': 'the c..."]}).to_csv("a.csv")
    with pytest.raises(Refusal, match=r"Row 1 of a\.csv .* cut short"):
        rendered("a.csv")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_rows_of_text_and_of_chats_are_all_read(name):
    rows = [{"text": "a"}, {"messages": [{"role": "user", "content": "b"}]}, {"note": "c"}]
    frame = pd.DataFrame(rows)
    json_lines(frame.to_dict("records"), "a.jsonl")  # with NaN in the gaps
    frame.to_csv("a.csv")
    frame.to_parquet("a.parquet")
    texts, notes = rendered(name)
    assert texts == ["a", "user: b</s>"]
    assert "left out: 1, from row 3" in notes


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("{{ m.content }}", "ab"),
        ("{{ '' + m.content }}", "ab"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", "ab"),
        ("{{ strftime_now('%Y') }}{{ m.content }}", "2025ab"),
    ],
)
def test_content_takes_the_form_that_the_template_needs(written, wanted):
    parts = [{"type": "input_text", "text": "a"}, {"type": "text", "text": "b"}]
    rows = [[{"role": "user", "content": content}] for content in ("ab", parts, ["a", "b"])]
    source = "{% for m in messages %}" + written + "{% endfor %}"
    assert rendered(json_lines(rows), source) == ([wanted] * 3, "")


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
def test_arguments_are_text_for_a_template_that_prints_them(written):
    source = TOOLS.replace("c.function.arguments | tojson", written)
    assert rendered(json_lines([openai("find"), openai("walk", json.dumps)]), source) == RIGHT


def test_what_a_template_drops_is_counted():
    row = openai("find")
    row["messages"] += [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
        {"role": "assistant", "content": "<think>Hm.</think>Be brief.", "reasoning": "So."},
    ]
    source = (
        "{% for m in messages if m.role in ['user', 'assistant'] %}"
        "{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    _, notes = rendered(json_lines([row] * 3), source)
    counts = dict(each.split(": ") for each in notes.split("(")[1].rstrip(").").split(", "))
    once = ["system messages", "tool messages", "tool calls", "tools", "image_url parts"]
    assert counts == dict.fromkeys(once, "3") | {"reasoning traces": "6"}


def test_a_rows_system_prompt_is_dropped_if_the_template_rejects_it():
    source = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + TOOLS
    [text], notes = rendered(json_lines([share_gpt("find")]), source)
    assert text == expected("find").replace("system: Be brief.</s>", "")
    assert "(system messages: 1)" in notes
    with pytest.raises(Refusal, match="rejects a chat: No system"):
        rendered(json_lines([openai("find")]), source)


def test_a_run_notes_what_was_dropped_also_from_the_cache(run):
    path = json_lines([openai("find")] * 40)
    for _ in range(2):
        results = run(
            calibration=path, dry_run=True, **{"eval.datasets": [path], "eval.windows": 1}
        )
        noted = {note["kind"] for note in results["fallbacks"] if "tool calls" in note["message"]}
        assert noted == {"dataset", "eval"}


@pytest.mark.parametrize(
    ("turn", "after", "wanted"),
    [
        ("{{ m.content }}<a>\n", "</s>", ["<a>"]),
        ("{{ m.content }}<a>", "</s>", ["<a>"]),
        ("<s>{{ m.content }}<a><b>", "", ["<b>"]),
        ("{{ m.content }}{{ '<a>' if loop.last else '<b>' }}", "", ["<a>"]),
        ("{{ '<a>' if m.role == 'user' else '<b>' }}{{ m.content }}", "", ["<a>"]),
        ("{{ m.content[0].text }}<a>", "", ["<a>"]),
        ("### {{ m.role }}: {{ m.content }}\n", "", []),
    ],
)
def test_the_end_of_a_turn(turn, after, wanted):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}" + after
    assert tokenizer.convert_ids_to_tokens(end_of_turn_tokens(tokenizer)) == wanted


def test_only_a_chat_stops_at_the_end_of_a_turn(command):
    folder = tiny.save("llama", Path("model"))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("</s>", "<unk>"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 30
    tensors["lm_head.weight"][0, 0] = 5  # so that it always writes <unk>
    save_file(tensors, folder / "model.safetensors")
    for chat, tokens in (("true", [0]), ("false", [0, 0, 0])):
        asked = "checkpoint=model", "prompt=a", "max_new_tokens=3", "temperature=0", "device=cpu"
        _, reply, _ = command(generate, *asked, f"chat={chat}", "json=true")
        assert reply["token_ids"] == tokens
