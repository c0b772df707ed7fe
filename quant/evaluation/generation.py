"""Text from a model folder: a run's samples, and the `generate` command."""

import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from quant.blockwise.activations import BatchStore
from quant.blockwise.replay import ModelEnds
from quant.config import CommonConfig, EvalConfig, GenerateConfig
from quant.data.chats import Chat
from quant.data.templates import ChatTemplate
from quant.data.windows import check_tokens
from quant.errors import Refusal
from quant.evaluation import native_decoder
from quant.formats import open_model
from quant.memory import estimates
from quant.memory.allocator import peak_resident_bytes, release
from quant.memory.budget import Budget
from quant.memory.oom import retry_on_oom
from quant.model.lazy import LazyModel
from quant.model.spec import ModelSpec
from quant.model.tokenizer import encode
from quant.utils.console import Fallbacks, progress
from quant.utils.devices import Runtime
from quant_eval.generation import continue_prompt, end_of_turn_tokens, repetition

STREAMED_SAMPLE = 8  # tokens in a sample, when each token must read the whole model from the disk


def encode_prompt(source: ModelSpec, prompt: str, chat: bool = False) -> list[int]:
    """The prompt's tokens, which leave room for at least one more."""
    tokenizer = source.tokenizer
    prompt = prompt.encode("utf-8", "replace").decode()  # arguments may hold undecodable bytes
    if chat:
        turn = {"role": "user", "content": prompt}
        ids = ChatTemplate(tokenizer, date=None).encode(Chat([turn]), reply=True)
    else:
        ids = encode(tokenizer, prompt)
    if not ids and tokenizer.bos_token_id is None:
        raise Refusal("The prompt is empty, and this model has no BOS token to start from.")
    ids = ids or [tokenizer.bos_token_id]
    check_tokens(torch.tensor(ids), source, "The prompt")
    return ids


def _runnable(
    source: LazyModel,
    config: CommonConfig,
    fallbacks: Fallbacks,
    length: int,
    native: bool = True,
    head_bits: int | None = None,
) -> tuple[Any, bool]:
    """The model for texts of `length` tokens, and whether it fits in memory.

    If not, it loads each block for each token.
    """
    release()
    budget = Budget.measure(config, source.runtime)
    weights = estimates.model_bytes(source)
    is_lean = native and not native_decoder.obstacle(source)
    if is_lean and budget.hold(weights + native_decoder.cache_bytes(source, length), 1):
        return native_decoder.LeanModel(source, head_bits), True
    if budget.hold(weights, 1):  # transformers' cache grows only as far as the text does
        return source.whole(), True
    fallbacks.add(
        "memory", "The model does not fit in memory, so it generates slowly, from the disk."
    )

    def from_disk(index: int, *args: Any, **kwargs: Any) -> Any:
        return source.load_block(index)(*args, **kwargs)

    return source.without_blocks(from_disk), False


def _room(source: LazyModel, prompt: list[int], wanted: int, fallbacks: Fallbacks) -> int:
    if source.context is None or len(prompt) + wanted <= source.context + 1:
        return wanted
    fallbacks.add("length", f"Text ends at the model's context of {source.context:,} tokens.")
    return source.context + 1 - len(prompt)


def samples(
    source: LazyModel,
    reference: LazyModel | None,
    settings: EvalConfig,
    config: CommonConfig,
    fallbacks: Fallbacks,
) -> list[dict[str, Any]]:
    """The likeliest continuation of each prompt, scored."""
    if not settings.prompts:
        return []

    def work(runtime: Runtime) -> list[dict[str, Any]]:
        found = _samples(source.on(runtime), settings, config, fallbacks)
        if reference:
            release()
            in_own_type = replace(runtime, dtype=reference.runtime.dtype)
            _add_first_differences(found, reference.on(in_own_type))
        return found

    return retry_on_oom(work, source.runtime, sys.maxsize, "Sampling", fallbacks)


def _samples(
    source: LazyModel, settings: EvalConfig, config: CommonConfig, fallbacks: Fallbacks
) -> list[dict[str, Any]]:
    prompts, count = settings.prompts, settings.max_new_tokens
    longest = max(len(encode_prompt(source, prompt, settings.chat)) for prompt in prompts)
    model, resident = _runnable(source, config, fallbacks, longest + count)
    if not resident:
        prompts, count = prompts[:1], min(count, STREAMED_SAMPLE)
        fallbacks.add("samples", f"There is one sample only, of {count} tokens.")
    found = []
    for prompt in progress(prompts, "Samples"):
        ids = encode_prompt(source, prompt, settings.chat)
        room = _room(source, ids, count, fallbacks)
        result = continue_prompt(model, source.tokenizer, ids, room, chat=settings.chat)
        scores = {
            "repetition": repetition(result.token_ids),
            "stops": result.ended_by == "stop token",
        }
        found.append({"prompt": prompt, "chat": settings.chat, **asdict(result), **scores})
    return found


@torch.no_grad()
def _add_first_differences(found: list[dict[str, Any]], reference: LazyModel) -> None:
    """How many tokens of each sample the reference would have written too; None is all of them.

    Up to there its text is the same, so one pass over the sample shows it, a block at a time.
    """
    device, shell = reference.runtime.device, ModelEnds(reference, "front")
    found = [sample for sample in found if sample["token_ids"]]
    texts = [encode_prompt(reference, s["prompt"], s["chat"]) + s["token_ids"][:-1] for s in found]
    streams = [
        shell.embed(torch.tensor([t]), BatchStore(device, device, reference.folder)) for t in texts
    ]
    del shell
    for index in range(len(reference.block_names)):
        block = reference.block(index)
        for stream in streams:
            stream.advance(block, index)
    shell = ModelEnds(reference, "back")
    for sample, stream in zip(found, streams, strict=True):
        own = sample["token_ids"]
        theirs = torch.cat([x.argmax(-1) for x in shell.logits(stream.hidden[0][0, -len(own) :])])
        pairs = enumerate(zip(own, theirs.tolist(), strict=True))
        sample["first_difference"] = next((n for n, (a, b) in pairs if a != b), None)


def generate_from_checkpoint(
    config: GenerateConfig, on_text: Callable[[str], None]
) -> dict[str, Any]:
    fallbacks = Fallbacks()
    source = open_model(
        config.pinned(config.checkpoint), config.device, config.dtype, config.backend
    )
    ids = encode_prompt(source, config.prompt, config.chat)
    count = _room(source, ids, config.max_new_tokens, fallbacks)
    model, _ = _runnable(source, config, fallbacks, len(ids) + count, config.lean, config.head_bits)
    options = config.model_dump(include={"chat", "temperature", "top_p", "seed"})
    result = continue_prompt(model, source.tokenizer, ids, count, on_text, **options)
    if config.chat and result.ended_by == "length" and not end_of_turn_tokens(source.tokenizer):
        note = "The chat template ends a turn with no special token, so the reply may run past it."
        fallbacks.add("chat", note)
    is_lean = isinstance(model, native_decoder.LeanModel)
    how = {
        "decoder": "lean" if is_lean else "transformers",
        "head_rounded_to_bits": model.rounded_head if is_lean else None,
        "peak_memory_bytes": peak_resident_bytes(),
    }
    return asdict(result) | source.backend_record | how | {"fallbacks": fallbacks.records}
