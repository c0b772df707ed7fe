"""Our AWQ beside GPTQModel's, and our HQQ beside the `hqq` package's, on the same model and text.

    python benchmarks/peer_baselines.py SCRATCH MODEL awq hqq

It needs the `runtimes` extra, and `hqq`. Only the blocks are quantized, asymmetrically and in
groups of 64. AWQ calibrates on C4, and all are scored in float32 on WikiText-2's test set.
GPTQModel's AWQ is slow on a CPU, so both sides quantize only the first `--blocks` blocks with it.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import quant
from quant import solver
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.data.calibration import load_calibration
from quant.data.evaluation import load_test_sets
from quant.formats import open_model
from quant.utils.console import Fallbacks

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores it crashes without this

LENGTH, GROUP_SIZE = 512, 64


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    return float(torch.stack([model(w, labels=w).loss for w in windows.split(1)]).mean().exp())


def our_rounding(weight: Tensor, bits: int, grid: solver.Grid) -> Tensor:
    scheme = solver.Scheme(bits, GROUP_SIZE, False, solver.Storage(offsets=True))
    return solver.round_to_nearest(weight, grid, scheme).dequantize()


def their_hqq(weight: Tensor, bits: int) -> Tensor:
    from hqq.core.quantize import Quantizer

    settings = {"group_size": GROUP_SIZE, "axis": 1, "bitpack": False, "device": "cpu"}
    codes, grids = Quantizer.quantize(weight, bits, **settings)
    return ((codes - grids["zero"]) * grids["scale"]).view_as(weight)


def compare_hqq(args: argparse.Namespace, config: RunConfig, test: Tensor) -> None:
    roundings: dict[str, Callable[[Tensor, int], Tensor]] = {
        "min-max": partial(our_rounding, grid=solver.MinMaxGrid()),
        "hqq": their_hqq,
        "quant": partial(our_rounding, grid=solver.HalfQuadraticGrid()),
    }
    for name, rounding in roundings.items():
        model, errors = quant.load(args.model, "cpu", "float32"), []
        for matrix in open_model(args.model).block_shapes:
            weight = model.get_submodule(matrix).weight.data
            errors.append((weight - (result := rounding(weight, 4))).abs().mean())
            weight.copy_(result)
        score, error = perplexity(model, test), torch.stack(errors).mean()
        print(f"HQQ, {name}: perplexity {score:.2f}, mean |W − Q| {error:.6f}", flush=True)


def compare_awq(args: argparse.Namespace, config: RunConfig, test: Tensor) -> None:
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization import AWQConfig

    source, theirs, short = open_model(args.model), args.scratch / "theirs", args.scratch / "short"
    first = AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.blocks)
    first.save_pretrained(short)
    source.tokenizer.save_pretrained(short)
    windows = load_calibration(config, source, source.hidden_size, Fallbacks()).windows
    if not theirs.exists():
        settings = AWQConfig(bits=4, group_size=GROUP_SIZE, sym=False, device="cpu")
        model = GPTQModel.load(str(short), settings)
        rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in windows.tolist()]
        model.quantize(rows, backend=BACKEND.AWQ_TORCH)
        model.save(str(theirs))
    folders = {"GPTQModel": theirs}
    for method in ("rtn", "awq"):
        own = {"method": method, "target": "awq", "groupsize": GROUP_SIZE, "eval": "none"}
        run = quant.quantize(short, windows, out=args.scratch / method, **own)
        folders[f"quant's {method}"] = run["checkpoint"]
    model = quant.load(args.model, "cpu", "float32").requires_grad_(False)
    exact = [model(window).logits[0].log_softmax(-1) for window in test.split(1)]
    for name, folder in folders.items():
        for index, block in enumerate(
            quant.load(folder, "cpu", "float32", "reference").model.layers
        ):
            model.model.layers[index] = block
        found = (model(window).logits[0].log_softmax(-1) for window in test.split(1))
        each = [
            F.kl_div(q, p, reduction="batchmean", log_target=True)
            for q, p in zip(found, exact, strict=True)
        ]
        print(f"AWQ, {name}: KL {torch.stack(each).mean():.4f}", flush=True)


def main() -> None:
    comparisons = {"awq": compare_awq, "hqq": compare_hqq}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model")
    parser.add_argument("methods", choices=comparisons, nargs="+")
    parser.add_argument("--windows", type=int, default=8, help=f"of {LENGTH} tokens, to score")
    parser.add_argument("--nsamples", type=int, default=4, help="the same, to calibrate on")
    parser.add_argument("--blocks", type=int, default=3, help="for AWQ")
    args = parser.parse_args()
    settings = {"dataset": "c4", "nsamples": args.nsamples, "seqlen": LENGTH}
    scored = {"eval.datasets": ["wikitext2"], "eval.windows": args.windows, "eval.seqlen": LENGTH}
    config = compose("run", RunConfig, settings | scored)
    [test] = load_test_sets(config.eval, open_model(args.model), Fallbacks()).values()
    floats = perplexity(quant.load(args.model, "cpu", "float32"), test.windows)
    print(f"float: perplexity {floats:.2f}", flush=True)
    for method in args.methods:
        comparisons[method](args, config, test.windows)


if __name__ == "__main__":
    main()
