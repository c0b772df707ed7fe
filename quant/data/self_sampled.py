"""Calibration text that the model writes itself: all of it, or more beside the user's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quant.console import progress, size
from quant.data.windows import pack
from quant.devices import product_speed
from quant.errors import Refusal
from quant.source.model import Source
from quant.source.outline import Outline
from quant.source.tokenizer import leading_tokens, separator
from quant_eval.generation import decode

DOCUMENT = 128  # tokens: many short documents in a batch are far quicker than a few long ones
BATCH = 128
PROMPT = 6  # tokens of the user's text that open a document, and so set its subject
MAX_MINUTES = 20
_SHARE_OF_PEAK = 0.3  # of the matrix product's speed that batched decoding is taken to reach


def memory_needed(source: Outline) -> int:
    """The whole model, and a batch's keys and values."""
    weights = sum(parameter.numel() for parameter in source.skeleton.parameters())
    config = source.skeleton.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    cache = 2 * len(source.block_names) * source.width * shared * DOCUMENT * BATCH
    return int(weights + cache + 8 * BATCH * source.vocabulary) * source.runtime.dtype.itemsize


def seconds_needed(source: Outline, tokens: int) -> float:
    weights = sum(parameter.numel() for parameter in source.skeleton.parameters())
    runtime = source.runtime
    return 2 * weights * tokens / product_speed(runtime.device, runtime.dtype) / _SHARE_OF_PEAK


def obstacle(source: Outline, tokens: int, free_bytes: int) -> str | None:
    """Why the model cannot write that many tokens here, if it cannot."""
    if (needed := memory_needed(source)) > free_bytes:
        return (
            f"needs the whole model in memory, {size(needed)}, and there is "
            f"{size(max(free_bytes, 0))}"
        )
    minutes = seconds_needed(source, tokens) / 60
    return f"would sample for about {minutes:.0f} minutes here" if minutes > MAX_MINUTES else None


def self_sampled_windows(source: Source, given: Tensor, count: int, seed: int) -> Tensor:
    """Windows [count, length] of text sampled at temperature 1.

    Documents open with a few tokens from `given` [windows, length], if it has any.
    """
    tokenizer, model, length = source.tokenizer, source.whole(fast=True), given.shape[1]
    start = separator(tokenizer)[-1] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    lead = torch.tensor(leading_tokens(tokenizer) if len(given) else [start], dtype=torch.int64)
    longest = min(DOCUMENT, max(length, 4), (source.context or DOCUMENT) - 1)
    snippets = given.flatten().unfold(0, min(PROMPT, longest // 2, given.numel()), 1)
    steps = longest - snippets.shape[1]
    batch = min(BATCH, -(-count * length // longest))
    generator = torch.Generator().manual_seed(seed)

    def documents() -> Iterator[list[int]]:
        while True:
            drawn = snippets[torch.randint(len(snippets), (batch,), generator=generator)]
            prompts = torch.cat([lead.expand(batch, -1), drawn], dim=1)
            turn = int(torch.randint(2**62, (), generator=generator))
            tokens = decode(model, prompts, steps, temperature=1.0, seed=turn)
            written = torch.stack(list(progress(tokens, "Sampling text", steps)), dim=1).cpu()
            yield from torch.cat([prompts if len(given) else drawn, written], dim=1).tolist()

    try:
        return pack(documents(), tokenizer, count, length)
    except FloatingPointError as error:
        raise Refusal(f"Cannot sample text: {error}. Try dtype=float32.") from error
