"""One short pass through the float model, before any work: it checks the weights, proves that
replaying the blocks is the model's own computation, and probes their structure."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise.calls import hidden_of, split
from quant.blockwise.replay import REPEATS, ModelEnds, random_tokens
from quant.blockwise.structure import BlockStructure, probe, watching_weights
from quant.errors import Refusal, some
from quant.model import LazyModel
from quant.model.block_inputs import cannot_quantize
from quant.model.experts import find_experts
from quant_kernels.dense import is_finite

TOKENS = 16


@torch.no_grad()
def verify(source: LazyModel, with_folds: bool) -> list[BlockStructure]:
    """Each block's structure. Refuses a model whose replay is not its forward pass."""
    ends, dtype = ModelEnds(source), source.runtime.dtype
    outer = source.outer_tensors()
    _check_finite(each for each in ends.model.named_parameters() if each[0] in outer)
    tokens, others = random_tokens(source, TOKENS, seed=0)
    with watching_weights(ends.model, source.block_shapes) as read:
        expected, _, carried = ends.embed_batch(tokens)
    if read:
        names = some(sorted(read), 1)
        raise cannot_quantize(f"It reads the weights of {names} from outside their blocks")
    _, calls, _ = ends.embed_batch(others)  # a run reuses one batch's arguments for all
    structures: list[BlockStructure] = []
    by_kind: dict[str, BlockStructure] = {}  # blocks that are built alike are probed once

    def watch(index: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal expected
        name, (entered, (args, kwargs)) = source.block_names[index], split(args, kwargs)
        if index != len(structures):
            raise cannot_quantize(REPEATS)
        hidden, call = ends.layout.to_rows(entered), calls[index].giving(carried)
        _check_same(expected, hidden, dtype, f"the input of {name}")
        block = source.load_block(index)
        _check_finite(block.named_parameters(prefix=name))
        _check_experts(block, hidden, dtype, name)
        output = block(entered.clone(), *args, **kwargs)
        expected = ends.layout.to_rows(hidden_of(output)).clone()
        replayed, left = call.step(source.with_dense_layers(block), hidden.clone())
        carried.update(left)
        if not expected.isfinite().all():
            raise Refusal(f"The output of {name} is not finite in {dtype}. Use dtype=float32.")
        _check_same(expected, replayed, dtype, f"the output of {name}")
        if (kind := repr(block) + repr((source.matrices(index), len(left)))) not in by_kind:
            by_kind[kind] = probe(block, call, hidden, with_folds)
        structures.append(by_kind[kind])
        return output

    logits = ends.run(tokens, watch)
    replayed = torch.stack([torch.cat(list(ends.logit_chunks(window))) for window in expected])
    _check_same(logits, replayed, dtype, "the logits")
    return structures


def _check_experts(block: nn.Module, hidden: Tensor, dtype: torch.dtype, prefix: str) -> None:
    """The experts were split into matrices; compare one with transformers' own code."""
    for name, experts in find_experts(block).items():
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(8, experts.hidden_size, generator=generator).to(hidden)
        _check_same(*experts.both_ways(x), dtype, f"{prefix}.{name}")


def _check_finite(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in parameters:
        if not (tensor.is_meta or is_finite(tensor)):
            raise Refusal(
                f"{name} holds a NaN or an infinity in {tensor.dtype}. "
                "Download the model again, or use dtype=float32 if it overflowed."
            )


def _check_same(own: Tensor, replayed: Tensor, dtype: torch.dtype, what: str) -> None:
    tolerance = max(1e-3, 8 * torch.finfo(dtype).eps)
    if own.shape == replayed.shape:
        own, replayed = own.float().nan_to_num(neginf=0), replayed.float().nan_to_num(neginf=0)
        if ((own - replayed).norm(dim=-1) <= tolerance * own.norm(dim=-1)).all():
            return
    raise cannot_quantize(f"Running it one block at a time does not reproduce {what}")
