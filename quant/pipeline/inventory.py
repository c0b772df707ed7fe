"""Saying what of a source will not reach the checkpoint as it is, or will not be quantized."""

import re

from quant.errors import some
from quant.formats.side_files import folder_notes, side_files
from quant.model import LazyModel
from quant.model.tokenizer import repaired_files
from quant.utils.console import Fallbacks


def take_inventory(source: LazyModel, fallbacks: Fallbacks) -> None:
    weights, tokenizer, add = source.weights, source.tokenizer, fallbacks.add
    model_class = type(source.skeleton).__name__
    if weights.unused:
        reason = f"transformers' {model_class} has no place for {some(weights.unused)}"
        add("tensors", f"{reason}: they are neither run nor saved.")
    if weights.untied:
        add("tensors", "The config ties tensors that differ; both are kept, untied.")
    if source.added_biases:
        caveat = f"quant.load reads them, but transformers' own {model_class} leaves biases out."
        add("tensors", f"{some(source.added_biases, 2)} are run and saved. {caveat}")
    if source.towers:
        add("float", f"Only the language model is quantized, not {some(source.towers)}.")
    odd = [
        re.sub(r"\.\d+\.", ".*.", name)
        for name, tensor in weights.expected.items()
        if not source.in_block(name, None)
        and tensor.numel() >= source.hidden_size**2
        and name.removesuffix(".weight") not in source.shapes
    ]
    if odd:
        add("float", f"{some(dict.fromkeys(odd))} are no plain matrices, and stay in float.")
    if len(tokenizer) > source.vocab_size:
        strays = tokenizer.convert_ids_to_tokens(list(range(source.vocab_size, len(tokenizer))))
        listed = some(map(repr, strays))
        add("tokenizer", f"The model has no embeddings for {listed}: keep them out of text.")
    if repaired := repaired_files(source.folder):
        repair = "an old class name or empty special tokens are repaired"
        add("tokenizer", f"{some(repaired)}: {repair}, here and in the checkpoint.")
    for kind, message in folder_notes(source):
        add(kind, message)
    if left := side_files(source)[1]:
        add("files", f"{some(left)} will not be copied to the checkpoint.")
