"""Nothing of the user's is lost, and nothing damaged is reused."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from quant import Refusal, evaluate, report
from quant import run as run_command
from quant.data.calibration import Calibration
from quant.pipeline import inputs
from quant.pipeline.phases import sequential
from quant.utils import checksums
from quant.utils.console import Fallbacks
from quant.utils.console import command as quoted


@pytest.fixture
def interrupted(run, monkeypatch):
    """Runs until the first block is journaled."""

    def begin(**settings):
        def first_only(block, *rest):
            if block.index:
                raise KeyboardInterrupt
            return original(block, *rest)

        original = sequential.quantize_block
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sequential, "quantize_block", first_only)
            run(**settings)

    return begin


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_output_replaces_only_our_own_unedited_file():
    def write(data):
        checksums.write_output(Path("here"), "a.csv", data, notes := Fallbacks())
        return len(notes.records), {p.name: p.read_bytes() for p in Path("here").glob("a*")}

    assert write(b"1") == (0, {"a.csv": b"1"})
    assert write(b"2") == (0, {"a.csv": b"2"})
    Path("here/a.csv").write_bytes(b"edited")
    assert write(b"3") == (1, {"a.csv": b"3", "a.kept-1.csv": b"edited"})
    Path("here", checksums.NAME).write_text("[")
    assert write(b"4") == (1, {"a.csv": b"4", "a.kept-1.csv": b"edited", "a.kept-2.csv": b"3"})


def test_a_run_and_a_report_keep_the_users_files(run, command):
    names = ["journal/block-notes.txt", "journal/guide-1.pdf", "journal/mine.safetensors"]
    names += [".draft.20240101.partial", "journal/.x.abcdef01.partial", "report.csv", "report.html"]
    for name in names:
        Path("out", name).parent.mkdir(exist_ok=True, parents=True)
        Path("out", name).write_text(f"mine: {name}")
    Path("out/.model.0123abcd.partial").mkdir()
    results = run()
    assert not Path("out/.model.0123abcd.partial").exists()
    Path("out/results.json").write_text(edited := json.dumps(results | {"remark": "mine"}))
    run()
    assert command(report, "runs=out")[0] == 0
    kept = contents("out")
    assert {edited.encode(), *(f"mine: {name}".encode() for name in names)} <= {*kept.values()}
    assert command(report, "runs=out")[0] == 0 and contents("out").keys() == kept.keys()


def test_a_side_file_that_was_edited_in_both_places_is_kept(run, llama):
    source = Path(shutil.copytree(llama, "source"))
    (source / "LICENSE").write_text("first")
    run(source)
    (source / "LICENSE").write_text("second")
    run(source)
    assert not list(Path("out/model").glob("*kept*"))
    Path("out/model/LICENSE").write_text("mine")
    (source / "LICENSE").write_text("third")
    run(source)
    assert [path.read_text() for path in sorted(Path("out/model").glob("LICENSE*"))] == [
        "third",
        "mine",
    ]


def test_blocks_without_their_header_are_refused_and_kept(run, interrupted):
    interrupted(method="plus")
    Path("out/journal/run.json").unlink()
    before = contents("out")
    with pytest.raises(Refusal, match="is not from this run"):
        run()
    assert contents("out") == before


@pytest.mark.parametrize(
    ("target", "name"), [("gptq", "model.safetensors"), ("gguf_q8_0", "model.gguf")]
)
def test_a_checkpoint_with_one_flipped_bit_is_not_reused(run, target, name):
    run(target=target)
    file = Path("out/model", name)
    whole = file.read_bytes()
    file.write_bytes(whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:])
    with pytest.raises(Refusal, match=f"{name} in .* fails its checksum"):
        run(target=target)
    Path("out/model").rename("damaged")
    run(target=target)
    assert file.read_bytes() == whole


def test_evaluate_notes_a_failed_checksum_and_an_edited_config_is_no_damage(run, command):
    run()
    config = Path("out/model/config.json")
    config.write_text(config.read_text() + "\n")
    run()
    file = Path("out/model/model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    code, _, err = command(evaluate, "checkpoint=out", "eval=none")
    assert code == 0 and "fails its checksum" in err


@pytest.mark.slow
def test_damaged_records_give_a_message_or_are_made_again(run):
    run(bpw=4.0)
    damages = ["", "[]", "{}", '{"blocks": [{}], "identity": 3, "version": 1, "eval": 3, "a": 1}']
    for name in ("journal/run", "journal/records", "journal/widths", "journal/files", "results"):
        path = Path(f"out/{name}.json")
        whole = path.read_bytes()
        for damage in damages:
            path.write_text(damage)
            if name == "results" or (name, damage) == ("journal/files", "{}"):
                assert run(bpw=4.0)["resumed_blocks"] == 2
            else:
                with pytest.raises(Refusal, match=f"{path.name} is damaged"):
                    run(bpw=4.0)
        path.write_bytes(whole)


@pytest.mark.parametrize("out", ["out", None])
def test_a_run_resumes_on_its_stored_tokens_when_its_text_is_read_otherwise(
    run, interrupted, monkeypatch, out
):
    expected = run(out="whole")
    interrupted(out=out)
    original = inputs.load_calibration

    def otherwise(*arguments):
        found = original(*arguments)
        return Calibration.of(found.dataset, found.given.flip(1), found.recipe)

    monkeypatch.setattr(inputs, "load_calibration", otherwise)
    results = run(out=out)
    assert results["resumed_blocks"] == 1 and "gave other tokens" in str(results["fallbacks"])
    one, other = (Path(each["checkpoint"], "model.safetensors") for each in (results, expected))
    assert one.read_bytes() == other.read_bytes()
    assert run(out=None, seed=1)["resumed_blocks"] == 0


def test_a_printed_command_is_read_back_by_a_shell():
    line = quoted("doctor", checkpoint="my run's $HOME; x", reference="a/b")
    words = ["quant", "doctor", "checkpoint=my run's $HOME; x", "reference=a/b"]
    assert shlex.split(line.strip("`")) == words


def test_text_from_a_file_puts_no_escape_code_on_the_terminal(command, llama):
    Path("a.jsonl").write_text(json.dumps({"\x1b]0;title\x07": "a", "\x9b31m": "c"}))
    code, out, err = command(run_command, f"model={llama}", "dataset.path=a.jsonl", "eval=none")
    assert code == 1 and "title" in err and not set(out + err) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"defaults: [gptq, _self_]\ngrid:\n\ta: 1", "not valid YAML.*mine.yaml.*line 3"),
        (b"defaults: [gptq, _self_]\nname: caf\xe9", "not UTF-8"),
        (b"defaults: [mine, _self_]", "names itself"),
        (b"defaults: 3", "defaults must be a list"),
        (b"defaults: [gptq, _self_]\ngrid: [1]", "In 'method/mine': Cannot merge"),
    ],
)
def test_a_bad_config_file_is_named_as_such(command, text, message):
    Path("c/method").mkdir(parents=True)
    Path("c/method/mine.yaml").write_bytes(text)
    code, _, err = command(run_command, "--config-dir", "c", "method=mine")
    assert code == 1 and re.search(message, err)


@pytest.mark.parametrize("group", ["eval", "method", "target", "dataset"])
def test_a_null_group_is_answered_with_its_choices(command, run, group):
    code, _, err = command(run_command, f"{group}=null")
    assert code == 1 and f"There is no {group}=null. Choose from" in err
    with pytest.raises(Refusal, match="Choose from"):
        run(calibration=None, **{group: None})
