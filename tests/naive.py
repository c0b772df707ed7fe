"""Slow and plain references, which share no code with the package."""

import itertools
import json
import math
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def unpack(words, bits, count):
    """Codes [count, N] from int32 words [words, N], a bit at a time."""
    raw = np.ascontiguousarray(words.cpu().numpy().T).view(np.uint8)
    stream = np.unpackbits(raw, axis=1, bitorder="little")[:, : count * bits]
    return torch.from_numpy(stream.reshape(len(raw), count, bits) @ (2 ** np.arange(bits))).T


def _grid(w, bits, sym):
    top = 2**bits - 1
    low, high = w.min(1).values.clamp(max=0), w.max(1).values.clamp(min=0)
    if sym:
        high = torch.maximum(-low, high)
        low = -high
    scale = ((high - low) / top).half().double()
    return scale, torch.full_like(scale, (top + 1) / 2) if sym else (-low / scale).round()


def gptq(weight, inputs, bits, size, sym=False, act_order=False, static=True, damp=0.01):
    """Algorithm 1 of Frantar et al. (2022) in float64, a column at a time. Returns Q."""
    w, x = weight.double().clone(), inputs.double()
    n = w.shape[1]
    size = n if size == -1 else size
    h = 2 * x.T @ x
    grids = [_grid(w[:, start : start + size], bits, sym) for start in range(0, n, size)]
    order = h.diagonal().argsort(descending=True) if act_order else torch.arange(n)
    w, h = w[:, order], h[order][:, order]
    h += damp * h.diagonal().mean() * torch.eye(n)
    u = torch.linalg.cholesky(torch.linalg.inv(h), upper=True)
    q = torch.zeros_like(w)
    for j in range(n):
        if static:
            scale, zero = grids[order[j] // size]
        elif j % size == 0:
            scale, zero = _grid(w[:, j : j + size], bits, sym)
        q[:, j] = scale * (((w[:, j] / scale).round() + zero).clamp(0, 2**bits - 1) - zero)
        error = (w[:, j] - q[:, j]) / u[j, j]
        w[:, j:] -= error[:, None] * u[j, j:]
    return q[:, order.argsort()]


def tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def dequantized(folder):
    """A GPTQ checkpoint's tensors, with each packed matrix as a `weight` [outputs, inputs]."""
    settings = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
    state = tensors(folder)
    for name in [key.removesuffix(".qweight") for key in state if key.endswith(".qweight")]:
        groups, scales = state.pop(f"{name}.g_idx").long(), state.pop(f"{name}.scales").float()
        words = state.pop(f"{name}.qweight")
        bits = len(words) * 32 // len(groups)
        zeros = unpack(state.pop(f"{name}.qzeros").T, bits, scales.shape[1]).T
        zeros = zeros + (settings["checkpoint_format"] == "gptq")
        weight = (unpack(words, bits, len(groups)) - zeros[groups]) * scales[groups]
        state[f"{name}.weight"] = weight.T.contiguous()
    return state


def trellis_value(state, codebook):
    """What a 16-bit state stands for in one of EXL3's three codebooks."""
    if codebook == "mul1":
        total = 0x6400 + sum((state * 0x83DCD12D % 2**32).to_bytes(4, "little"))
        total, step, shift = struct.unpack("<3e", struct.pack("<3H", total, 0x1EEE, 0xC931))
        return total * step + shift
    word = state * 0xCBAC1FED if codebook == "mcg" else state * 89226354 + 64248484
    return sum(struct.unpack("<2e", struct.pack("<I", (word & 0x8FFF8FFF) ^ 0x3B603B60)))


def trellis_matrix(tiles, suh, svh, codebook="mul1"):
    """W [N, K] with its padding, a weight at a time, from each tile as a string of bits."""
    values = [[0.0] * len(suh) for _ in svh]
    whole, half = divmod(tiles.shape[2] // 8, 2)
    for k, n in itertools.product(*map(range, tiles.shape[:2])):
        ring = "".join(f"{word % 2**32:032b}" for word in tiles[k, n].view(torch.int32).tolist())
        twice, end = ring + ring, len(ring)
        for position in range(256):
            end += whole + half * (position % 2)
            lane, j = divmod(position, 8)
            column, row = lane % 4 * 2 + j % 2 + j // 2 % 2 * 8, lane // 4 + j // 4 * 8
            state = int(twice[end - 16 : end], 2)
            values[16 * n + row][16 * k + column] = trellis_value(state, codebook)

    def mixing(length):
        size = math.gcd(length, 128)
        block = [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]
        return torch.block_diag(*[torch.tensor(block) / size**0.5] * (length // size))

    return svh[:, None] * (mixing(len(svh)) @ torch.tensor(values) @ mixing(len(suh))) * suh


def decoded(folder):
    """A plain float32 transformers model with a GPTQ checkpoint's weights."""
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    state = dequantized(folder)
    for name in state.keys() - tensors(folder).keys():
        if isinstance(model.get_submodule(name.removesuffix(".weight")), Conv1D):
            state[name] = state[name].T
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert not unexpected
    assert set(missing) <= set(model.all_tied_weights_keys)
    return model


@torch.no_grad()
def perplexity(model, windows):
    return float(torch.stack([model(w[None], labels=w[None]).loss for w in windows]).mean().exp())
