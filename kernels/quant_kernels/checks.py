"""Checks of the kernels against plain arithmetic, which need no test framework."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import trellis, viterbi
from quant_kernels.codebook import UNIFORM, Codebook
from quant_kernels.decoder import BlockWeights
from quant_kernels.descent import descend_codes
from quant_kernels.layer import PackedLinear, QuantizedLinear, TrellisLinear
from quant_kernels.packing import PackedWeight
from quant_kernels.pivots import least_pivots
from quant_kernels.sweep import Block, Grids, Trials, sweep_on_grids, sweep_with_trials
from quant_kernels.trellis import TILE, TrellisWeight

# Batch, outputs, inputs, group size, and whether groups are scattered as by act-order.
SHAPES = [
    (1, 288, 128, 64, False),  # even tiles, and enough to read several runs at once
    (1, 5, 40, 16, False),  # groups shorter than a step
    (2, 130, 1152, 128, False),  # the deepest tiles, which do not split evenly
    (1, 20, 608, 32, True),  # more steps than one tile of them
    (3, 48, 80, 32, False),  # a short last group
    (19, 17, 544, 32, True),  # enough inputs to split
    (70, 33, 50, 50, False),  # whole rows; more rows than one chunk or tile
]
# Batch, outputs, inputs, and the multiple to which a trellis pads those two.
TRELLIS_SHAPES = [
    (1, 128, 1024, 16),  # whole Hadamard blocks, and enough inputs to split
    (1, 48, 272, 16),  # the smallest blocks, and a short last tile on both sides
    (5, 160, 320, 16),  # blocks of 32 and 64, in tiles that do not split evenly
    (70, 100, 70, 128),  # padding; more rows than one tile
]
_FP4 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_FP8 = *torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist(), 448
TABLES = {  # one of each kind that the kernels tell apart
    "8 levels": Codebook((-1.25, -0.625, -0.25, -0.0625, 0.125, 0.3125, 0.5625, 1)),
    "16 levels": Codebook(tuple(math.sinh(code / 6 - 1.3) for code in range(16))),
    "64 levels": Codebook(tuple(math.sinh(code / 20 - 1.6) for code in range(64))),
    "16 integers": Codebook(tuple(round(74 * math.sinh(code / 6 - 1.3)) for code in range(16))),
    "FP4": Codebook((*(-size for size in reversed(_FP4)), *_FP4)),
    "FP8": Codebook((*(-size for size in reversed(_FP8)), *_FP8)),
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
DECODER_TOLERANCE = 0.01  # in float16
MISMATCHES = 0.05  # a near tie may fall either way, and changes the rest of its row
SEARCH_EXCESS = 0.01  # of squared error


def random_weight(
    outputs: int,
    inputs: int,
    size: int,
    bits: int,
    shuffled: bool = False,
    codebook: Codebook = UNIFORM,
) -> tuple[PackedWeight, Tensor]:
    """A packed weight, and the float64 matrix [outputs, inputs] that it stands for."""
    groups = torch.arange(inputs) // size
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    codes = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.randint(2**bits, (outputs, int(groups.max()) + 1))
    scales = ((torch.rand(zeros.shape) + 0.5) / 2**bits).half()
    levels = codes.double()
    if table := codebook.levels:  # float32 scales of either sign; zero points for an odd height
        levels = torch.tensor(table, dtype=torch.float64)[codes]
        scales = torch.randn(zeros.shape).sign() * (torch.rand(zeros.shape) + 0.5) / table[-1]
        zeros = torch.randn(zeros.shape) * table[-1] / 8 * (outputs % 2)
    matrix = (levels - zeros[:, groups]) * scales.double()[:, groups]
    return PackedWeight.from_codes(codes, scales, zeros, groups, bits, codebook=codebook), matrix


def random_trellis(
    outputs: int, inputs: int, bits: int, multiple: int = TILE
) -> tuple[TrellisWeight, Tensor]:
    """The same for a trellis, with both sides padded to a `multiple`."""
    n, k = (-(-length // multiple) * multiple for length in (outputs, inputs))
    words = torch.randint(-(2**15), 2**15, (k // TILE, n // TILE, 16 * bits), dtype=torch.int16)
    suh, svh = ((torch.rand(size) + 0.5) * torch.randn(size).sign() for size in (k, n))
    weight = TrellisWeight(words, suh.half(), (svh / 4).half(), outputs, inputs)
    return weight, weight.dequantize().double()


def _random(
    outputs: int, inputs: int, size: int, bits: int, is_trellis: bool
) -> tuple[Any, Tensor]:
    if is_trellis:
        return random_trellis(outputs, inputs, bits)
    return random_weight(outputs, inputs, size, bits)


def distance(y: Tensor, expected: Tensor) -> float:
    return float((y.cpu().double() - expected).norm() / expected.norm())


def product_error(
    shape: tuple[int, int, int, int, bool], bits: int, backend: str, device: str, dtype: torch.dtype
) -> float:
    """The relative error of a layer with a bias, on one of the `SHAPES` or its like."""
    batch, outputs, inputs, size, shuffled = shape
    weight, matrix = random_weight(outputs, inputs, size, bits, shuffled)
    layer = PackedLinear(weight, torch.randn(outputs).to(dtype), backend)
    return _layer_error(layer, matrix, batch, device)


def table_error(
    shape: tuple[int, int, int, int, bool],
    table: Codebook,
    backend: str,
    device: str,
    dtype: torch.dtype,
) -> float:
    """The same for a table of levels."""
    batch, outputs, inputs, size, shuffled = shape
    bits = (len(table.levels) - 1).bit_length()
    weight, matrix = random_weight(outputs, inputs, size, bits, shuffled, table)
    layer = PackedLinear(weight, torch.randn(outputs).to(dtype), backend)
    return _layer_error(layer, matrix, batch, device)


def trellis_error(
    shape: tuple[int, int, int, int], bits: int, backend: str, device: str, dtype: torch.dtype
) -> float:
    """The same on one of the `TRELLIS_SHAPES`."""
    batch, outputs, inputs, multiple = shape
    weight, matrix = random_trellis(outputs, inputs, bits, multiple)
    layer = TrellisLinear(weight, torch.randn(outputs).to(dtype), backend)
    return _layer_error(layer, matrix, batch, device)


def _layer_error(layer: QuantizedLinear, matrix: Tensor, batch: int, device: str) -> float:
    bias = layer.bias
    assert bias is not None
    x = torch.randn(batch, layer.in_features).to(bias.dtype)
    y = layer.to(device)(x.to(device))
    error = y.cpu().double() - (x.double() @ matrix.T + bias)
    # Against the outputs' usual size: a handful of outputs may all be small by chance.
    usual = (x.double().square() @ matrix.T.square() + bias.double().square()).sum().sqrt()
    return float(error.norm() / usual)


def compiled_error(
    batch: int, backend: str, device: str, is_trellis: bool = False, /, **options: str
) -> float:
    """The same through `torch.compile`, as one graph. The third call replays any CUDA graph."""
    weight, matrix = _random(128, 512, 64, 3, is_trellis)
    layer = (TrellisLinear if is_trellis else PackedLinear)(weight, backend=backend).to(device)
    layer.prepare()
    compiled = torch.compile(layer, fullgraph=True, **options)  # type: ignore[call-overload]
    inputs = torch.randn(3, batch, 512).half()
    with torch.no_grad():
        return max(distance(compiled(x.to(device)), x.double() @ matrix.T) for x in inputs)


def decoder_error(
    device: str, dtype: torch.dtype, prompt: int, steps: int, is_trellis: bool = False
) -> float:
    """The relative error of the Triton decoder, on one block with every option and a window."""
    from quant_kernels.triton_decoder import TritonDecoder

    hidden_size, head_dim, length, window = 256, 128, prompt + steps, prompt
    outputs = 256, 128, 128, 256, 256, 256, 256
    pairs = [_random(m, hidden_size, 128, 4, is_trellis) for m in outputs]
    biases = [torch.randn(len(matrix)) for _, matrix in pairs]
    norm_sizes = hidden_size, hidden_size, head_dim, head_dim, hidden_size
    gammas = [torch.rand(size) + 0.5 for size in norm_sizes]
    gammas[2] *= 3  # attention to a few positions shows a fault that an average would hide
    embedding = torch.randn(length, hidden_size)
    angles = torch.randn(length, head_dim // 2).repeat(1, 2)

    def product(index: int, x: Tensor) -> Tensor:
        return x @ pairs[index][1].T + biases[index]

    def norm(index: int, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gammas[index].double(), 1e-5)

    def rope(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    x = norm(0, embedding.double())
    q, k, v = (product(n, x).view(length, -1, head_dim).transpose(0, 1) for n in range(3))
    scores = rope(norm(2, q)) @ rope(norm(3, k)).mT / head_dim**0.5
    sees = torch.ones(length, length).tril().triu(1 - window)
    attended = ((scores + sees.log()).softmax(-1) @ v).transpose(0, 1).flatten(1)
    residual = embedding + product(3, attended)
    x = norm(1, residual)
    expected = norm(4, residual + product(6, F.silu(product(4, x)) * product(5, x)))

    block = BlockWeights([weight for weight, _ in pairs], biases, gammas[:4], window)
    decoder = TritonDecoder([block], gammas[4], head_dim, 1e-5, torch.device(device), dtype)
    step = decoder.start(angles.cos(), angles.sin(), embedding.to(device).__getitem__, torch.clone)
    found = torch.cat([step(part) for part in torch.arange(length).split([prompt] + [1] * steps)])
    return distance(found, expected[prompt - 1 :])


def search_excess(
    backend: str, device: str, bits: int, rings: int, length: int = 256, state_bits: int = 16
) -> float:
    """The fraction by which a search's squared error is above that of plain torch's."""
    samples = torch.randn(rings, length).to(device) / 1.2
    values = trellis.state_values(samples.device)[: 2**state_bits]

    def error(backend: str) -> Tensor:
        states = trellis.states_of(viterbi.search(samples, values, bits, backend), bits, state_bits)
        return (values[states] - samples).square().sum()

    return float(error(backend) / error("reference")) - 1


def solver_mismatches(
    backend: str,
    device: str,
    shapes: Iterable[tuple[int, int]] = ((2, 12),),
    rows: int = 70,
    codebook: Codebook = UNIFORM,
) -> dict[str, float]:
    """For each of the solver's kernels, the fraction of its results that plain torch does not give.

    Each of `shapes` is a block's number of groups, and their length. Two matrices are a batch.
    """
    shares = {}
    for groups, length in shapes:
        case = groups, length, rows, int(torch.randint(2**31, ())), codebook
        found = _solver_results(backend, device, *case)
        for name, right in _solver_results("reference", "cpu", *case).items():
            is_close = found[name].cpu().isclose(right, rtol=1e-2, atol=1e-2)
            shares[f"{name}, {groups} groups of {length}"] = 1 - float(is_close.float().mean())
    return shares


def _solver_results(
    backend: str, device: str, groups: int, length: int, rows: int, seed: int, codebook: Codebook
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    columns, trials, top = groups * length, 70, len(codebook.levels or range(8)) - 1

    def random(*shape: int) -> Tensor:
        return torch.rand(2, *shape, generator=generator).to(device)

    target, carry = (4 * random(columns, rows) - 2 for _ in range(2))
    feedback = (random(columns, columns) - 0.5) / columns**0.5
    scales, zeros = random(trials, groups, rows) + 0.3, random(trials, groups, rows).round() + 3
    if codebook.levels:
        largest = codebook.levels[-1]
        scales, zeros = scales * 3.5 / largest, (zeros - 3) * largest / 10
        scales[..., ::2] *= -1
    own_groups = (random(columns) * groups).long()
    errors, residuals = torch.empty_like(target), torch.empty_like(target)
    block = Block(target, carry, errors, residuals, target.byte(), feedback)

    def swept() -> Tensor:
        return torch.stack([block.codes.float(), errors, residuals])

    sweep_on_grids(block, Grids(scales[:, 0], zeros[:, 0], own_groups), top, backend, codebook)
    results = {"sweep": swept()}
    tried = Trials(scales, zeros, random(columns))
    chosen = sweep_with_trials(block, tried, top, backend, codebook)
    results |= {"trials": swept(), "trials' grids": torch.stack(chosen[:2])}

    codes, pull = (random(rows, columns) * top).byte(), random(rows, columns) - 0.5
    coupling = (feedback + feedback.mT).bfloat16()
    coupling.diagonal(dim1=1, dim2=2).fill_(1)
    descend_codes(codes, pull, scales[:, 0].mT, own_groups[0], coupling, top, 2, backend, codebook)
    results["descent"] = torch.stack([codebook.decode(codes).float(), pull])
    if codebook.levels:
        return results
    hessian = target[0] @ target[0].T + torch.eye(columns, device=device)
    return results | {"pivots": least_pivots(hessian, 12, backend)[1]}
