"""The forecast for models and GPUs that are not at hand. Nothing here is measured.

python benchmarks/forecast_table.py
"""

import math
from pathlib import Path

import torch
from transformers import LlamaConfig

from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.memory import estimates
from quant.memory.budget import GPU_SLACK, Budget
from quant.methods import build_method
from quant.model.spec import ModelSpec
from quant.pipeline import Workload, duration
from quant.pipeline.schemes import choose_schemes
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime
from quant_kernels import Backend

CARD = Runtime(torch.device("cuda", 0), torch.bfloat16, Backend("triton", "assumed"))
CARD_BYTES, SPEEDS = 80 * 10**9, duration.Speeds(600e12, 45e12)
MODELS = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 80), "405B": (16384, 53248, 126)}


def main() -> None:
    print("| Model | Method | GPU memory | One GPU | Eight GPUs |\n|---|---|---|---|---|")
    for name, (width, inner, blocks) in MODELS.items():
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks}
        heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
        model = ModelSpec(Path(), LlamaConfig(**sizes, **heads, vocab_size=128256), CARD)
        windows = torch.zeros(128, 2048)
        for kind in ("gptq", "plus"):
            config, cells = compose("run", RunConfig, {"method": kind}), []
            method, schemes = build_method(config), choose_schemes(config, model, Fallbacks())
            for cards in (1, 8):
                work = Workload(
                    config, model, method, schemes, Calibration.of("", windows), {}, cards
                )
                budget = Budget(CARD, 2**40, CARD_BYTES - GPU_SLACK, math.inf)
                seconds = duration.sequential_seconds(work, budget, SPEEDS)
                cells.append(f"{seconds / 60:.{int(seconds < 600)}f} min")
            peaks = estimates.sequential_bytes(model, work.rank_windows, method, CARD_BYTES)
            least = peaks["cuda"] + GPU_SLACK
            print(f"| {name} | `{kind}` | {least / 2**30:.1f} GiB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
