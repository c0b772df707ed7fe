"""Each name of a dependency that we use though it is private or undocumented, doing what we need.

pyproject.toml caps these dependencies. To raise a cap, run this file and then the whole suite.
"""

import ast
import tomllib
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn

import tiny
from sources import ROOT, nodes

CAPPED = {
    "datasets",
    "gguf",
    "huggingface_hub",
    "hydra",
    "lm_eval",
    "torch",
    "transformers",
    "triton",
}


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@pytest.mark.slow
def test_each_dependency_with_private_names_is_capped():
    imports = [n for top in ("quant", "eval", "kernels") for n in nodes(top)]
    private = {
        node.module.partition(".")[0]
        for node in imports
        if isinstance(node, ast.ImportFrom)
        and any("._" in f"{node.module}.{alias.name}" for alias in node.names)
    }
    assert {name for name in private if not name.startswith("quant")} <= CAPPED
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        if wanted.name.replace("-", "_").removesuffix("_core") in CAPPED:
            assert any(each.operator == "<" for each in wanted.specifier), wanted


# torch


def test_module_buffers_parameters_and_modules():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert list(model._modules) == ["0"] and list(model[0]._parameters) == ["weight", "bias"]
    model[0]._buffers["extra"] = torch.ones(1)
    assert "0.extra" in model.state_dict()


@pytest.mark.parametrize(
    ("method", "use"),
    [
        ("_apply", nn.Module.half),
        ("_save_to_state_dict", nn.Module.state_dict),
        ("_load_from_state_dict", lambda model: model.load_state_dict({})),
    ],
)
def test_module_methods_that_a_packed_layer_overrides(method, use):
    called = []
    child = type("Child", (nn.Module,), {method: lambda *_, **__: called.append(method)})()
    use(nn.Sequential(child))
    assert called == [method]


def test_tensor_version():
    tensor = torch.zeros(2)
    before = tensor._version
    tensor[:1].add_(1)
    assert tensor._version > before


def test_tree_map_only():
    from torch.utils._pytree import tree_map_only

    assert tree_map_only(int, str, {"a": (1, [2.0])}) == {"a": ("1", [2.0])}


def test_tree_leaves_and_maps_with_paths():
    from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map, tree_map_with_path

    tree = (1,), {"a": 2}
    paths = tree_map_with_path(lambda path, _: hash(path), tree)
    assert tree_leaves(paths) == [hash(path) for path, _ in tree_leaves_with_path(tree)]
    assert tree_map(str, tree) == (("1",), {"a": "2"})


def test_abort_process_group():
    from torch.distributed.distributed_c10d import _abort_process_group

    assert list(signature(_abort_process_group).parameters) == ["group"]


def test_int4pack_operators():
    codes, x = torch.randint(16, (32, 64), dtype=torch.int32), torch.randn(2, 64).bfloat16()
    words = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    grids = torch.tensor([1.0, 0.0]).repeat(2, 32, 1).bfloat16()
    y = torch.ops.aten._weight_int4pack_mm_for_cpu(x, words, 32, grids)
    torch.testing.assert_close(y.float(), x.float() @ (codes - 8.0).T, rtol=0.02, atol=0.5)


# Triton


@needs("triton")
@pytest.mark.parametrize("name", ["_elementwise_max", "_elementwise_min", "_sum_combine"])
def test_triton_combiners(name):
    import triton.language as tl

    assert len(getattr(tl.standard, name).arg_names) == 2


@needs("triton")
def test_interpreted_function():
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    def kernel(out):
        tl.store(out, 3.0)

    kernel.__globals__.setdefault("tl", tl)
    InterpretedFunction(kernel)[(1,)](out := torch.zeros(1))
    assert out.item() == 3


@needs("triton")
def test_triton_build_knobs():
    from triton import knobs

    assert knobs.build.impl is None and isinstance(knobs.build.backend_dirs, set)


# transformers


@pytest.fixture(scope="module")
def mixtral():
    return tiny.model("mixtral", num_local_experts=2)


@pytest.fixture(scope="module")
def rules(mixtral):
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(mixtral)


def test_get_model_conversion_mapping(rules):
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    assert all(isinstance(rule, WeightConverter | WeightRenaming) for rule in rules)


def test_weight_renaming_and_rename_source_key(rules):
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    stored, built = "model.layers.0.block_sparse_moe.gate.weight", "model.layers.0.mlp.gate.weight"
    assert rename_source_key(stored, renamings, []) == (built, None)
    assert rename_source_key(built, [r.reverse_transform() for r in renamings], [])[0] == stored


def test_weight_converter(rules, mixtral):
    from transformers.core_model_loading import WeightConverter

    [rule] = [r for r in rules if isinstance(r, WeightConverter) and "w2" in r.source_patterns[0]]
    name, parts = "model.layers.0.mlp.experts.down_proj", torch.randn(2, 64, 96)
    for number, part in enumerate(parts):
        rule.add_tensor(name, str(number), rule.source_patterns[0], part)
    [(made, fused)] = rule.convert(name, model=mixtral, config=mixtral.config).items()
    assert made == name and torch.equal(fused[0] if isinstance(fused, list) else fused, parts)


def test_dot_natural_key():
    from transformers.core_model_loading import dot_natural_key

    assert sorted(["a.10.b", "a.2.b"], key=dot_natural_key) == ["a.2.b", "a.10.b"]


def test_apply_gate_and_its_default(mixtral):
    from transformers.integrations.moe import _default_apply_gate

    fused, (gate, up) = mixtral.model.layers[0].mlp.experts, torch.randn(2, 3, 96)
    assert type(fused)._apply_gate is _default_apply_gate
    assert torch.equal(fused._apply_gate(torch.cat([gate, up], -1)), fused.act_fn(gate) * up)


def test_the_flags_and_the_plain_forward_of_fused_experts(mixtral):
    fused = mixtral.model.layers[0].mlp.experts
    flags = fused.has_gate, fused.is_concatenated, fused.has_bias, fused.is_transposed
    assert flags == (True, True, False, False)
    given = torch.randn(3, 64), torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    torch.testing.assert_close(type(fused).forward.__wrapped__(fused, *given), fused(*given))


def test_attn_implementation_and_its_internal_field():
    config = tiny.model("llama").config
    assert config._attn_implementation == "sdpa"
    config._attn_implementation_internal = "ours"
    assert config._attn_implementation == "ours"


def test_sdpa_attention_forward():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    q, k, v = torch.randn(3, 1, 2, 5, 8)
    found, _ = sdpa_attention_forward(nn.Module(), q, k, v, None)
    expected = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(found, expected.transpose(1, 2))


def test_dynamic_layer():
    from transformers.cache_utils import DynamicLayer

    layer = DynamicLayer()
    layer.update(*torch.randn(2, 1, 2, 5, 8))
    assert layer.get_seq_length() == 5 and {"keys", "values"} <= vars(layer).keys()


def test_init_weights_computes_buffers(mixtral):
    rotary = mixtral.model.rotary_emb
    expected = rotary.inv_freq.clone()
    rotary.inv_freq = torch.zeros_like(expected)
    mixtral._init_weights(rotary)
    assert torch.equal(rotary.inv_freq, expected)


def test_keys_to_ignore_on_save():
    from naive import tensors

    model = tiny.model("llama")
    model._keys_to_ignore_on_save = {"lm_head.weight"}
    model.save_pretrained("saved")
    assert model.state_dict().keys() - tensors("saved").keys() == {"lm_head.weight"}


def test_keys_to_ignore_on_load():
    from transformers import Qwen3_5ForCausalLM

    assert "^mtp.*" in Qwen3_5ForCausalLM._keys_to_ignore_on_load_unexpected


def test_all_tied_weights_keys():
    tied = tiny.model("gpt2").all_tied_weights_keys
    assert tied == {"lm_head.weight": "transformer.wte.weight"}


def test_from_model_config_flag(mixtral):
    from transformers import GenerationConfig

    assert GenerationConfig.from_model_config(mixtral.config).to_diff_dict()["_from_model_config"]


def test_get_relative_import_files():
    from transformers.dynamic_module_utils import get_relative_import_files

    for name, code in {"a": "from .b import x", "b": "from .c import y", "c": "1 / 0"}.items():
        Path(f"{name}.py").write_text(code)
    assert {Path(file).name for file in get_relative_import_files("a.py")} == {"b.py", "c.py"}


# Hydra


def test_config_loader_impl_and_create_config_search_path():
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path

    loader = ConfigLoaderImpl(create_config_search_path("pkg://quant_conf"))
    assert "gptq" in loader.get_group_options("method")


def test_config_search_path_impl():
    from hydra._internal.config_search_path_impl import ConfigSearchPathImpl

    path = ConfigSearchPathImpl()
    path.append("ours", "pkg://quant_conf")
    assert [(each.provider, each.path) for each in path.get_path()] == [
        ("ours", "pkg://quant_conf")
    ]


def test_get_args_parser():
    from hydra._internal.utils import get_args_parser

    parsed, unknown = get_args_parser().parse_known_args(["-m", "a=1", "--nope"])
    assert (parsed.multirun, parsed.overrides, unknown) == (True, ["a=1"], ["--nope"])


# The Hub's client, datasets, gguf and lm-eval


def test_the_hub_clients_httpx():
    from huggingface_hub import get_session
    from huggingface_hub.utils import httpx

    assert isinstance(get_session(), httpx.Client)


def test_a_dataset_builders_hash_is_the_commit(hub):
    from datasets import load_dataset_builder

    from stand_in_hub import COMMIT

    hub.add("dataset", "someone/one-row", {"train.jsonl": b'{"text": "a"}\n'})
    assert load_dataset_builder("someone/one-row").hash == COMMIT


def test_a_saved_datasets_data_files():
    from datasets import Dataset

    from quant.utils.files import read_json

    Dataset.from_dict({"text": ["a"]}).save_to_disk("saved")
    [shard] = read_json(Path("saved/state.json"))["_data_files"]
    assert Path("saved", shard["filename"]).is_file()


def test_gguf_get_field_parts():
    import gguf

    writer, seen = gguf.GGUFWriter("a.gguf", "llama"), []
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    class Reader(gguf.GGUFReader):
        def _get_field_parts(self, start, raw_type):
            seen.append((raw_type, found := super()._get_field_parts(start, raw_type)))
            return found

    Reader("a.gguf")
    [(kind, (size, *lists))] = seen
    assert (kind, size, len(lists)) == (gguf.GGUFValueType.STRING, 8 + len("llama"), 3)


@pytest.mark.slow
@needs("lm_eval")
def test_task_index():
    from lm_eval.tasks._index import TaskIndex

    Path("a.yaml").write_text("task: a\ndataset_path: b\n")
    assert TaskIndex.entry_from_path(Path("a.yaml")).yaml_path.name == "a.yaml"


@pytest.mark.slow
@needs("lm_eval")
def test_load_yaml():
    from lm_eval.tasks._yaml_loader import load_yaml

    Path("base.yaml").write_text("dataset_path: b\n")
    Path("a.yaml").write_text("include: base.yaml\ntask: a\n")
    found = load_yaml(Path("a.yaml"), resolve_func=True)
    assert (found["task"], found["dataset_path"]) == ("a", "b")
