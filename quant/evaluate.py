"""Score a checkpoint or a float model.

  python -m quant.evaluate checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M
  python -m quant.evaluate checkpoint=openai-community/gpt2 eval.windows=all eval.seqlen=1024
  python -m quant.evaluate -m checkpoint=my-run,download.gguf reference=HuggingFaceTB/SmolLM2-135M

  checkpoint=     a packed checkpoint, a run's folder, a GGUF file, or a float model
  adapter=        a LoRA adapter to apply to it
  reference=      the float model, for KL and top-1 agreement
  eval.datasets=  [wikitext2,c4,ptb,pydoc], or files
  eval.windows=   a count, or all
  abits=, kv_bits=  simulate rounded activations and KV cache: 2 to 8, or fp8
  json=           true prints one JSON object

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys

from quant.cli.command import Command
from quant.config import EvaluateConfig
from quant.results import CheckpointEvaluation
from quant.summary import describe_scores
from quant.utils.console import size


def _work(config: EvaluateConfig) -> CheckpointEvaluation:
    from quant.evaluation.scoring import evaluate_checkpoint

    return evaluate_checkpoint(config)


def _describe(results: CheckpointEvaluation) -> str:
    bits = f"{results.file_bits_per_weight:.2f} bits per weight over all tensors"
    bits += f", plus the adapter {results.adapter}" if results.adapter else ""
    return f"\n{results.checkpoint}: {size(results.file_bytes)}, {bits}\n{describe_scores(results)}"


COMMAND = Command("evaluate", __doc__, EvaluateConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
