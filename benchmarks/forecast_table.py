"""The forecast for models and GPUs that are not at hand. Nothing here is measured.

python benchmarks/forecast_table.py
"""

import math
from pathlib import Path

import torch
from transformers import LlamaConfig

from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.memory import estimates
from quant.memory.budget import GPU_SLACK, Budget
from quant.methods import build_method
from quant.model.spec import ModelSpec
from quant.pipeline import duration, forecast
from quant.solver import Scheme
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
        schemes = dict.fromkeys(model.block_shapes, Scheme(4, 128, False))
        for kind in ("gptq", "plus"):
            method, cells = build_method(compose("run", RunConfig, {"method": kind})), []
            for cards in (1, 8):
                windows = torch.zeros(128 // cards, 2048)
                budget = Budget(CARD, 2**40, CARD_BYTES - GPU_SLACK, math.inf)
                layout = forecast.place_activations(model, windows, method, budget)
                seconds = duration.walk_seconds(
                    model, windows, method, schemes, layout, cards, SPEEDS
                )
                cells.append(f"{seconds / 60:.{int(seconds < 600)}f} min")
            least = estimates.quantizing(model, windows, method, CARD_BYTES)["cuda"] + GPU_SLACK
            print(f"| {name} | `{kind}` | {least / 2**30:.1f} GiB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
