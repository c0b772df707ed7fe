"""Quantize a model, save it, load it again and score it.

  python -m quant.run wbits=4 dataset=c4
  python -m quant.run model=openai-community/gpt2 wbits=3 dataset.path=texts.jsonl out=my-run
  python -m quant.run -m wbits=2,3,4

  model=      a Hub id or a folder; revision= picks a branch, tag or commit
  wbits=      2, 3, 4 or 8; 2 to 8 for a trellis
  groupsize=  inputs per scale, or -1 for whole rows
  bpw=        a budget in bits per weight, met by mixed precision
  abits=      simulates activations of 2 to 8 bits or fp8; kv_bits= likewise the KV cache
  method=     plus, tuned, distilled, or a baseline: rtn, gptq, awq, smoothquant, quarot, hqq
  dataset=    c4, wikitext2, ptb, hub, self or auto; dataset.path=FILE for your own text
  target=     gptq, trellis, exl3, vllm, compressed_tensors, exl2, gguf_q4_k_m ..., mlc_q4f16_1 ...,
              nvfp4a16, nvfp4, mxfp4a16, fp8_dynamic, fp8_block, w8a8, w4a8
  eval=       default, full or none
  out=        the run's folder; the same command resumes it
  dry_run=    true checks everything, and prints the plan

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys

from quant.cli.command import Command
from quant.cli.multirun import claim_gpu, current
from quant.config import RunConfig
from quant.results import RunResults
from quant.summary import describe_run


def _work(config: RunConfig) -> RunResults:
    import torch

    from quant.pipeline.run import execute

    with claim_gpu(config.device, torch.cuda.device_count()) as device:
        return execute(config.model_copy(update={"device": device}), current(config))


COMMAND = Command("run", __doc__, RunConfig, _work, describe_run)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
