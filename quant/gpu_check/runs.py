"""The parts that take generated models through the commands' own code."""

import os
import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quant.blockwise import BatchStore
from quant.cli.overrides import compose
from quant.config import GenerateConfig, RunConfig
from quant.evaluation.generation import generate_from_checkpoint
from quant.gpu_check.cases import Cases, Record, measured
from quant.model.generated import generate, repeat_block
from quant.pipeline.run import execute
from quant.utils.files import read_json

LLAMA: dict[str, Any] = {  # Llama-3-8B's sizes
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_BLOCKS = 32
MOE: dict[str, Any] = {  # Qwen3-30B-A3B's, with a quarter of its experts and a small vocabulary
    "family": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 4096,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
SMALL: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 1024}
WINDOWS = {"blocks": (128, 2048), "moe": (32, 2048), "small": (32, 256)}  # of the calibration
PROMPT = "1 2 3 4"
NEW_TOKENS = {"lean": 256, "transformers": 32}
METHODS = "gptq", "plus"
STORED_SIDE = 4096  # of the offloaded matrices, so that copies and products both take a while
_MOST_GAP = 0.2  # between the GPU's KL and the CPU's


def _quantize(model: Path, windows: tuple[int, int], **settings: Any) -> Record:
    """A run on random tokens, scored on 4 more windows. It writes `out`, beside the model."""
    scratch, rng = model.parent, np.random.default_rng(0)
    os.environ["QUANT_CACHE_DIR"] = str(scratch / "cache")  # the process is this part's own
    shutil.rmtree(scratch / "out", ignore_errors=True)
    vocabulary = read_json(model / "config.json")["vocab_size"]
    np.save(scratch / "calibration.npy", rng.integers(vocabulary, size=windows))
    np.save(scratch / "test.npy", rng.integers(vocabulary, size=(4, windows[1])))
    given = {
        "model": str(model),
        "out": str(scratch / "out"),
        "dataset.path": str(scratch / "calibration.npy"),
        "nsamples": windows[0],
        "seqlen": windows[1],
        "eval.datasets": [str(scratch / "test.npy")],
        "eval.prompts": [],
    }
    return execute(compose("run", RunConfig, given | settings)).as_dict()


def _kl(results: Record) -> float:
    [scores] = results["eval"].values()
    return scores["kl"]


def small(device: torch.device, scratch: Path) -> Cases:
    model = generate(scratch / "model", blocks=2, **SMALL)

    def compare(method: str) -> Record:
        run = partial(_quantize, model, WINDOWS["small"], method=method, wbits=3)
        on_gpu = run(device=str(device))
        found, expected = _kl(on_gpu), _kl(run(device="cpu", dtype="float32", backend="reference"))
        return {
            "gpu_kl": found,
            "cpu_kl": expected,
            "backend": on_gpu["backend"],
            "fallbacks": on_gpu["fallbacks"],
            "passed": abs(found / expected - 1) <= _MOST_GAP,
        }

    yield "activations that leave the GPU", partial(_round_trips, device, scratch)
    for method in METHODS:
        yield f"{method}, against the CPU", partial(compare, method)


def _round_trips(device: torch.device, scratch: Path) -> Record:
    """Activations offloaded to the host or a file must give what those kept on the GPU do."""
    batches = torch.randn(8, STORED_SIDE, STORED_SIDE, device=device, dtype=torch.bfloat16)
    weight, record, ends = batches[0] / STORED_SIDE**0.5, {}, []
    for name, place in {"gpu": device, "host": torch.device("cpu"), "file": None}.items():
        store = BatchStore(place, device, scratch)
        for batch in batches:
            store.append(batch)
        with measured(device) as record[name]:
            for index in [*range(len(store))] * 3:
                store[index] = store[index] @ weight @ weight
        ends.append(torch.stack(list(store)))
    return record | {"passed": all(torch.equal(end, ends[0]) for end in ends)}


def _timed_run(
    model: Path, windows: tuple[int, int], method: str, device: torch.device, blocks: int = 0
) -> Record:
    """Measurements beside forecasts, and the time that a model of `blocks` would take.

    The first block also pays for the embedding and for compiling kernels.
    """
    with measured(device) as whole:
        results = _quantize(model, windows, method=method, device=str(device))
    records = read_json(model.parent / "out" / "journal" / "records.json")["blocks"]
    first, *later = seconds = [record["seconds"] for record in records[:-1]]
    plan, memory_notes = results["plan"], [n for n in results["fallbacks"] if n["kind"] == "memory"]
    each = sum(later) / len(later)
    return {
        "seconds_a_block": each,
        **({f"seconds_for_{blocks}_blocks": first + (blocks - 1) * each} if blocks else {}),
        "block_seconds": seconds,
        **{f"{step}_seconds": results["seconds"][step] for step in ("quantize", "evaluate")},
        **{f"forecast_{step}_seconds": plan["seconds"][step] for step in ("quantize", "evaluate")},
        "whole_run_seconds": whole["seconds"],
        "peak_gpu_bytes": whole["peak_gpu_bytes"],
        "forecast_gpu_bytes": plan["gpu_memory_bytes"],
        "peak_host_bytes": results["peak_memory_bytes"],
        "forecast_host_bytes": plan["memory_bytes"],
        "kl": _kl(results),
        "fallbacks": results["fallbacks"],
        "passed": 0 < _kl(results) < float("inf")
        and not any("ran out" in n["message"] for n in memory_notes),
    }


def blocks(device: torch.device, scratch: Path) -> Cases:
    model = generate(scratch / "model", blocks=3, device=device, **LLAMA)
    for method in METHODS:
        yield method, partial(_timed_run, model, WINDOWS["blocks"], method, device, LLAMA_BLOCKS)


def moe(device: torch.device, scratch: Path) -> Cases:
    model = generate(scratch / "model", blocks=2, device=device, **MOE)
    for method in METHODS:
        yield method, partial(_timed_run, model, WINDOWS["moe"], method, device)


def decoding(device: torch.device, scratch: Path) -> Cases:
    """One block is rounded to 4 bits, and repeated to the model's depth."""

    @cache
    def checkpoint() -> str:
        model = generate(scratch / "model", blocks=1, device=device, **LLAMA)
        settings = {"method": "rtn", "device": str(device), "eval.datasets": []}
        folder = _quantize(model, WINDOWS["small"], **settings)["checkpoint"]
        repeat_block(Path(folder), LLAMA_BLOCKS)
        return folder

    def decode(decoder: str) -> Record:
        settings: Record = {"checkpoint": checkpoint(), "device": str(device), "prompt": PROMPT}
        settings |= {"lean": decoder == "lean", "max_new_tokens": NEW_TOKENS[decoder]}
        config = compose("generate", GenerateConfig, settings)
        for _ in range(2):  # the first time compiles the kernels
            with measured(device) as cost:
                found = generate_from_checkpoint(config, on_text=lambda _: None)
        return {
            "tokens_per_second": found["tokens_per_second"],
            "first_tokens": found["token_ids"][:16],
            **cost,
            **{key: found[key] for key in ("decoder", "head_rounded_to_bits", "fallbacks")},
            "passed": found["decoder"] == decoder and found["ended_by"] == "length",
        }

    for decoder in NEW_TOKENS:
        yield decoder, partial(decode, decoder)
