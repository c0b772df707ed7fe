"""Saying what of a source will not reach the checkpoint as it is, or will not be quantized."""

import math
import re

from quant.errors import some
from quant.formats.side_files import folder_notes, side_files
from quant.model import LazyModel
from quant.model.rotated import RotatedModel
from quant.model.tokenizer import repaired_files
from quant.pipeline.schemes import Schemes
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


def note_rotation(model: RotatedModel, schemes: Schemes, fallbacks: Fallbacks) -> None:
    """What the rotation leaves out, and what it costs. The model card repeats these notes."""
    blocks, values = model.block_names, model.wiring.values
    left = [block for block in blocks if not any(name.startswith(f"{block}.") for name in values)]
    if model.rotation.values and left:
        reason = "they have no attention whose values go straight to its output matrix"
        count = f"{len(left)} of {len(blocks)} blocks"
        fallbacks.add("rotation", f"No values are rotated in {count}: {reason}.")
    if model.original.is_tied and not model.is_tied:
        shape, scheme = model.shapes[model.head_name], schemes.by_name.get(model.head_name)
        bits = 8 * model.weights.store.stored[f"{model.head_name}.weight"].nbytes
        bits = schemes.format.stored_bits(shape, scheme) if scheme else bits
        each = bits / sum(map(math.prod, model.block_shapes.values()))
        fallbacks.add(
            "rotation",
            f"The rotation unties the LM head from the embedding. That adds {bits / 8e6:,.1f} MB, "
            f"or {each:.2f} bits for each weight of the blocks' matrices.",
        )
