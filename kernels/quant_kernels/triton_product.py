"""The quantized matmul on a GPU: repacking a matrix, and launching the path that suits a batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import triton_tiles as tiles
from quant_kernels.columns import STEP, is_in_order, sorted_columns, unsorted
from quant_kernels.packing import WIDTHS, PackedWeight, pack, unpack
from quant_kernels.table import LARGE, SMALL, float_fields, float_format, levels_on
from quant_kernels.triton_launch import launch, processors
from quant_kernels.triton_matmul import sum_kernel

CODES_AT_ONCE = 2**26  # bounds the scratch memory of repacking a matrix
_MOST_SPLITS = 8
_SUMMED = 512  # outputs that one program adds up


def _runs(outputs: int, inputs: int) -> list[slice]:
    length = max(1, CODES_AT_ONCE // inputs)
    return [slice(first, min(first + length, outputs)) for first in range(0, outputs, length)]


def _words(codes: Tensor, bits: int) -> Tensor:
    """uint8 [whole steps, N] in the layout that triton_matmul.py describes."""
    if bits != 3:
        return pack(codes, bits)
    tops = (codes >> 2).unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
    planes = pack(codes & 3, 2).unflatten(0, (-1, 2)), pack(tops, 1)[:, None]
    return torch.cat(planes, dim=1).flatten(0, 1)


def _codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_words`."""
    count = len(words) // bits * STEP
    if bits != 3:
        return unpack(words, bits, count)
    planes = words.unflatten(0, (-1, 3))
    tops = unpack(planes[:, 2], 1, count).unflatten(0, (-1, 16, 2)).transpose(1, 2).flatten(0, 2)
    return unpack(planes[:, :2].flatten(0, 1), 2, count) | tops << 2


def _padded(tensor: Tensor) -> Tensor:
    """[rows, N] with N padded to whole tiles. If it needs none, it is not copied."""
    padding = -tensor.shape[1] % tiles.MAX_BLOCK_N
    return (F.pad(tensor, (0, padding)) if padding else tensor).contiguous()


def _mapped(codes: Tensor, mapping: Tensor | None) -> Tensor:
    return codes if mapping is None else mapping.to(codes.device)[codes.int()]


def _in_each_type(levels: Tensor) -> Tensor:
    """A table as triton_matmul.py reads it."""
    padded = F.pad(levels, (0, LARGE - len(levels)))
    return torch.cat([padded, *(x.view(padded.dtype) for x in (padded.half(), padded.bfloat16()))])


def _splits(device: torch.device, outputs: int, inputs: int) -> int:
    """The split-K factor: enough for four programs on each multiprocessor, of 256 inputs each."""
    wanted = 4 * processors(device) * tiles.MAX_BLOCK_N // outputs
    return max(1, min(wanted, inputs // 256, _MOST_SPLITS))


def _paired(x: Tensor, depth: int, bits: int) -> Tensor:
    """x [M, K] with each tile's inputs in the order in which `tile_kernel` unpacks their codes."""
    pairs = 16 // (2 if bits == 3 else bits)
    return x.reshape(-1, depth // (2 * pairs), 2, pairs).permute(0, 3, 1, 2).reshape(x.shape)


def _multiply(
    x: Tensor,
    words: Tensor,
    grids: Tensor,
    levels: Tensor | None,
    outputs: int,
    bits: int,
    mantissa: int,
) -> Tensor:
    device, (batch, inputs) = x.device, x.shape
    generation = torch.cuda.get_device_capability(device)[0] if x.is_cuda else 0
    if x.dtype == torch.bfloat16 and generation < 8:  # nor can the interpreter multiply it
        return _multiply(x.float(), words, grids, levels, outputs, bits, mantissa).bfloat16()
    y = x.new_empty(batch, outputs)
    if not batch:
        return y
    path = tiles.path_for(batch)
    stride, group = words.shape[1], inputs // len(grids)
    constants = {"N": outputs, "K": inputs, "STRIDE": stride, "GROUP": group, "BITS": bits}
    if x.is_cuda:
        hardware = tiles.matmul_hardware(generation, x.dtype == torch.float32)
        kernel = tiles.tuned(path, hardware, torch.cuda.get_device_name(device))
    else:  # the interpreter checks the tiles that most GPUs run
        hardware, kernel = "sm_80", tiles.kernel_of(path)
        constants |= tiles.configurations(path, hardware)[0].kwargs

    def across(sizes: dict[str, int]) -> int:
        return -(-outputs // sizes["BLOCK_N"])

    if path == "vector":
        x = x.contiguous()
        tensors = x.clone() if x.storage_offset() % 4 else x, words, grids, levels, y
        launch(kernel, lambda sizes: (across(sizes), batch), device, *tensors, **constants)
        return y

    depth = tiles.tile_depth(group, hardware)
    splits = _splits(device, stride, inputs) if path == "split" else 1
    if path == "prefill":  # one more launch, in place of the same work for each tile of outputs
        x = _paired(x, depth, bits)
    parts = y if splits == 1 else y.new_empty(splits, batch, outputs, dtype=torch.float32)
    bucket = min(1 << (batch - 1).bit_length(), 1024)
    constants |= {"SPLITS": splits, "BLOCK_K": depth, "IS_PAIRED": path == "prefill"}
    constants |= {"HAS_PTX": x.is_cuda and not torch.version.hip, "MANTISSA": mantissa}

    def grid(sizes: dict[str, int]) -> tuple[int, int, int]:
        return -(-batch // sizes["BLOCK_M"]), across(sizes), splits

    tensors = x.contiguous(), words, grids, levels, parts
    launch(kernel, grid, device, *tensors, batch, bucket, **constants)
    if splits > 1:
        programs = (-(-y.numel() // _SUMMED),)
        launch(sum_kernel, programs, device, parts, y, y.numel(), SPLITS=splits, BLOCK=_SUMMED)
    return y


_operator = torch.library.custom_op("quant::triton_matmul", _multiply, mutates_args=())
_operator.register_fake(
    lambda x, words, grids, levels, outputs, bits, mantissa: x.new_empty(x.shape[0], outputs)
)


class TritonProduct:
    """x [M, K] to x·Wᵀ [M, N], accumulated in float32."""

    def __init__(self, weight: PackedWeight) -> None:
        self.inputs, self.outputs, self.bits = weight.inputs, weight.outputs, weight.bits
        columns = sorted_columns(weight)
        self.columns = None if is_in_order(columns, weight.inputs) else columns.flatten().long()
        self._is_padded = columns.numel() > weight.inputs
        self._width = weight.bits if weight.bits in WIDTHS else 8
        self.levels: Tensor | None = None
        self.zeros: Tensor | None = None  # a table's, if any is not 0
        self._codes: Tensor | None = None  # the code for each value in `words`, if they differ
        self._mantissa = 0
        fields = self._take_table(weight) if weight.codebook.levels else None
        if self.levels is None:
            grids = torch.stack([weight.scales.half(), weight.zeros().half()], dim=2)
            self.grids = _padded(grids.contiguous().view(torch.int32)[..., 0])
        self._is_as_stored = self.columns is None and weight.bits in (2, 4, 8) and fields is None
        words = weight.qweight
        if not self._is_as_stored:  # padding meets x = 0
            runs = (_mapped(weight.codes(run), fields) for run in _runs(self.outputs, self.inputs))
            words = torch.cat([_words(run[columns.flatten()], self._width) for run in runs], dim=1)
        self.words = _padded(words)
        assert len(self.words) == columns.numel() // STEP * self._width

    def _take_table(self, weight: PackedWeight) -> Tensor | None:
        """Set the levels and grids. Returns what `words` is to hold for each code, if not itself.

        A power of two moves from the levels to the scales, so that float16 holds the levels.
        """
        table, zeros, fields = weight.codebook.levels, weight.zeros(), None
        levels, found = levels_on(table, zeros.device), float_format(table)
        self._unit = 2.0 ** (math.frexp(max(map(abs, table)))[1] - 9)
        if found and len(table) in (SMALL, LARGE) and found.largest / found.least_normal < 2**15:
            self._mantissa, self._unit = found.mantissa_bits, found.least_normal / 2
            fields, self._codes = float_fields(table)
            levels = levels[self._codes.int()]
        self.levels, self._scales_dtype = _in_each_type(levels / self._unit), weight.scales.dtype
        self.zeros = zeros.float() if zeros.any() else None
        self.grids = _padded((weight.scales.float() * self._unit).view(torch.int32))
        return fields

    def tensors(self) -> dict[str, Tensor]:
        return {"words": self.words, "grids": self.grids}

    def stored_words(self) -> Tensor:
        """The `qweight` that this was made from."""
        if self._is_as_stored:
            return self.words[:, : self.outputs].contiguous()
        runs = (_codes(self.words[:, run], self._width) for run in _runs(self.outputs, self.inputs))
        runs = (_mapped(run, self._codes) for run in runs)
        parts = [pack(unsorted(run, self.columns, self.inputs), self.bits) for run in runs]
        return torch.cat(parts, dim=1)

    def stored_grids(self) -> tuple[Tensor, Tensor]:
        """Scales and zero points [G, N]."""
        if self.levels is None:
            grids = self.grids.view(torch.half).unflatten(1, (-1, 2))[:, : self.outputs]
            return grids[..., 0], grids[..., 1]
        scales = self._table_scales()
        zeros = torch.zeros_like(scales) if self.zeros is None else self.zeros
        return scales.to(self._scales_dtype), zeros

    def _table_scales(self) -> Tensor:
        return self.grids.view(torch.float32)[:, : self.outputs] / self._unit

    def __call__(self, x: Tensor) -> Tensor:
        if self.columns is not None:
            x = (F.pad(x, (0, 1)) if self._is_padded else x)[:, self.columns]  # −1 finds the 0
        multiply = _operator if torch.compiler.is_compiling() else _multiply  # saves a dispatch
        sizes = self.outputs, self._width, self._mantissa
        y = multiply(x, self.words, self.grids, self.levels, *sizes)
        if self.zeros is None:
            return y
        sums = x.unflatten(1, (len(self.zeros), -1)).sum(2, dtype=torch.float32)
        return (y - sums @ (self._table_scales() * self.zeros)).to(y.dtype)
