"""Quantize with GPTQModel's defaults, and print the seconds that its `quantize` took.

python benchmarks/peer_gptqmodel.py MODEL CALIBRATION.npy [--bits 4] [--out FOLDER]
"""

import argparse
import os
import time

import numpy as np

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores it crashes without this


def main() -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--groupsize", type=int, default=64)
    parser.add_argument("--out")
    args = parser.parse_args()
    settings = QuantizeConfig(bits=args.bits, group_size=args.groupsize, sym=False, device="cpu")
    model = GPTQModel.load(args.model, settings)
    rows = np.load(args.calibration).tolist()
    start = time.perf_counter()
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    seconds = time.perf_counter() - start
    if args.out:
        model.save(args.out)
    print(f"\nseconds: {seconds}", flush=True)


if __name__ == "__main__":
    main()
