"""MLC and EXL2, whose runtimes need a GPU: decoders written from the formats give our weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import quant
import tiny
from outcomes import matrices


def tensor_cache(folder):
    tvmjs = pytest.importorskip("tvm.contrib.tvmjs")
    tensors, metadata = tvmjs.load_tensor_cache(str(folder), tvmjs.tvm.cpu())
    assert metadata["ParamSize"] == len(tensors)
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def mlc_matrix(words, scales, bits, inputs):
    each, k = 32 // bits, np.arange(inputs)
    codes = (words[:, k // each] >> (bits * (k % each)).astype(np.uint32)) & (2**bits - 1)
    steps = codes.astype(np.float32) - (2 ** (bits - 1) - 1)
    return torch.from_numpy(scales.astype(np.float32)[:, k // (4 * each)] * steps)


def check_mlc(checkpoint, bits, transposed=False):
    stored, ours = tensor_cache(checkpoint), matrices(checkpoint)
    for fused, parts in {"qkv": "qkv", "gate_up": ("gate", "up")}.items():
        for name in [name for name in ours if name.endswith(f".{parts[0]}_proj")]:
            prefix = name.rpartition(".")[0]
            rows = [ours.pop(f"{prefix}.{part}_proj") for part in parts]
            ours[f"{prefix}.{fused}_proj"] = torch.cat(rows)
    for name, expected in ours.items():
        turn = np.transpose if transposed and "embed" not in name else np.asarray
        words, scales = turn(stored[f"{name}.q_weight"]), turn(stored[f"{name}.q_scale"])
        assert words.dtype == np.uint32
        assert torch.equal(mlc_matrix(words, scales, bits, expected.shape[1]), expected)
    return stored, json.loads(Path(checkpoint, "mlc-chat-config.json").read_text())


def test_gpt_bigcode_at_3_bits_takes_one_shard_only(run, tmp_path):
    folder, settings = tiny.save("gpt_bigcode", tmp_path / "source"), {"groupsize": "auto"}
    with pytest.raises(quant.Refusal, match="single KV head, which cannot be split"):
        run(folder, target="mlc_q3f16_1", **settings, **{"target.shards": 2})
    assert not (tmp_path / "out").exists()
    checkpoint = run(folder, target="mlc_q3f16_1", method="plus", **settings)["checkpoint"]
    stored, chat = check_mlc(checkpoint, 3)
    assert np.array_equal(stored["lm_head.q_weight"], stored["transformer.wte.q_weight"])
    assert "transformer.wpe.q_scale" in stored
    assert stored["transformer.h.0.attn.c_attn.bias"].dtype == np.float16
    assert chat["model_config"]["n_inner"] == 256


def test_an_old_llama_folder_for_two_shards(run, tmp_path):
    folder = tiny.save_as_old_llama(tmp_path / "source", intermediate_size=128)
    checkpoint = run(folder, target="mlc_q4f32_1", **{"target.shards": 2})["checkpoint"]
    stored, chat = check_mlc(checkpoint, 4)
    assert stored["model.norm.weight"].dtype == stored["lm_head.q_scale"].dtype == np.float32
    assert chat["tensor_parallel_shards"] == chat["model_config"]["tensor_parallel_shards"] == 2
    assert chat["tokenizer_info"]["token_postproc_method"] == "byte_fallback"
    written = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").encode("the naïve cat").ids
    assert written == AutoTokenizer.from_pretrained(folder)("the naïve cat")["input_ids"]


def test_groups_that_shards_would_cut_are_refused(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", hidden_size=192, intermediate_size=256)
    with pytest.raises(quant.Refusal, match=r"q_proj.*groups of 40 in its 192.*mlc_q4f16_1"):
        run(folder, target="mlc_q3f16_1", groupsize="auto", **{"target.shards": 2})


def test_the_transposed_mode_and_the_chat_template(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", tie_word_embeddings=True)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    stored, chat = check_mlc(run(folder, target="mlc_q4f16_0")["checkpoint"], 4, transposed=True)
    assert "lm_head.q_weight" not in stored and chat["model_config"]["tie_word_embeddings"]
    form, turns = chat["conv_template"], [("user", "a"), ("assistant", "b"), ("user", "c")]
    prompt = form["system_template"].replace("{system_message}", form["system_message"])
    for role, text in turns:
        prompt += form["roles"][role] + form["role_content_sep"]
        prompt += form["role_templates"][role].replace(f"{{{role}_message}}", text)
        prompt += form["seps"][role == "assistant"]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = tiny.tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert prompt + form["roles"]["assistant"] + form["role_empty_sep"] == expected
    assert form["stop_token_ids"] == [2, 7]


def test_mlc_gets_the_rotary_base_and_q_k_v_in_that_order(run, tmp_path):
    """It reads the cache by its index, so that it runs without TVM too."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    folder = tiny.save("llama", tmp_path / "source", rope_parameters=rope)
    checkpoint = Path(run(folder, target="mlc_q4f32_1", method="rtn")["checkpoint"])
    chat = json.loads((checkpoint / "mlc-chat-config.json").read_text())
    assert chat["model_config"]["position_embedding_base"] == 500
    [shard] = json.loads((checkpoint / "tensor-cache.json").read_text())["records"]
    data, prefix = (checkpoint / shard["dataPath"]).read_bytes(), "model.layers.0.self_attn"
    words, scales = (
        np.ndarray(record["shape"], record["dtype"], data, record["byteOffset"])
        for part in ("q_weight", "q_scale")
        for record in shard["records"]
        if record["name"] == f"{prefix}.qkv_proj.{part}"
    )
    floats = load_file(folder / "model.safetensors")
    wanted = np.concatenate([floats[f"{prefix}.{name}_proj.weight"] for name in "qkv"])
    assert np.abs(mlc_matrix(words, scales, 4, 64).numpy() - wanted).max() < 0.06


def fields(words, bits):
    """int32 [rows, columns] as a stream of bits down each column."""
    stream = np.unpackbits(words.T.copy().view(np.uint8), axis=1, bitorder="little")
    return (stream.reshape(len(stream), -1, bits) @ (1 << np.arange(bits))).T


def exl2_matrix(stored, name):
    words, groups = stored[f"{name}.q_weight"], stored[f"{name}.q_groups"].reshape(-1, 2).tolist()
    roots, ends = fields(stored[f"{name}.q_scale"].T, 4).T + 1, [*groups[1:], (0, len(words))]
    scales = (roots**2).astype(np.half) * (stored[f"{name}.q_scale_max"] / np.half(256))[:, None]
    rows = [
        (fields(words[start:end], bits) - 2 ** (bits - 1)) * scale.astype(np.float32)
        for (bits, start), (_, end), scale in zip(groups, ends, scales, strict=True)
    ]
    return torch.from_numpy(np.concatenate(rows)[stored[f"{name}.q_invperm"]].T).float()


def test_exl2_meets_a_budget_with_mixed_precision(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", vocab_size=330, tie_word_embeddings=True)
    results = run(folder, target="exl2", method="plus", groupsize=64, bpw=4.4, head_bits=5)
    stored = load_file(Path(results["checkpoint"], "model.safetensors"))
    for name, ours in matrices(results["checkpoint"]).items():
        theirs = exl2_matrix(stored, name)
        assert torch.equal(theirs[: len(ours)], ours) and not theirs[len(ours) :].any()
    config = json.loads(Path(results["checkpoint"], "config.json").read_text())
    assert config["quantization_config"]["head_bits"] == 5 and not config["tie_word_embeddings"]
    assert len({layer["bits"] for layer in results["layers"]}) > 2
    assert 4.3 < results["bits_per_weight"] <= 4.4
