"""Runs checkpoints in other runtimes, and saves their log-probabilities or their errors.

It is a process of its own, and imports nothing of ours: GPTQModel patches transformers, and vLLM
needs an environment to itself.

    python runtime_loaders.py LOADER FOLDER...
"""

import os
import sys
import tempfile
import traceback
from pathlib import Path

os.environ |= {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}  # no compiling
os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

import numpy as np
import torch

TOKENS = torch.arange(3, 43)[None]


def transformers(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True
    )
    assert not report["missing_keys"], f"random weights: {sorted(report['missing_keys'])[:3]}"
    return model(TOKENS).logits[0]


def gptqmodel(folder):
    from gptqmodel import GPTQModel

    is_awq = '"awq"' in Path(folder, "config.json").read_text()
    backend = "awq_torch" if is_awq else "torch"
    return GPTQModel.load(folder, device="cpu", backend=backend).model(TOKENS).logits[0]


def gptqmodel_exl3(folder):
    from gptqmodel import GPTQModel

    return GPTQModel.load(folder, device="cpu").model(TOKENS).logits[0]


def onnxruntime_genai(folder):
    import onnxruntime_genai as genai
    from onnxruntime_genai.models import builder

    genai.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as scratch:
        built, cache = f"{scratch}/built", f"{scratch}/cache"
        arguments = None, folder, built, "int4", "cpu", cache
        options = builder.parse_extra_options(*arguments, ["nodes_to_exclude=/lm_head/MatMul"])
        builder.create_model(*arguments, **options)
        model = genai.Model(built)
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=TOKENS.numel() + 1)
        generator = genai.Generator(model, settings)
        generator.append_tokens(TOKENS[0].numpy())
        return torch.tensor(generator.get_output("logits")[0])


def mlx_lm(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(folder))
    return torch.tensor(np.array(model(mx.array(TOKENS.numpy())).astype(mx.float32)))[0]


def plain_experts():
    """vLLM's CPU kernel for 4-bit experts needs AMX, so a plain product stands in for it."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
    from vllm.model_executor.layers.quantization import auto_gptq
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as compressed,
    )

    def codes(words):
        return ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2).float()

    def matrices(layer, name):
        """[experts, outputs, inputs], from the parameters that vLLM's loader has filled."""
        own = {key.removeprefix(f"{name}_"): value for key, value in layer.named_parameters()}
        if "qweight" in own:
            words, scales = own["qweight"].mT, own["scales"].mT
        else:
            words, scales = own["weight_packed"], own["weight_scale"]
        zeros = (
            codes(own["weight_zero_point"].mT).mT[..., None] if "weight_zero_point" in own else 8
        )
        steps = codes(words).unflatten(-1, (scales.shape[-1], -1)) - zeros
        return (steps * scales[..., None]).flatten(-2)

    def apply(_, layer, x, topk_weights, topk_ids, **__):
        first, second = (matrices(layer, name)[topk_ids.long()] for name in ("w13", "w2"))
        gate, up = torch.einsum("tkoi,ti->tko", first, x.float()).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
        return torch.einsum("tkoi,tki,tk->to", second, inner, topk_weights.float()).to(x.dtype)

    CPUExpertsInt4.is_supported_config = staticmethod(lambda *_: (True, None))
    for method in (auto_gptq.AutoGPTQMoEMethod, compressed.CompressedTensorsWNA16MoEMethod):
        method.process_weights_after_loading = lambda *_: None
        method.get_fused_moe_quant_config = lambda *_: None
        method.apply = apply


def vllm(folder):
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    plain_experts()
    cleanup_dist_env_and_memory()  # of the model before
    registry._run_in_subprocess = lambda inspect: inspect()  # which spares a minute of imports
    settings = {"enforce_eager": True, "max_model_len": 64, "kv_cache_memory_bytes": 2**26}
    model = LLM(folder, max_logprobs=-1, distributed_executor_backend="uni", **settings)
    prompt = {"prompt_token_ids": [*TOKENS[0].tolist(), 3]}
    [output] = model.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=-1))
    rows = output.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows])


def attempt(loader, folder):
    """A runtime may fail in any way, and the tests ask only whether it did."""
    try:
        with torch.no_grad():
            result = globals()[loader](folder).double().log_softmax(-1)
    except Exception:  # noqa: BLE001
        result = traceback.format_exc()
    torch.save(result, f"{folder}.{loader}")


def main(loader, *folders):
    for folder in folders:
        attempt(loader, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
