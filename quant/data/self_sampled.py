"""Self-generated calibration: text sampled from the model, alone or in addition to a dataset."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from quant.data.windows import pack
from quant.errors import Refusal
from quant.model import LazyModel, ModelSpec
from quant.model.attention import grow_caches_in_place
from quant.model.tokenizer import leading_tokens, separator
from quant.utils.console import progress, size
from quant.utils.devices import product_speed
from quant_eval.generation import decode

DOCUMENT = 128  # tokens: many short documents in a batch are far quicker than a few long ones
BATCH = 128
PROMPT = 6  # tokens of the user's text that start a document, and so set its subject
MAX_MINUTES = 20
_SHARE_OF_PEAK = 0.3  # batched decoding is assumed to reach this share of a matmul's speed


def memory_needed(spec: ModelSpec) -> int:
    """Bytes for the whole model, and for a batch's KV cache and logits."""
    config = spec.skeleton.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    key_size = spec.hidden_size * key_heads / heads
    cache = 2 * len(spec.block_names) * key_size * DOCUMENT * BATCH
    logits = 8 * BATCH * spec.vocab_size  # sampling makes several copies in float32
    return int(spec.skeleton.num_parameters() + cache + logits) * spec.runtime.dtype.itemsize


def seconds_needed(spec: ModelSpec, tokens: int) -> float:
    """An estimate: each token costs a multiplication and an addition for each weight."""
    runtime = spec.runtime
    speed = product_speed(runtime.device, runtime.dtype, runtime.int16_products)
    return 2 * spec.skeleton.num_parameters() * tokens / (_SHARE_OF_PEAK * speed)


def obstacle(spec: ModelSpec, tokens: int, free_bytes: int) -> str | None:
    """Why the model cannot write that many tokens here, if it cannot."""
    needed = memory_needed(spec)
    if needed > free_bytes:
        free = size(max(free_bytes, 0))
        return f"needs the whole model in memory, {size(needed)}, and there is {free}"
    minutes = seconds_needed(spec, tokens) / 60
    if minutes > MAX_MINUTES:
        return f"would sample for about {minutes:.0f} minutes here"
    return None


def self_sampled_windows(lazy: LazyModel, given: Tensor, count: int, seed: int) -> Tensor:
    """Windows [count, length] of text sampled at temperature 1.

    Documents start with a few tokens from `given` [windows, length]. If it has no windows they
    start with BOS or EOS alone, which is no part of the document.
    """
    model, tokenizer, length = lazy.whole(fast=True), lazy.tokenizer, given.shape[1]
    if len(given):
        lead = torch.tensor(leading_tokens(tokenizer), dtype=torch.int64)
    elif tokenizer.bos_token_id is None:
        lead = torch.tensor(separator(tokenizer)[-1:])
    else:
        lead = torch.tensor([tokenizer.bos_token_id])
    document_length = min(DOCUMENT, max(length, 4), (lazy.context or DOCUMENT) - 1)
    prompt_length = min(PROMPT, document_length // 2, given.numel())
    spans = given.flatten().unfold(0, prompt_length, 1)  # every run of that many tokens
    steps = document_length - prompt_length
    grow_caches_in_place(model, len(lead) + document_length)
    batch = min(BATCH, math.ceil(count * length / document_length))
    generator = torch.Generator().manual_seed(seed)

    def documents() -> Iterator[list[int]]:
        while True:
            drawn = spans[torch.randint(len(spans), (batch,), generator=generator)]
            prompts = torch.cat([lead.expand(batch, -1), drawn], dim=1)
            batch_seed = int(torch.randint(2**62, (), generator=generator))
            tokens = decode(model, prompts, steps, temperature=1.0, seed=batch_seed)
            written = torch.stack(list(progress(tokens, "Sampling text", steps)), dim=1).cpu()
            kept = prompts if len(given) else drawn
            yield from torch.cat([kept, written], dim=1).tolist()

    try:
        return pack(documents(), tokenizer, count, length)
    except FloatingPointError as error:
        raise Refusal(f"Cannot sample text: {error}. Try dtype=float32.") from error
