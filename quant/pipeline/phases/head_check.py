"""Warning, before the first block, of an LM head that the runtime would spoil.

llama.cpp rounds a K-quant's inputs with one scale to 256 of them. Where the last hidden state has
outliers, as GPT-2's has, that costs more than all the weights' rounding, and our own scores,
which take the inputs as they are, would not show it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quant.blockwise import BatchStore, ModelEnds
from quant.formats.tokenizer_checks import PROBE
from quant.model import ModelSpec
from quant.model.tokenizer import encode
from quant.pipeline import Phase, Run, Workload, duration
from quant.pipeline.schemes import Schemes

TOKENS = 128
NOTABLE = 0.01  # of KL divergence, which is about 1% of perplexity


def _head(source: ModelSpec, schemes: Schemes) -> tuple[str, str]:
    """The module that the checkpoint has for a head, and the setting for its bit-width."""
    if source.is_tied and source.head_name not in schemes.by_name:
        return source.embedding_name, "embedding_bits"
    return source.head_name, "head_bits"


class HeadCheck(Phase):
    """Leaves at most a note, which the first block's entry keeps."""

    name = "head_check"

    def applies(self, work: Workload) -> bool:
        """Whether the runtime would round the head's inputs more finely at 8 bits."""
        schemes, ramp = work.schemes, torch.arange(work.source.hidden_size).float()
        scheme = schemes.by_name.get(_head(work.source, schemes)[0])
        if scheme is None or 8 not in schemes.format.bit_widths:
            return False
        rounded = (schemes.format.runtime_inputs(ramp, s) for s in (scheme, schemes.at_bits(8)))
        return not torch.equal(*rounded)

    def seconds(self, work: Workload) -> float:
        return duration.forward_seconds(work.source, torch.zeros(1, TOKENS), with_head=True)

    def run(self, run: Run) -> None:
        if run.journal.holds_all(1, "block"):
            return
        source, schemes, format_ = run.source, run.schemes, run.schemes.format
        windows = run.calibration.windows[:1]
        if not windows.numel():
            windows = torch.tensor([encode(source.tokenizer, PROBE)])
        name, setting = _head(source, schemes)
        ends = ModelEnds(source)
        hidden = _last_hidden(run, ends, windows[:, : min(TOKENS, source.context or TOKENS)])
        own, finer = (
            _divergence(ends, hidden, partial(format_.runtime_inputs, scheme=scheme))
            for scheme in (schemes.by_name[name], schemes.at_bits(8))
        )
        if own - finer > NOTABLE:
            run.fallbacks.add(
                "target",
                "The last hidden state has outliers, and the runtime rounds it coarsely for a "
                f"{format_.scheme_name(schemes.by_name[name])} head. That adds {own:.3f} of KL "
                f"divergence, which the scores here do not include. With {setting}=8 it adds "
                f"{finer:.3f}: stop now, and run again with that. Sorting the channels lowers "
                "both figures at no cost in size: "
                "method.rotation._target_=quant.solver.SortedChannels.",
            )


def _last_hidden(run: Run, ends: ModelEnds, tokens: Tensor) -> Tensor:
    """The float model's output of its last block, [1, length, hidden_size]."""
    source, device = run.source, run.source.runtime.device
    activations = ends.embed(tokens, BatchStore(device, device, run.journal.scratch))
    for index in range(len(source.block_names)):
        activations.advance(source.block(index), index)
    return activations.hidden[0]


def _divergence(ends: ModelEnds, hidden: Tensor, rounding: Callable[[Tensor], Tensor]) -> float:
    """The mean KL divergence that rounding the head's inputs adds."""
    exact = ends.logits(hidden).float().log_softmax(-1)
    head = ends.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (rounding(args[0]),)):
        rounded = ends.logits(hidden).float().log_softmax(-1)
    return float((exact.exp() * (exact - rounded)).nan_to_num(0).sum(-1).mean())
