"""Estimates, in bytes, of the memory that each step needs on the model's device."""

from torch import Tensor, nn

from quant.config import RunConfig
from quant.pipeline.memory import Budget
from quant.pipeline.replay import LOGITS_AT_ONCE, batch_size
from quant.source.model import Source


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _shapes(source: Source) -> list[tuple[int, int]]:
    blocks = range(len(source.block_names))
    return [shape for index in blocks for shape in source.matrices(index).values()] or [(0, 0)]


def block(source: Source) -> int:
    """The largest block's float weights."""
    largest = max(_count(source.skeleton.get_submodule(name)) for name in source.block_names)
    return largest * source.runtime.dtype.itemsize


def shell(source: Source) -> int:
    """The embeddings, the head and all else outside the blocks."""
    weights = source.weights
    names = set(source.tensor_names(None)) - weights.aliases.keys()
    return sum(weights.expected[name].nbytes for name in names)


def whole(source: Source) -> int:
    """The entire model. A packed layer holds its weights twice: as stored, and for its kernel."""
    if not source.packed:
        return shell(source) + len(source.block_names) * block(source)
    return 2 * sum(stored.nbytes for stored in source.weights.shards.stored.values())


def hidden(source: Source, windows: Tensor) -> int:
    """The hidden states of all `windows` [windows, length]."""
    return windows.numel() * source.width * source.runtime.dtype.itemsize


def one_pass(source: Source, windows: Tensor) -> int:
    """The intermediate tensors of one batch inside a block."""
    count, length = windows.shape
    tokens = min(count, batch_size(max(length, 1), source.runtime.device)) * length
    widest = max(max(shape) for shape in _shapes(source))
    return tokens * (6 * source.width + 3 * widest) * source.runtime.dtype.itemsize


def quantizing(source: Source, windows: Tensor, sequential: bool) -> int:
    """A block, a batch, and the solver's float32 copies of one matrix and its Hessian."""
    shapes = _shapes(source)
    solver = max(4 * (6 * m * n + (5 * n * n if windows.numel() else 0)) for m, n in shapes)
    waiting = 0 if sequential else sum(4 * n * n for _, n in source.matrices(0).values())
    return max(2 * shell(source), 2 * block(source) + solver + waiting) + 2 * one_pass(
        source, windows
    )


def scoring(source: Source, windows: Tensor) -> int:
    """A block, or else two models' heads with a chunk of logits."""
    heads = 3 * shell(source) + 6 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * source.vocabulary)
    return max(heads, 2 * block(source)) + 2 * one_pass(source, windows)


def check(config: RunConfig, source: Source, calibration: Tensor, tests: list[Tensor]) -> None:
    """Refuse a run whose quantization or evaluation would not fit."""
    steps = [("Quantizing", quantizing(source, calibration, config.true_sequential))]
    for purpose, count in steps + [("Scoring", scoring(source, windows)) for windows in tests]:
        Budget.measure(config, source.runtime.device).reserve(count, purpose)
