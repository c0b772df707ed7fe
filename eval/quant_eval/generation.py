"""Continue a prompt until one of the model's stop tokens."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import TopPLogitsWarper
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from quant_kernels.decoder import CachedStep
from quant_kernels.logits import draw

Ending = Literal["stop token", "length", "NaN logits"]

_BROKEN = "\ufffd"  # what a part of a character is decoded as: one may span several tokens
_REPLY = "REPLYTEXT"
_TURNS = [
    {"role": "user", "content": "FIRSTTEXT"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": "SECONDTEXT"},
]


@dataclass(frozen=True)
class Continuation:
    text: str
    token_ids: list[int]  # the new tokens, with the stop token if one came
    tokens_per_second: float | None  # after the first token, which pays for the prompt
    ended_by: Ending
    prompt_tokens_per_second: float | None = None


def repetition(tokens: list[int]) -> float:
    """The share of a text's trigrams that repeat an earlier one."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def stop_tokens(model: Any, tokenizer: Any = None) -> list[int]:
    """Every end-of-text id in the generation config, the config or the tokenizer."""
    holders = (model.generation_config, model.config, model.config.get_text_config(), tokenizer)
    found: list[Any] = []
    for holder in holders:
        ids = getattr(holder, "eos_token_id", None)
        found += ids if isinstance(ids, list | tuple) else [ids]
    return [token for token in dict.fromkeys(found) if token is not None]


def end_of_turn_tokens(tokenizer: Any) -> list[int]:
    """The special token with which the chat template ends the model's turn, as a list of one id.

    A fine-tune often keeps its base model's EOS, so `stop_tokens` may lack it. Where a template
    writes nothing after the last reply, as GLM's does, it is the token that opens the next turn.
    The list is empty if there is no template, or if plain text ends a turn.
    """
    if not getattr(tokenizer, "chat_template", None):
        return []
    added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
    last, earlier = (_after_reply(tokenizer, turns) for turns in (_TURNS[:2], _TURNS))
    marks, rest = [], last or earlier
    while found := [text for text in added if rest.startswith(text)]:
        marks.append(max(found, key=len))
        rest = rest.removeprefix(marks[-1])
    # Of several that close every reply, the first may close only a part of it.
    is_closed_alike = last and not rest and earlier.startswith(last)
    return [added[mark] for mark in (marks[-1:] if is_closed_alike else marks[:1])]


def _after_reply(tokenizer: Any, turns: list[dict[str, Any]]) -> str:
    """What the template writes after the reply. Some take a message's content only as parts."""
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for chat in (turns, in_parts):
        with suppress(TemplateError, TypeError, ValueError):
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            if _REPLY in text:
                return text.partition(_REPLY)[2].strip()
    return ""


def stepper(model: Any, length: int) -> CachedStep:
    """Start texts of up to `length` tokens. A model may bring its own `stepper`.

    The function takes their next tokens [batch, count], and gives the float32 logits
    [batch, vocabulary] that follow. A model with no KV cache reads the whole text each time.
    """
    if hasattr(model, "stepper"):
        return model.stepper(length)
    device = model.get_input_embeddings().weight.device  # `model.device` may be an unloaded block's
    state: dict[str, Any] = {}
    text: list[Tensor] = []  # in the parts in which it came

    def step(tokens: Tensor, keep: int | None = None) -> Tensor:
        cache = state.pop("cache", None)  # so that a step that is interrupted leaves none
        if keep is not None and text:
            whole = torch.cat(text, dim=1)
            text[:] = [whole[:, :keep]]
            cache = _cropped(cache, whole.shape[1] - keep) if keep else None
        text.append(tokens.to(device))
        if cache is None:
            output = model(torch.cat(text, dim=1), use_cache=True, logits_to_keep=1)
        else:
            output = model(text[-1], use_cache=True, logits_to_keep=1, cache=cache)
        state["cache"] = output.get("cache")
        return output.logits[:, -1].float()

    return step


def _cropped(cache: Any, count: int) -> Any:
    """The cache without its last `count` tokens; None if it no longer holds what came before them.

    A recurrent state never does, and a sliding window does until it is full.
    """
    if not count:
        return cache
    if type(cache) is not DynamicCache:
        return None
    for layer in cache.layers:
        is_sliding = type(layer) is DynamicSlidingWindowLayer
        has_room = is_sliding and layer.get_seq_length() < layer.sliding_window
        if not (has_room or type(layer) is DynamicLayer):
            return None
    cache.crop(-count)
    return cache


@torch.no_grad()
def decode(
    model: Any,
    prompts: Tensor,
    count: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[Tensor]:
    """Up to `count` next tokens [batch] for `prompts` [batch, length], one step at a time.

    Unlike transformers' `generate`, this applies none of the penalties that a model's generation
    config may hold, which would hide the damage that a sample is there to show.
    """
    step = stepper(model, prompts.shape[1] + count)
    tokens = prompts
    generator = None  # it must be on the logits' device
    for _ in range(count):
        logits = step(tokens)
        generator = generator or torch.Generator(logits.device).manual_seed(seed)
        if logits.amax().isnan():  # a NaN is the largest
            raise FloatingPointError("the model's logits are NaN")
        new = _sample(logits, temperature, top_p, generator) if temperature else logits.argmax(-1)
        yield new
        tokens = new[:, None]


def _sample(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """A token [batch] for each row of logits [batch, vocabulary]."""
    temperature = max(temperature, 1e-6)
    if top_p < 1:
        logits, temperature = (logits - logits.amax(-1, keepdim=True)) / temperature, 1.0
        logits = TopPLogitsWarper(top_p)(None, logits)
    shares = 1 - torch.rand(len(logits), generator=generator, device=logits.device)
    return draw(logits, shares, temperature)


def continue_prompt(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    count: int,
    on_text: Callable[[str], None] | None = None,
    *,
    chat: bool = False,
    **sampling: Any,
) -> Continuation:
    """Add up to `count` tokens to `prompt`. `on_text` gets each new piece of text as it comes.

    The text also stops at the end of a turn if the prompt is a `chat`, or holds such an end.
    """
    stops = stop_tokens(model, tokenizer)
    stops += [token for token in end_of_turn_tokens(tokenizer) if chat or token in prompt]
    # Some tokenizers drop a text's leading space, so new tokens are decoded behind the prompt's
    # last. `DecodeStream` would not serve here: it takes only Rust tokenizers.
    to_text = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    lead = [] if _BROKEN in to_text(prompt[-1:]) else prompt[-1:]
    lead_length = len(to_text(lead))
    new: list[int] = []
    times: list[float] = []  # at which each new token came
    text = ""
    shown = 0  # characters that `on_text` has had
    ended_by: Ending = "length"
    start = time.perf_counter()
    try:
        for chosen in decode(model, torch.tensor([prompt]), count, **sampling):
            new.append(int(chosen))
            times.append(time.perf_counter())
            if new[-1] in stops:
                ended_by = "stop token"
                break
            text = to_text(lead + new)[lead_length:]
            if on_text and not text.endswith(_BROKEN):
                on_text(text[shown:])
                shown = len(text)
    except FloatingPointError:
        ended_by = "NaN logits"
    if on_text:
        on_text(text[shown:])
    speed = (len(new) - 1) / (times[-1] - times[0]) if len(new) > 1 else None
    prompt_speed = len(prompt) / (times[0] - start) if new else None
    return Continuation(text, new, speed, ended_by, prompt_speed)
