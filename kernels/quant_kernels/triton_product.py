"""The packed product on a GPU: laying a matrix out, and launching the path that suits a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import triton_tiles as tiles
from quant_kernels.columns import STEP, is_in_order, sorted_columns
from quant_kernels.packing import PackedWeight, pack
from quant_kernels.triton_launch import launch

_MOST_SPLITS = 16


def _words(weight: PackedWeight, columns: Tensor, in_order: bool) -> Tensor:
    """The layout that triton_matmul.py describes. Mostly it is the file's own."""
    if in_order and weight.bits != 3:
        return weight.qweight
    codes = weight.codes()[columns.flatten()]  # padding meets x = 0
    if weight.bits != 3:
        return pack(codes, weight.bits)
    tops = (codes >> 2).unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
    planes = pack(codes & 3, 2).unflatten(0, (-1, 2)), pack(tops, 1)[:, None]
    return torch.cat(planes, dim=1).flatten(0, 1)


def _splits(device: torch.device, outputs: int, inputs: int) -> int:
    """Shares of the inputs: enough for four programs on each multiprocessor, of 256 inputs each."""
    is_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    return max(1, min(4 * processors * 64 // outputs, inputs // 256, _MOST_SPLITS))


def _multiply(x: Tensor, words: Tensor, grids: Tensor, outputs: int, bits: int) -> Tensor:
    device, (batch, inputs), wide = x.device, x.shape, words.shape[1]
    is_modern = x.is_cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    if x.dtype == torch.bfloat16 and not is_modern:  # nor can the interpreter multiply it
        return _multiply(x.float(), words, grids, outputs, bits).bfloat16()
    if not batch:
        return x.new_empty(0, outputs)
    path = tiles.path_for(batch)
    splits = _splits(device, wide, inputs) if path == "split" else 1
    # Splits are added up afterwards and in float32, so the result does not depend on their timing.
    y = x.new_empty(splits, batch, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    arguments: list[Any] = [x.contiguous(), words, grids, y]
    constants = {"N": outputs, "K": inputs, "WIDE": wide, "GROUP": inputs // len(grids)}
    if path != "vector":
        arguments += [batch, min(1 << (batch - 1).bit_length(), 1024)]
        constants["SPLITS"] = splits

    def programs(sizes: dict[str, int]) -> tuple[int, ...]:
        across = -(-outputs // sizes["BLOCK_N"])
        return (
            (across, batch) if path == "vector" else (-(-batch // sizes["BLOCK_M"]), across, splits)
        )

    if x.is_cuda:
        tensor_cores = is_modern and x.dtype != torch.float32
        kernel = tiles.tuned(path, tensor_cores, torch.cuda.get_device_name(device))
    else:
        kernel = tiles.kernel_of(path)
        constants |= tiles.configurations(path, True)[0].kwargs
    launch(kernel, programs, device, *arguments, BITS=bits, **constants)
    return y.sum(0).to(x.dtype) if splits > 1 else y[0]


_operator = torch.library.custom_op("quant::triton_matmul", _multiply, mutates_args=())
_operator.register_fake(lambda x, words, grids, outputs, bits: x.new_empty(x.shape[0], outputs))


class TritonProduct:
    """x [M, K] to x·Wᵀ [M, N], with float32 sums."""

    def __init__(self, weight: PackedWeight) -> None:
        self.outputs, self.bits, columns = weight.outputs, weight.bits, sorted_columns(weight)
        in_order, padding = is_in_order(columns, weight.inputs), -weight.outputs % tiles.WIDEST
        self.columns = None if in_order else columns.flatten()
        grids = torch.stack([weight.scales.half(), weight.zeros().half()], dim=1)
        self.words, self.grids = (
            (F.pad(each, (0, padding)) if padding else each).contiguous()
            for each in (_words(weight, columns, in_order), grids)
        )
        assert len(self.words) == columns.numel() // STEP * weight.bits

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.columns is None else F.pad(x, (0, 1))[:, self.columns]  # −1 finds the 0
        multiply = _operator if torch.compiler.is_compiling() else _multiply  # spares a dispatch
        return multiply(x, self.words, self.grids, self.outputs, self.bits)
