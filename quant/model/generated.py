"""Models with random weights, for measuring time and memory at sizes that we cannot download."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from quant.utils.files import read_json, write_json

_INDEX = "model.safetensors.index.json"


def generate(
    folder: Path,
    hidden_size: int,
    blocks: int,
    vocab_size: int,
    head_dim: int = 64,
    family: str = "llama",
    device: torch.device | str = "cpu",
    **changes: Any,
) -> Path:
    """A bfloat16 model whose blocks are all identical, so that it is never held whole.

    Its words are the numbers below `vocab_size`. `device` draws the weights, and `changes` are
    further keys of the family's config.
    """
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size * 11 // 4,
        "vocab_size": vocab_size,
        "num_attention_heads": hidden_size // head_dim,
        "head_dim": head_dim,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model(family, **sizes | changes, num_hidden_layers=1)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator, state = torch.Generator(device).manual_seed(0), {}
    for name, like in model.state_dict().items():
        values = torch.ones(like.shape, dtype=like.dtype, device=device)  # as norms start
        if like.dim() > 1:
            values.normal_(std=config.initializer_range, generator=generator)
        state[name] = values.cpu()
    config.save_pretrained(folder)
    _save(folder, state, blocks)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(vocab_size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def repeat_block(folder: Path, blocks: int) -> None:
    """Give a model of one block, float or packed, that many copies of it."""
    state: dict[str, Tensor] = {}
    for file in folder.glob("*.safetensors"):
        state |= {name: tensor.clone() for name, tensor in load_file(file).items()}
        file.unlink()
    _save(folder, state, blocks)


def _save(folder: Path, state: dict[str, Tensor], blocks: int) -> None:
    """A shard for what lies outside the one block of `state`, and one for each copy of that."""
    block = {name: tensor for name, tensor in state.items() if ".layers.0." in name}
    shards = {"outer": {name: tensor for name, tensor in state.items() if name not in block}}
    for index in range(blocks):
        shards[str(index)] = {k.replace(".0.", f".{index}.", 1): v for k, v in block.items()}
    for name, tensors in shards.items():
        save_file(tensors, folder / f"{name}.safetensors")
    files = {key: f"{name}.safetensors" for name, tensors in shards.items() for key in tensors}
    write_json(folder / _INDEX, {"weight_map": files})
    config = folder / "config.json"
    write_json(config, read_json(config) | {"num_hidden_layers": blocks})
