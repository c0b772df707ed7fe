"""Continue a prompt, streaming the text.

  python -m quant.generate checkpoint=my-run prompt="Once upon a time"
  python -m quant.generate checkpoint=my-run chat=true prompt="What's up?" temperature=0.7

  checkpoint=      a packed checkpoint, a run's folder, a GGUF file, or a float model
  adapter=         a LoRA adapter to apply to it
  prompt=          the text to continue
  max_new_tokens=  128 by default
  chat=            true applies the model's chat template
  temperature=     0 is greedy decoding
  json=            true prints one JSON object

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys
from typing import Any

from quant.cli.command import Command
from quant.config import GenerateConfig
from quant.utils.console import say, stream


def _work(config: GenerateConfig) -> dict[str, Any]:
    from quant.evaluation.generation import generate_from_checkpoint

    return generate_from_checkpoint(config, on_text=stream)


def _describe(results: dict[str, Any]) -> str:
    """The text has been streamed, so standard output lacks only its line end."""
    speed = results["tokens_per_second"]
    rate = f", {speed:.1f} per second" if speed else ""
    bits = results["head_rounded_to_bits"]
    head = f"; LM head rounded to {bits} bits" if bits else ""
    say(f"\n[{len(results['token_ids'])} tokens{rate}; ended by {results['ended_by']}{head}]")
    return ""


COMMAND = Command("generate", __doc__, GenerateConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
