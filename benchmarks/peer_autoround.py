"""Quantize with AutoRound on given token windows, and save its weights as a plain float model.

Run it in an environment of its own (`pip install auto-round`), then score the folder:

    python benchmarks/peer_autoround.py TOKENS.npy OUT --bits 3
    python -m quant.evaluate checkpoint=OUT 'eval.datasets=[TEST.npy]'
"""

import argparse
import time

import numpy as np
import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", help="token ids of shape [windows, length]")
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--groupsize", type=int, default=64)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()

    windows = torch.from_numpy(np.load(args.tokens)).long()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    start = time.perf_counter()
    model, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(args.model, dtype="auto"),
        tokenizer,
        bits=args.bits,
        group_size=args.groupsize,
        sym=False,
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        iters=args.steps,
        batch_size=args.batch,
        device_map="cpu",
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    ).quantize()
    print(f"{time.perf_counter() - start:.0f} seconds on {torch.get_num_threads()} threads")

    # The tuned model holds dequantized weights, beside bookkeeping that a plain model lacks.
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    tuned = model.state_dict()
    plain.load_state_dict({name: tuned[name] for name in plain.state_dict()})
    plain.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
