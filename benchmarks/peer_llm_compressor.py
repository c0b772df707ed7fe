"""Compare with llm-compressor's GPTQ, on the same scheme and the same calibration tokens.

    python benchmarks/peer_llm_compressor.py tokens OUT
    python benchmarks/peer_llm_compressor.py theirs OUT   # where llmcompressor is installed
    python benchmarks/peer_llm_compressor.py ours OUT

Each step imports only its own side, since llm-compressor pins transformers. The last one scores
both sides' checkpoints on WikiText-2, with their activations rounded.
"""

import argparse
import time
from pathlib import Path

import numpy as np

TARGETS = {"nvfp4": {}, "w4a8": {"groupsize": 64}}  # with our settings


def tokens(args: argparse.Namespace) -> None:
    from quant.cli.overrides import compose
    from quant.config import RunConfig
    from quant.data.calibration import load_calibration
    from quant.formats import open_spec
    from quant.utils.console import Fallbacks

    sizes = {"nsamples": args.nsamples, "seqlen": args.seqlen}
    config = compose("run", RunConfig, {"model": args.model, "dataset": "c4", **sizes})
    spec = open_spec(args.model)
    windows = load_calibration(config, spec, spec.hidden_size, Fallbacks()).windows
    args.out.mkdir(parents=True, exist_ok=True)
    np.save(args.out / "tokens.npy", windows.numpy())


def theirs(args: argparse.Namespace) -> None:
    """`GPTQModifier` with the package's presets and its own defaults."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    windows = np.load(args.out / "tokens.npy")
    rows = {"input_ids": windows.tolist(), "attention_mask": np.ones_like(windows).tolist()}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for target in args.targets:
        scheme = preset_name_to_scheme(target.upper(), ["Linear"])
        scheme.weights.group_size = TARGETS[target].get("groupsize", scheme.weights.group_size)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
        start = time.perf_counter()
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=Dataset.from_dict(rows),
            recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
            num_calibration_samples=len(windows),
            max_seq_length=windows.shape[1],
        )
        print(f"{target}: {time.perf_counter() - start:.0f} seconds")
        model.save_pretrained(args.out / f"theirs-{target}", save_compressed=True)
        tokenizer.save_pretrained(args.out / f"theirs-{target}")


def ours(args: argparse.Namespace) -> None:
    import quant
    from quant.cli.overrides import compose
    from quant.config import EvaluateConfig
    from quant.evaluation.scoring import evaluate_checkpoint

    scoring = {"eval.datasets": "wikitext2", "eval.prompts": [], "reference": args.model}
    scoring |= {"eval.windows": args.windows, "eval.seqlen": args.eval_seqlen}
    for target in args.targets:
        own, settings = args.out / f"ours-{target}", {"target": target, **TARGETS[target]}
        quant.quantize(args.model, args.out / "tokens.npy", out=str(own), eval="none", **settings)
        for folder in (args.out / f"theirs-{target}", own):
            config = compose("evaluate", EvaluateConfig, {"checkpoint": str(folder), **scoring})
            score = evaluate_checkpoint(config).eval["wikitext2"]
            print(
                f"{folder.name}: perplexity {score.perplexity:.2f} "
                f"(float {score.float_perplexity:.2f}), KL {score.kl:.4f} ± {score.kl_stderr:.4f}"
            )


def main() -> None:
    steps = {step.__name__: step for step in (tokens, theirs, ours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--dtype", default="auto", help="in which llm-compressor holds the model")
    parser.add_argument("--nsamples", type=int, default=16)
    parser.add_argument("--seqlen", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8, help="of WikiText-2")
    parser.add_argument("--eval-seqlen", type=int, default=1024)
    args = parser.parse_args()
    steps[args.step](args)


if __name__ == "__main__":
    main()
