"""A conversation with a checkpoint, which keeps its KV cache from turn to turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quant.config import ChatConfig
from quant.data.chats import Chat, Message
from quant.data.templates import ChatTemplate
from quant.data.windows import check_tokens
from quant.errors import Refusal
from quant.evaluation import generation
from quant.utils.console import Fallbacks, command
from quant_eval.generation import continue_prompt, stepper

_PROBE = "SYSTEMTEXT"
_CHANNEL, _FINAL = "<|channel|>", "<|channel|>final<|message|>"


class PrefixCache:
    """A decoder that reads of each new prompt only what follows the prefix that it has cached.

    The cached text is not always a prefix of the next prompt: templates drop earlier reasoning,
    and a reply need not be tokenized as it was generated.
    """

    def __init__(self, decoder: Any, length: int) -> None:
        """No text may be longer than `length` tokens."""
        self.config, self.generation_config = decoder.config, decoder.generation_config
        self._step = stepper(decoder, length)
        self._cached: list[int] = []

    def stepper(self, length: int) -> Callable[[Tensor], Tensor]:
        """Start a text, as `quant_eval.generation.stepper` does, in the cache of the last one."""
        is_prompt = True

        def step(tokens: Tensor) -> Tensor:
            nonlocal is_prompt
            [ids], keep = tokens.tolist(), None
            if is_prompt:
                # The last token is read in any case, since its logits are not cached.
                keep, is_prompt = _common_prefix(self._cached, ids[:-1]), False
                del self._cached[keep:]
            logits = self._step(tokens[:, keep:], keep)
            self._cached += ids[keep:]  # only now, since Ctrl-C may have interrupted the step
            return logits

        return step


def _common_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


class Conversation:
    """The messages so far, and the model that answers them."""

    def __init__(self, config: ChatConfig) -> None:
        self._config, self._fallbacks = config, Fallbacks()
        self._model = model = generation.open_for_generation(config, self._fallbacks)
        self._template = ChatTemplate(model.tokenizer, date=None)
        self._check_template()
        self.context = min(config.context, model.context or config.context)
        self._decoder = generation.load_decoder(model, config, self._fallbacks, self.context)
        self._cache = PrefixCache(self._decoder, self.context)
        self._turns: list[dict[str, Any]] = []
        self.messages: list[Message] = []

    def _check_template(self) -> None:
        if not self._model.can_chat:
            other = command("generate", checkpoint=self._config.checkpoint, prompt="Once upon a")
            raise Refusal(
                "This model has no chat template, so it cannot chat. Take an instruct model, or "
                f"have this one continue a text with {other}."
            )
        probe = Chat([{"role": "user", "content": "Hello"}], system=_PROBE)
        if self._config.system and _PROBE not in self._template.render(probe):
            raise Refusal(
                "This model's chat template takes no system message. Leave system unset, and "
                "begin your first message with its text."
            )

    def reply(self, message: str, on_text: Callable[[str], None]) -> dict[str, Any]:
        """Answer a message, and give the turn's record. Ctrl-C ends the reply where it is.

        A message that is refused does not join the conversation.
        """
        config, tokenizer = self._config, self._model.tokenizer
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = self._template.encode(Chat(messages, system=config.system), reply=True)
        if (room := self.context - len(prompt)) < 1:
            can_grow = self.context != self._model.context
            raise Refusal(
                f"The context is full: with this message the conversation has {len(prompt):,} "
                f"tokens, and {self.context:,} must hold the reply too. Send /clear to start a "
                f"new one{', or run again with a larger context=' * can_grow}."
            )
        check_tokens(torch.tensor(prompt), self._model, "The conversation")
        pieces: list[str] = []

        def stream(text: str) -> None:
            pieces.append(text)
            on_text(text)

        count = min(config.max_new_tokens, room)
        sampling = config.model_dump(include={"temperature", "top_p"})
        sampling["seed"] = config.seed + len(self._turns)
        turn: dict[str, Any] = {"message": message, "prompt_tokens": len(prompt)}
        try:
            new = continue_prompt(
                self._cache, tokenizer, prompt, count, stream, chat=True, **sampling
            )
        except KeyboardInterrupt:
            turn |= {"token_ids": None, "tokens_per_second": None, "ended_by": "Ctrl-C"}
        else:
            is_full = new.ended_by == "length" and count == room
            turn |= {"token_ids": new.token_ids, "tokens_per_second": new.tokens_per_second}
            turn["ended_by"] = "context" if is_full else new.ended_by
            if new.ended_by == "length":
                generation.note_endless_turn(self._model, self._fallbacks)
        turn["text"] = "".join(pieces)
        self.messages = [*messages, {"role": "assistant", "content": _content(turn["text"])}]
        self._turns.append(turn)
        return turn

    def results(self) -> dict[str, Any]:
        """Every turn's record, those before a /clear too, and how the model was run."""
        how = generation.decoder_record(self._model, self._decoder, self._fallbacks)
        return {"turns": self._turns, "context": self.context} | how


def _content(reply: str) -> str:
    """A reply as a message. GPT-OSS's template refuses one with channels, so it gets the answer."""
    return (reply.partition(_FINAL)[2] if _CHANNEL in reply else reply).strip()
