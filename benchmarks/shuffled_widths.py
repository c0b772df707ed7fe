"""Repeat a `bpw` run with its widths dealt out at random among matrices of one shape.

The file is exactly as large, so the difference in quality is what the measurement is worth.

    python benchmarks/shuffled_widths.py RUN OUT [--seed 0]
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import quant
from quant.formats import open_model
from quant.results import RunResults
from quant.summary import describe_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = json.loads((args.run / "results.json").read_text(encoding="utf-8"))
    config, rng = results["config"], random.Random(args.seed)
    shapes = open_model(config["model"]).block_shapes

    alike = defaultdict(list)
    for layer in results["layers"]:
        if layer["name"] in shapes:
            alike[shapes[layer["name"]]].append(layer)
    rules = [
        f"{layer['name']}:{other['bits']}:{other['groupsize']}"
        for layers in alike.values()
        for layer, other in zip(layers, rng.sample(layers, len(layers)), strict=True)
    ]
    settings = config | {
        "bpw": None,
        "overrides": rules,
        "out": args.out,
        "method": config["method"]["name"],
        "target": config["target"]["name"],
    }
    print(describe_run(RunResults(**quant.quantize(settings.pop("model"), **settings))))


if __name__ == "__main__":
    main()
