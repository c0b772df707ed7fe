"""Our MLX checkpoints beside those of `mlx_lm.convert`, as mlx-lm itself scores them.

    python benchmarks/peer_mlx.py SCRATCH MODEL BITS... [--windows 24] [--packed-tokens 64]

It needs the `runtimes` extra. Both sides have groups of 64, and pack the embedding and the head at
the blocks' bit-width. Ours calibrates on C4. All are scored on WikiText-2's test set, in float32.

On a CPU, MLX's packed product takes a few tokens a second. So mlx-lm dequantizes each checkpoint
before it scores the windows, and `--packed-tokens` measures how far that is from the packed model.
MLX's Linux wheel brings a slow BLAS, which `LD_PRELOAD=libopenblas.so.0` replaces.
"""

import argparse
from pathlib import Path

import mlx.core as mx
from mlx_lm import convert
from mlx_lm.perplexity import eval_ppl
from mlx_lm.utils import dequantize_model, load_model

import quant
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.data.evaluation import load_test_sets
from quant.formats import open_model
from quant.utils.console import Fallbacks

LENGTH, GROUP_SIZE = 512, 64


def perplexity(folder: Path, windows: mx.array, packed_tokens: int) -> float:
    """Also prints the size of the tensors' files, and the effect of dequantizing on the logits."""
    model, config = load_model(folder)
    model.set_dtype(mx.float32)
    print(f"{folder}: {sum(f.stat().st_size for f in folder.glob('*.safetensors')):,} bytes")
    if "quantization" in config:
        probe = windows[:1, :packed_tokens]
        mx.eval(packed := model(probe))
        model = dequantize_model(model)
        apart = mx.linalg.norm(model(probe) - packed) / mx.linalg.norm(packed)
        print(f"  dequantized, its logits are {apart.item():.1e} from the packed product's")
    return eval_ppl(model, windows, batch_size=1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model")
    parser.add_argument("bits", type=int, nargs="+")
    parser.add_argument("--windows", type=int, default=24, help=f"of {LENGTH} tokens, to score")
    parser.add_argument("--nsamples", type=int, default=32, help="the same, to calibrate on")
    parser.add_argument("--packed-tokens", type=int, default=64)
    args = parser.parse_args()

    source = open_model(args.model)
    scored = {"eval.datasets": ["wikitext2"], "eval.windows": args.windows, "eval.seqlen": LENGTH}
    [test] = load_test_sets(compose("run", RunConfig, scored).eval, source, Fallbacks()).values()
    windows = mx.array(test.windows.numpy())
    settings = {"dataset": "c4", "nsamples": args.nsamples, "seqlen": LENGTH, "eval": "none"}
    settings |= {"target": "mlx", "groupsize": GROUP_SIZE}

    floats = perplexity(source.folder, windows, args.packed_tokens)
    for bits in args.bits:
        run = quant.quantize(args.model, wbits=bits, out=args.scratch / f"ours-{bits}", **settings)
        if not (converted := args.scratch / f"theirs-{bits}").exists():
            convert(str(source.folder), converted, True, GROUP_SIZE, bits)
        folders = Path(run["checkpoint"]), converted
        ours, theirs = (perplexity(folder, windows, args.packed_tokens) for folder in folders)
        print(
            f"{bits} bits: float {floats:.2f}, mlx_lm.convert {theirs:.2f}, quant {ours:.2f}, "
            f"which loses {(ours - floats) / (theirs - floats):.2f} as much",
            flush=True,
        )


if __name__ == "__main__":
    main()
