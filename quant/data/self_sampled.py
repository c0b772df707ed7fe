"""Calibration text that the model writes itself, which needs no download."""

import time
from collections.abc import Iterator
from itertools import count as counter

import torch
from torch import Tensor

from quant.console import progress, size
from quant.data.windows import pack
from quant.errors import Refusal
from quant.source.model import Source
from quant.source.tokenizer import separator
from quant_eval.generation import decode
from quant_kernels.dense import linear

DOCUMENT = 128  # tokens: many short documents in a batch are far quicker than a few long ones
BATCH = 128
MAX_MINUTES = 20
_SHARE_OF_PEAK = 0.3  # of the matrix product's speed that batched decoding is taken to reach
_OTHERS = "Use dataset=c4, dataset=wikitext2, or your own text with dataset.path=FILE."


def check_feasible(source: Source, tokens: int, free_bytes: int) -> None:
    """Refuse a model that does not fit in `free_bytes`, or that would sample for too long."""
    runtime = source.runtime
    weights = sum(parameter.numel() for parameter in source.skeleton.parameters())
    cache = 2 * len(source.block_names) * source.width * DOCUMENT * BATCH
    needed = (weights + cache) * runtime.dtype.itemsize
    if needed > free_bytes:
        raise Refusal(
            f"dataset=self needs the whole model in memory, {size(needed)}, and there is "
            f"{size(max(free_bytes, 0))}. {_OTHERS}"
        )
    square = torch.ones(1024, 1024, dtype=runtime.dtype, device=runtime.device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        float(linear(square, square)[0, 0])
        seconds.append(time.perf_counter() - start)
    minutes = weights * tokens / 1024**3 * min(seconds) / _SHARE_OF_PEAK / 60
    if minutes > MAX_MINUTES:
        raise Refusal(f"dataset=self would sample for about {minutes:.0f} minutes here. {_OTHERS}")


def self_sampled_windows(source: Source, count: int, length: int, seed: int) -> Tensor:
    """Windows [count, length] of text sampled at temperature 1."""
    tokenizer, model = source.tokenizer, source.whole()
    start = separator(tokenizer)[-1] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    steps = min(DOCUMENT, length, (source.context or DOCUMENT) - 1)
    batch = min(BATCH, -(-count * length // steps))

    def documents() -> Iterator[list[int]]:
        for turn in counter():
            prompts = torch.full((batch, 1), start)
            tokens = decode(model, prompts, steps, temperature=1.0, seed=hash((seed, turn)) % 2**63)
            yield from torch.stack(list(progress(tokens, "Sampling text", steps)), dim=1).tolist()

    try:
        return pack(documents(), tokenizer, count, length)
    except FloatingPointError as error:
        raise Refusal(f"Cannot sample text: {error}. Try dtype=float32.") from error
