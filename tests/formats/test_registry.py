"""Formats that users add, and the defaults that every format states."""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hydra.core.config_store import ConfigStore
from safetensors.torch import load_file

import quant
from outcomes import logits
from quant import export
from quant.cli.overrides import compose
from quant.config import ExportConfig
from quant.formats import TARGETS, Format, register_format
from quant.formats.base import DEFAULT_SHARD_BYTES
from quant.formats.gptq import Gptq
from quant.formats.registry import READERS
from quant.model.store import Shards


@pytest.fixture
def forget(monkeypatch):
    """A function that unregisters the outside format, as a new process would find things."""
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def forget():
        for registry in (TARGETS, READERS):
            registry.pop("bytes", None)
        ConfigStore.instance().repo.pop("target", None)
        sys.modules.pop("byte_format", None)

    yield forget
    forget()


def exported(checkpoint, target, *more):
    arguments = [f"checkpoint={checkpoint}", f"target={target}", f"out=as-{target}", *more]
    assert export.COMMAND.main(arguments) == 0
    return Path(f"as-{target}")


def test_an_outside_format_is_written_loaded_and_exported(run, forget):
    import byte_format  # noqa: F401

    results = run(target="bytes")
    folder = Path(results["checkpoint"])
    assert (results["config"]["wbits"], results["config"]["sym"]) == (3, True)
    assert results["bits_per_weight"] == 8.5
    assert "target" not in {note["kind"] for note in results["fallbacks"]}
    config = json.loads((folder / "config.json").read_text())
    assert config["byte_settings"]["quant_method"] == "bytes"
    assert "quantization_config" not in config
    name, stored = "model.layers.1.mlp.up_proj", load_file(folder / "model.safetensors")
    steps = stored[f"{name}.steps"].float().repeat_interleave(32, dim=1)
    loaded = quant.load(folder, "cpu").get_submodule(name).packed.dequantize()
    assert torch.equal(loaded, (stored[f"{name}.codes"].float() - 4) * steps)
    expected = logits(folder)

    forget()
    with pytest.raises(quant.Refusal, match="plugins=MODULE"):
        quant.load(folder, "cpu")
    as_gptq = exported(folder, "gptq", "plugins=byte_format")
    assert "byte_settings" not in (as_gptq / "config.json").read_text()
    assert torch.equal(logits(as_gptq), expected)
    forget()
    back = exported(as_gptq, "bytes", "plugins=byte_format")
    assert (back / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("plugin", ["no_such_module", "some/file.py"])
def test_a_plugin_that_cannot_be_imported_is_refused(plugin):
    with pytest.raises(quant.Refusal, match=plugin):
        compose("export", ExportConfig, {"checkpoint": ".", "out": ".", "plugins": [plugin]})


@pytest.mark.parametrize(
    ("base", "names", "message"),
    [
        (Gptq, {}, "target=gptq belongs to Gptq"),
        (Format, {"targets": ("new",), "method": "gguf", "suffixes": ("a",)}, "method=gguf"),
        (Format, {"targets": ("new",)}, "must set method and suffixes"),
    ],
)
def test_a_format_cannot_take_anothers_name_or_lack_one(base, names, message):
    with pytest.raises(quant.Refusal, match=message):
        register_format(type("Mine", (base,), names))
    assert "new" not in TARGETS


@pytest.mark.parametrize(
    "target", ["gptq", "vllm", "exl2", "gguf_q4_k", "gguf_q6_k", "mlc_q3f16_1"]
)
def test_a_formats_defaults_are_those_of_its_yaml_file(target):
    config = compose("export", ExportConfig, {"checkpoint": ".", "out": ".", "target": target})
    assert TARGETS[target](target).defaults() == config.target
    shard_bytes = TARGETS[target](target).shard_bytes(config.max_shard_size)
    assert shard_bytes > 5e9 if "gguf" in target else shard_bytes == DEFAULT_SHARD_BYTES  # Ollama's


@pytest.mark.parametrize("target", ["compressed_tensors", "gguf_q8_0"])
def test_export_reads_each_packed_matrix_once(run, target):
    folder = Path(run(method="rtn", head_bits=8, sym=True)["checkpoint"])
    reads, read = Counter(), Shards.read

    def counting(self, names):
        tensors = read(self, names)
        reads.update(tensors.keys() if self.files[0].parent == folder else ())
        return tensors

    with patch.object(Shards, "read", counting):
        exported(folder, target)
    keys = [key for key in load_file(folder / "model.safetensors") if key.endswith("qweight")]
    assert len(keys) == 15 and {reads[key] for key in keys} == {1}
