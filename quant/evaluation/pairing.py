"""What a checkpoint and its reference must share, so that their predictions can be compared."""

from quant.errors import Refusal
from quant.formats.gguf.lone import lone_files
from quant.model import ModelSpec
from quant.utils.console import Fallbacks

_MOST_RENAMED = (
    0.01  # the share of tokens: fine-tunes and converters give a few a text of their own
)


def is_lone(*models: ModelSpec | None) -> bool:
    """Whether any of them has its config and its tokenizer from a GGUF file's metadata."""
    return any(lone_files(model.folder) for model in models if model)


def moved_tokens(model: ModelSpec, reference: ModelSpec) -> list[str]:
    """The reference's tokens whose ids mean something else to `model`, where both have a row.

    GGUF spells an added token with spaces where SentencePiece has its mark.
    """
    rows = min(model.vocab_size, reference.vocab_size)
    own = {token: text.replace("▁", " ") for text, token in model.tokenizer.get_vocab().items()}
    wanted = reference.tokenizer.get_vocab().items()
    return [text for text, n in wanted if n < rows and own.get(n) != text.replace("▁", " ")]


def check_same_tokens(model: ModelSpec, reference: ModelSpec, fallbacks: Fallbacks) -> None:
    """Refuse a reference with other tokens. A GGUF file may lack an embedding's padding."""
    rows, most = sorted([model.vocab_size, reference.vocab_size])
    sizes = f"The reference has {reference.vocab_size} tokens and the checkpoint {model.vocab_size}"
    remedy = "Name the model that the checkpoint was made from."
    if not is_lone(model, reference):
        if rows != most:
            raise Refusal(f"{sizes}. {remedy}")
        return
    if len(moved := moved_tokens(model, reference)) > _MOST_RENAMED * rows:
        raise Refusal(f"{len(moved):,} of the reference's tokens have other ids here. {remedy}")
    if rows != most:
        if max(len(model.tokenizer), len(reference.tokenizer)) > (1 + _MOST_RENAMED) * rows:
            raise Refusal(f"{sizes}. {remedy}")
        fallbacks.add("eval", f"{sizes}. The rest is padding, and is left out of both.")
