"""Copies of a model folder with something changed."""

from pathlib import Path

from safetensors.torch import save_file

import naive
import tiny

UP = "model.layers.1.mlp.up_proj"


def change_tensors(folder, change):
    state = {name: tensor.clone() for name, tensor in naive.tensors(folder).items()}
    change(state)
    save_file(state, Path(folder) / "model.safetensors")


def changed(name, how):
    """The damage of replacing a folder's tensor by `how(tensor)`; of a new one, by `how(None)`."""

    def change(state):
        state[name] = how(state.get(name))

    return lambda folder: change_tensors(folder, change)


def other_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)
