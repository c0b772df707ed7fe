"""Saying what of a source will not reach the checkpoint as it is, or will not be quantized."""

import re

from quant.errors import some
from quant.formats.side_files import folder_notes, side_files
from quant.model.lazy import LazyModel
from quant.model.tokenizer import repaired_files
from quant.utils.console import Fallbacks


def take_inventory(source: LazyModel, fallbacks: Fallbacks) -> None:
    weights, tokenizer = source.weights, source.tokenizer
    if weights.unused:
        fallbacks.add(
            "tensors",
            f"transformers' {type(source.skeleton).__name__} has no place for "
            f"{some(weights.unused)}: they are neither run nor saved.",
        )
    if weights.untied:
        fallbacks.add("tensors", "The config ties tensors that differ; both are kept, untied.")
    if source.added_biases:
        fallbacks.add(
            "tensors",
            f"{some(source.added_biases, 2)} are run and saved. quant.load reads them, but "
            f"transformers' own {type(source.skeleton).__name__} leaves biases out.",
        )
    if source.towers:
        fallbacks.add("float", f"Only the language model is quantized, not {some(source.towers)}.")
    odd = [
        re.sub(r"\.\d+\.", ".*.", name)
        for name, tensor in weights.expected.items()
        if not source.in_block(name, None)
        and tensor.numel() >= source.hidden_size**2
        and name.removesuffix(".weight") not in source.shapes
    ]
    if odd:
        fallbacks.add(
            "float", f"{some(dict.fromkeys(odd))} are no plain matrices, and stay in float."
        )
    if len(tokenizer) > source.vocab_size:
        strays = tokenizer.convert_ids_to_tokens(list(range(source.vocab_size, len(tokenizer))))
        fallbacks.add(
            "tokenizer",
            f"The model has no embeddings for {some(map(repr, strays))}: keep them out of text.",
        )
    if mended := repaired_files(source.folder):
        fallbacks.add(
            "tokenizer",
            f"{some(mended)}: an old class name or empty special tokens are repaired, here and in "
            "the checkpoint.",
        )
    for kind, message in folder_notes(source):
        fallbacks.add(kind, message)
    if left := side_files(source)[1]:
        fallbacks.add("files", f"{some(left)} will not be copied to the checkpoint.")
