"""Score a checkpoint or a float model.

  python -m quant.evaluate checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M
  python -m quant.evaluate checkpoint=openai-community/gpt2 eval.windows=all eval.seqlen=1024

  checkpoint=     a packed checkpoint, a run's folder, or a float model
  reference=      the float model, for KL and top-1 agreement
  eval.datasets=  [wikitext2,c4,ptb,pydoc], or files
  eval.windows=   a count, or all
  json=           true prints one JSON object

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys

from quant.cli.command import Command
from quant.config import EvaluateConfig
from quant.results import Evaluation
from quant.summary import describe_scores


def _work(config: EvaluateConfig) -> Evaluation:
    from quant.evaluation.scoring import evaluate_checkpoint

    return evaluate_checkpoint(config)


COMMAND = Command("evaluate", __doc__, EvaluateConfig, _work, describe_scores)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
