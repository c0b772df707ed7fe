"""The tokenizer, the BOS token, the stop tokens and the chat template."""

from jinja2 import TemplateError

from quant.diagnosis.chart import Chart
from quant.errors import Refusal
from quant.formats.gguf.vocabulary import PROBE
from quant.source.outline import Outline
from quant.source.tokenizer import Tokenizer, encode, leading_tokens
from quant_eval.generation import stop_tokens

_CHAT = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]
_COPY = "Copy the original model's tokenizer files, or add reference=MODEL and repair=FOLDER."


def _rendered(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
    except (TemplateError, ValueError, TypeError) as error:
        return f"an error: {error}"


def check_text(model: Outline, reference: Outline | None, chart: Chart) -> bool:
    """Whether anything is wrong. The reference's own files are the mend."""
    count = len(chart.findings)
    try:
        _against(model, reference, chart) if reference else _alone(model, chart)
    except Refusal as refusal:
        chart.add("tokenizer", None, str(refusal), None if reference else _COPY)
    return len(chart.findings) > count


def _against(model: Outline, reference: Outline, chart: Chart) -> None:
    ours, theirs = model.tokenizer, reference.tokenizer
    ids = [encode(tokenizer, PROBE, special=False) for tokenizer in (ours, theirs)]
    vocabulary = ours.get_vocab()
    moved = [token for token, n in theirs.get_vocab().items() if vocabulary.get(token) != n]
    if ids[0] != ids[1] or moved:
        evidence = (
            f"Probe text becomes {ids[0][:6]}… here and {ids[1][:6]}… in the reference, and "
            f"{len(moved):,} of its tokens have another id or none."
        )
        chart.add("tokenizer", None, evidence)
        return
    starts = [(leading_tokens(tokenizer), tokenizer.bos_token_id) for tokenizer in (ours, theirs)]
    if starts[0] != starts[1]:
        evidence = "Texts start with {} and BOS is {}; in the reference, with {} and {}."
        chart.add("bos", None, evidence.format(*starts[0], *starts[1]))
    own, wanted = (stop_tokens(each.skeleton, each.tokenizer) for each in (model, reference))
    if set(wanted) - set(own) or set(own) - {*wanted, *ours.added_tokens_decoder}:
        chart.add(
            "stop_token", None, f"Text stops at the tokens {own}, and the reference's at {wanted}."
        )
    if (chat := _rendered(ours)) != _rendered(theirs):
        chart.add(
            "chat_template",
            None,
            f"A chat becomes {chat!r}; in the reference, {_rendered(theirs)!r}.",
        )


def _alone(model: Outline, chart: Chart) -> None:
    """Where the files contradict one another."""
    tokenizer, config = model.tokenizer, model.skeleton.config.get_text_config()
    if not 0.5 * model.vocabulary <= tokenizer.vocab_size <= model.vocabulary:
        evidence = (
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model "
            f"{model.vocabulary:,}."
        )
        chart.add("tokenizer", None, evidence, _COPY)
        return
    stated, starts = getattr(config, "bos_token_id", None), leading_tokens(tokenizer)
    if starts and stated is not None and starts != [stated]:
        chart.add(
            "bos",
            None,
            f"Texts start with token {starts[0]}, but config.json says {stated}.",
            _COPY,
        )
    stops, chat = stop_tokens(model.skeleton, tokenizer), _rendered(tokenizer)
    if strays := [stop for stop in stops if not 0 <= stop < model.vocabulary]:
        chart.add(
            "stop_token", None, f"The stop token {strays[0]} is outside the vocabulary.", _COPY
        )
    if chat is not None and "ANSWER" not in chat:
        chart.add("chat_template", None, f"A chat becomes {chat!r}, without its messages.", _COPY)
    elif chat is not None:
        ending = encode(tokenizer, chat.partition("ANSWER")[2], special=False)
        marks = [n for n in ending if n in tokenizer.added_tokens_decoder]
        if marks and not set(ending) & set(stops):
            text = tokenizer.convert_ids_to_tokens(marks[0])
            evidence = f"A reply ends with {text!r}, which is not among the stop tokens {stops}."
            chart.add(
                "stop_token",
                None,
                evidence,
                f"Add {marks[0]} to eos_token_id in generation_config.json.",
            )
