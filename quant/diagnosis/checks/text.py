"""Check the tokenizer, the BOS token, the stop tokens and the chat template."""

from jinja2 import TemplateError

from quant.diagnosis.findings import Findings, Remedy
from quant.errors import Refusal
from quant.formats.tokenizer_checks import PROBE
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, encode, leading_tokens
from quant_eval.generation import stop_tokens

TEXT_KINDS = ("tokenizer", "bos", "stop_token", "chat_template")
_CHAT = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]


def check_text(model: ModelSpec, reference: ModelSpec | None, findings: Findings) -> None:
    """With a reference every fault counts as repaired, since the copy gets that model's files."""
    try:
        tokenizer = model.tokenizer
    except Refusal as refusal:
        findings.add("tokenizer", None, str(refusal), Remedy.COPY_TOKENIZER, bool(reference))
        return
    if reference:
        _check_against(model, reference, findings)
    elif not 0.5 * model.vocab_size <= tokenizer.vocab_size <= model.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, and the model {model.vocab_size:,}"
        findings.add("tokenizer", None, f"The tokenizer has {sizes}.", Remedy.COPY_TOKENIZER)
    else:
        check_agreement(model, findings)


def _check_against(model: ModelSpec, reference: ModelSpec, findings: Findings) -> None:
    own, wanted = model.tokenizer, reference.tokenizer
    own_ids = encode(own, PROBE, special=False)
    wanted_ids = encode(wanted, PROBE, special=False)
    vocabulary = own.get_vocab()
    moved = sum(vocabulary.get(text) != token for text, token in wanted.get_vocab().items())
    if own_ids != wanted_ids or moved:
        evidence = (
            f"Probe text becomes {own_ids[:6]}… here and {wanted_ids[:6]}… in the reference, and "
            f"{moved:,} of its tokens have another id or none."
        )
        findings.add("tokenizer", None, evidence, repaired=True)
        return

    if (leading_tokens(own), own.bos_token_id) != (leading_tokens(wanted), wanted.bos_token_id):
        evidence = (
            f"Texts start with {leading_tokens(own)} and BOS is {own.bos_token_id}; "
            f"in the reference, with {leading_tokens(wanted)} and {wanted.bos_token_id}."
        )
        findings.add("bos", None, evidence, repaired=True)

    own_stops = stop_tokens(model.skeleton, own)
    wanted_stops = stop_tokens(reference.skeleton, wanted)
    lost = set(wanted_stops) - set(own_stops)
    stray = set(own_stops) - set(wanted_stops) - set(own.added_tokens_decoder)
    if lost or stray:
        evidence = f"Text stops at the tokens {own_stops}, and the reference's at {wanted_stops}."
        findings.add("stop_token", None, evidence, repaired=True)

    if rendered(own) != rendered(wanted):
        evidence = f"A chat becomes {rendered(own)!r}; in the reference, {rendered(wanted)!r}."
        findings.add("chat_template", None, evidence, repaired=True)


def check_agreement(model: ModelSpec, findings: Findings) -> None:
    """Look for files that contradict one another."""
    tokenizer = model.tokenizer
    stated_bos = getattr(model.skeleton.config.get_text_config(), "bos_token_id", None)
    leading = leading_tokens(tokenizer)
    if leading and stated_bos is not None and leading != [stated_bos]:
        evidence = f"Texts start with token {leading[0]}, but config.json says {stated_bos}."
        findings.add("bos", None, evidence, Remedy.COPY_TOKENIZER)

    stops = stop_tokens(model.skeleton, tokenizer)
    if strays := [stop for stop in stops if not 0 <= stop < model.vocab_size]:
        evidence = f"The stop token {strays[0]} is outside the vocabulary."
        findings.add("stop_token", None, evidence, Remedy.COPY_TOKENIZER)

    chat = rendered(tokenizer)
    if chat is None:
        return
    if "ANSWER" not in chat:
        evidence = f"A chat becomes {chat!r}, without its messages."
        findings.add("chat_template", None, evidence, Remedy.COPY_TOKENIZER)
        return
    ending = encode(tokenizer, chat.partition("ANSWER")[2], special=False)
    special = [token for token in ending if token in tokenizer.added_tokens_decoder]
    if special and set(ending).isdisjoint(stops):
        text = tokenizer.convert_ids_to_tokens(special[0])
        evidence = f"A reply ends with {text!r}, which is not among the stop tokens {stops}."
        findings.add("stop_token", None, evidence, Remedy.ADD_STOP_TOKEN).detail = special[0]


def rendered(tokenizer: Tokenizer) -> str | None:
    """A short chat as the template writes it, or its error; None if there is no template."""
    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
    except (TemplateError, ValueError, TypeError) as error:
        return f"an error: {error}"
