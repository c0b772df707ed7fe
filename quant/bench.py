"""Time the kernels, the trellis's search and decoding, beside the baselines that are installed.

  python -m quant.bench
  python -m quant.bench threads=1 'batches=[1,8,64,512]' 'shapes=[[4096,4096]]'
  python -m quant.bench checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M 'shapes=[]'

  shapes=      matrices, as [outputs,inputs]; a 7B Llama's by default
  batches=     rows of activations
  wbits=       [2,3,4], each on a grid and on a trellis
  tables=      such as [nf4,fp8]: tables of levels, against the uniform grid
  checkpoint=  also time decoding with this model
  out=         the folder for bench.json and bench.png

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys
from typing import Any

from quant.cli.command import Command
from quant.config import BenchConfig


def _work(config: BenchConfig) -> dict[str, Any]:
    from quant.evaluation.bench import run_benchmarks

    return run_benchmarks(config)


def _describe(results: dict[str, Any]) -> str:
    from quant_kernels import benchmark_tables
    from quant_kernels.benchmark import table

    lines = [f"{results['hardware']}; {results['backend']} ({results['backend_detail']})"]
    if rows := results["kernels"]:
        lines += [f"Memory is read at {rows[0]['bandwidth'] / 1e9:.1f} GB/s.", table(rows)]
    if rows := results["tables"]:
        lines.append(benchmark_tables.table(rows))
    for row in results["search"]:
        microseconds = 1e6 * row["seconds_per_weight"]
        lines.append(f"Trellis search at {row['bits']} bits: {microseconds:.3g} µs per weight")
    for row in results["decoding"]:
        decoding, prompt = row["tokens_per_second"], row["prompt_tokens_per_second"]
        speeds = f"{decoding:7.1f} tokens/s, prompt {prompt:.0f}"
        cost = f"; KL {row['kl']:.1e} from the first" if "kl" in row else ""
        lines.append(f"{row['name']:28} {speeds}{cost}")
    return "\n".join([*lines, f"Plot: {results['plot']}"])


COMMAND = Command("bench", __doc__, BenchConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
