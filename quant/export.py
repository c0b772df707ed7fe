"""Convert a checkpoint to another format without changing a weight, or say why that cannot be.

  python -m quant.export checkpoint=my-run target=compressed_tensors out=for-vllm
  python -m quant.export checkpoint=my-run target=gguf_q5_0 out=for-llama-cpp

  checkpoint=      a packed checkpoint, or a run's folder
  target=          gptq, vllm, compressed_tensors, exl2, gguf_q4_0 ..., mlc_q4f16_1 ...
  out=             the new checkpoint's folder
  max_shard_size=  by default 4GiB, or 45GiB for GGUF

`--cfg job` lists every key; docs/formats.md explains the formats.
"""

import sys
from typing import Any

from quant.cli.command import Command
from quant.config import ExportConfig
from quant.results import Runtimes
from quant.summary import describe_runtimes


def _work(config: ExportConfig) -> dict[str, Any]:
    from quant.formats.export import export_checkpoint

    return export_checkpoint(config)


def _describe(results: dict[str, Any]) -> str:
    line = "Wrote {checkpoint}: {target}, {bits_per_weight:.2f} bits per weight".format(**results)
    return line + describe_runtimes(Runtimes(**results["runtimes"]))


COMMAND = Command("export", __doc__, ExportConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
