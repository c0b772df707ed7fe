"""Generate text from a checkpoint: a run's samples, and the `generate` command."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from quant.blockwise import BatchStore, ModelEnds
from quant.config import CommonConfig, EvalConfig, GenerateConfig
from quant.data.chats import Chat
from quant.data.templates import ChatTemplate
from quant.data.windows import check_tokens
from quant.errors import Refusal
from quant.evaluation import native_decoder
from quant.formats import open_model
from quant.formats.gguf.store import note_decoded
from quant.memory import Budget, estimates, peak_resident_bytes, release, retry_on_oom
from quant.model import LazyModel, ModelSpec
from quant.model.adapters import with_adapter
from quant.model.tokenizer import encode
from quant.results import Sample
from quant.utils.console import Fallbacks, progress
from quant.utils.devices import Runtime
from quant_eval.generation import continue_prompt, end_of_turn_tokens, repetition

OFFLOADED_SAMPLE = 8  # tokens in a sample, if each token must read the whole model from the disk


def encode_prompt(model: ModelSpec, prompt: str, chat: bool = False) -> list[int]:
    """The prompt's tokens, which leave room for at least one more."""
    tokenizer = model.tokenizer
    prompt = prompt.encode("utf-8", "replace").decode()  # arguments may hold undecodable bytes
    if chat:
        turn = {"role": "user", "content": prompt}
        ids = ChatTemplate(tokenizer, date=None).encode(Chat([turn]), reply=True)
    else:
        ids = encode(tokenizer, prompt)
    if not ids and tokenizer.bos_token_id is None:
        raise Refusal("The prompt is empty, and this model has no BOS token to start from.")
    ids = ids or [tokenizer.bos_token_id]
    check_tokens(torch.tensor(ids), model, "The prompt")
    return ids


def _runnable(
    model: LazyModel,
    config: CommonConfig,
    fallbacks: Fallbacks,
    length: int,
    native: bool = True,
    head_bits: int | None = None,
) -> tuple[Any, bool]:
    """A model that generates up to `length` tokens, and whether it fits in memory.

    If it does not, it loads each block for each token.
    """
    release()
    budget, weights = Budget.measure(config, model.runtime), estimates.model_bytes(model)
    is_native = native and not native_decoder.obstacle(model)
    cache = native_decoder.kv_cache_bytes(model, length) if is_native else 0
    if is_native and budget.has_room_for_weights(weights + cache):
        return native_decoder.NativeModel(model, head_bits), True
    if budget.has_room_for_weights(weights):  # transformers' KV cache grows only with the text
        if is_native:
            fallbacks.add(
                "memory",
                f"A KV cache of {length:,} tokens does not fit, so transformers generates, "
                "which is slower. A lower max_new_tokens, or context in a chat, needs less.",
            )
        return model.whole(), True
    fallbacks.add("memory", "The model does not fit in memory, so it generates slowly, from disk.")

    def from_disk(index: int, *args: Any, **kwargs: Any) -> Any:
        return model.load_block(index)(*args, **kwargs)

    return model.without_blocks(from_disk), False


def _new_tokens(model: LazyModel, prompt: list[int], wanted: int, fallbacks: Fallbacks) -> int:
    if model.context is None or len(prompt) + wanted <= model.context + 1:
        return wanted
    fallbacks.add("length", f"Text ends at the model's context of {model.context:,} tokens.")
    return model.context + 1 - len(prompt)


def samples(
    model: LazyModel,
    reference: LazyModel | None,
    settings: EvalConfig,
    config: CommonConfig,
    fallbacks: Fallbacks,
) -> list[Sample]:
    """The greedy continuation of each prompt, scored."""
    if not settings.prompts:
        return []

    def work(runtime: Runtime) -> list[Sample]:
        found = list(_samples(model.on(runtime), settings, config, fallbacks))
        if reference:
            release()
            in_own_type = replace(runtime, dtype=reference.runtime.dtype)
            _add_first_differences(found, reference.on(in_own_type))
        return found

    return retry_on_oom(work, model.runtime, sys.maxsize, "Sampling", fallbacks)


def _samples(
    model: LazyModel, settings: EvalConfig, config: CommonConfig, fallbacks: Fallbacks
) -> Iterator[Sample]:
    prompts, count, chat = settings.prompts, settings.max_new_tokens, settings.chat
    longest = max(len(encode_prompt(model, prompt, chat)) for prompt in prompts)
    runnable, is_resident = _runnable(model, config, fallbacks, longest + count)
    if not is_resident:
        prompts, count = prompts[:1], min(count, OFFLOADED_SAMPLE)
        fallbacks.add("samples", f"There is one sample only, of {count} tokens.")
    for prompt in progress(prompts, "Samples"):
        ids = encode_prompt(model, prompt, chat)
        allowed = _new_tokens(model, ids, count, fallbacks)
        result = continue_prompt(runnable, model.tokenizer, ids, allowed, chat=chat)
        repeats, stops = repetition(result.token_ids), result.ended_by == "stop token"
        yield Sample(prompt=prompt, chat=chat, repetition=repeats, stops=stops, **asdict(result))


@torch.no_grad()
def _add_first_differences(found: list[Sample], reference: LazyModel) -> None:
    """How many tokens of each sample the reference would have written too; None is all of them.

    Up to there its text is the same, so one pass over the sample shows it, a block at a time.
    """
    device, ends = reference.runtime.device, ModelEnds(reference, "front")
    found = [sample for sample in found if sample.token_ids]
    texts = [encode_prompt(reference, s.prompt, s.chat) + s.token_ids[:-1] for s in found]
    activations = [
        ends.embed(torch.tensor([t]), BatchStore(device, device, reference.folder)) for t in texts
    ]
    del ends
    for index in range(len(reference.block_names)):
        block = reference.block(index)
        for each in activations:
            each.advance(block, index)
    ends = ModelEnds(reference, "back")
    for sample, each in zip(found, activations, strict=True):
        own = sample.token_ids
        chunks = ends.logit_chunks(each.hidden[0][0, -len(own) :])
        theirs = torch.cat([logits.argmax(-1) for logits in chunks])
        pairs = enumerate(zip(own, theirs.tolist(), strict=True))
        sample.first_difference = next((n for n, (a, b) in pairs if a != b), None)


def open_for_generation(config: GenerateConfig, fallbacks: Fallbacks) -> LazyModel:
    """The model that `generate` or `chat` names, with no weights read yet."""
    location = config.pinned(config.checkpoint)
    model = open_model(location, config.device, config.dtype, config.backend)
    note_decoded(model, fallbacks)
    return with_adapter(model, config.adapter, fallbacks)


def load_decoder(
    model: LazyModel, config: GenerateConfig, fallbacks: Fallbacks, length: int
) -> Any:
    """The native decoder or the transformers model, for a text of up to `length` tokens."""
    return _runnable(model, config, fallbacks, length, config.lean, config.head_bits)[0]


def note_endless_turn(model: LazyModel, fallbacks: Fallbacks) -> None:
    """Explain a reply that has not ended, if the chat template may be the cause."""
    if not end_of_turn_tokens(model.tokenizer):
        note = "The chat template ends a turn with no special token, so the reply may run past it."
        fallbacks.add("chat", note)


def decoder_record(model: LazyModel, decoder: Any, fallbacks: Fallbacks) -> dict[str, Any]:
    """How the text was generated, for a command's results."""
    is_native = isinstance(decoder, native_decoder.NativeModel)
    return model.backend_record | {
        "decoder": "lean" if is_native else "transformers",
        "head_rounded_to_bits": decoder.rounded_head if is_native else None,
        "peak_memory_bytes": peak_resident_bytes(),
        "fallbacks": fallbacks.records,
    }


def generate_from_checkpoint(
    config: GenerateConfig, on_text: Callable[[str], None]
) -> dict[str, Any]:
    fallbacks = Fallbacks()
    model = open_for_generation(config, fallbacks)
    ids = encode_prompt(model, config.prompt, config.chat)
    count = _new_tokens(model, ids, config.max_new_tokens, fallbacks)
    decoder = load_decoder(model, config, fallbacks, len(ids) + count)
    options = config.model_dump(include={"chat", "temperature", "top_p", "seed"})
    result = continue_prompt(decoder, model.tokenizer, ids, count, on_text, **options)
    if config.chat and result.ended_by == "length":
        note_endless_turn(model, fallbacks)
    return asdict(result) | decoder_record(model, decoder, fallbacks)
