"""One short pass through the float model, before any work: it checks the weights, proves that
replaying the blocks is the model's own computation, and probes their structure."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise.replay import Call, ModelEnds, hidden_of
from quant.blockwise.structure import BlockStructure, probe, watching_weights
from quant.errors import Refusal, some
from quant.model import LazyModel
from quant.model.experts import find_experts
from quant_kernels.dense import is_finite

TOKENS = 16


@torch.no_grad()
def verify(source: LazyModel, with_folds: bool) -> list[BlockStructure]:
    """Each block's structure. Refuses a model whose replay is not its forward pass."""
    ends, dtype = ModelEnds(source), source.runtime.dtype
    _check_finite(each for each in ends.model.named_parameters() if not source.in_tower(each[0]))
    shape = (2, 2, min(TOKENS, source.context or TOKENS))
    count = max(2, source.vocab_size * 9 // 10)  # special tokens, as for images, come last
    tokens, others = torch.randint(count, shape, generator=torch.Generator().manual_seed(0))
    with watching_weights(ends.model, source.block_shapes) as read:
        expected, _ = ends.embed_batch(tokens)
    if read:
        raise Refusal(
            f"This model reads the weights of {some(sorted(read))} from outside their blocks. "
            "This architecture cannot be quantized yet."
        )
    _, calls = ends.embed_batch(others)  # a run reuses one batch's arguments for all
    structures: list[BlockStructure] = []
    by_kind: dict[str, BlockStructure] = {}  # blocks that are built alike are probed once

    def watch(index: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal expected
        name, (hidden, call) = source.block_names[index], Call.split(args, kwargs)
        is_next = index == len(structures)
        _check_same(expected, hidden, dtype, f"the input of {name}", in_order=is_next)
        block = source.load_block(index)
        _check_finite(block.named_parameters(prefix=name))
        _check_experts(block, hidden, dtype, name)
        output = block(hidden.clone(), *call.args, **call.kwargs)
        expected = hidden_of(output).clone()
        replayed = calls[index].run(source.with_dense_layers(block), hidden.clone())
        if not expected.isfinite().all():
            raise Refusal(f"The output of {name} is not finite in {dtype}. Use dtype=float32.")
        _check_same(expected, replayed, dtype, f"the output of {name}")
        if (kind := repr(block) + repr(source.matrices(index))) not in by_kind:
            by_kind[kind] = probe(block, calls[index], hidden, with_folds)
        structures.append(by_kind[kind])
        return output

    logits = ends.run(tokens, watch)
    replayed = torch.stack([torch.cat(list(ends.logit_chunks(window))) for window in expected])
    has_all = len(structures) == len(source.block_names)
    _check_same(logits, replayed, dtype, "the logits", in_order=has_all)
    return structures


def _check_experts(block: nn.Module, hidden: Tensor, dtype: torch.dtype, prefix: str) -> None:
    """The experts were split into matrices; compare one with transformers' own code."""
    for name, experts in find_experts(block).items():
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(8, experts.hidden_size, generator=generator).to(hidden)
        arguments = x, x.new_zeros(8, 1, dtype=torch.int64), x.new_full((8, 1), 0.5)
        _check_same(experts.as_fused()(*arguments), experts(*arguments), dtype, f"{prefix}.{name}")


def _check_finite(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in parameters:
        if not (tensor.is_meta or is_finite(tensor)):
            raise Refusal(
                f"{name} holds a NaN or an infinity in {tensor.dtype}. "
                "Download the model again, or use dtype=float32 if it overflowed."
            )


def _check_same(
    own: Tensor, replayed: Tensor, dtype: torch.dtype, what: str, in_order: bool = True
) -> None:
    tolerance = max(1e-3, 8 * torch.finfo(dtype).eps)
    if in_order and own.shape == replayed.shape:
        own, replayed = own.float().nan_to_num(neginf=0), replayed.float().nan_to_num(neginf=0)
        if ((own - replayed).norm(dim=-1) <= tolerance * own.norm(dim=-1)).all():
            return
    raise Refusal(
        f"Running this model one block at a time does not reproduce {what}, so its blocks "
        "exchange more than their hidden states. This architecture cannot be quantized yet."
    )
