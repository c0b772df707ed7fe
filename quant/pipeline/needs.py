"""Estimates, in bytes, of the memory that each step needs on the model's device."""

from torch import Tensor, nn

from quant.config import RunConfig
from quant.pipeline.memory import Budget
from quant.pipeline.replay import LOGITS_AT_ONCE, batch_size
from quant.solver import Method
from quant.source.model import Source


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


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
    widest = max(max(shape) for shape in source.block_shapes.values())
    return tokens * (6 * source.width + 3 * widest) * source.runtime.dtype.itemsize


def quantizing(source: Source, windows: Tensor, method: Method) -> int:
    """A block and a batch for each stream, and the solver's copies of a matrix and its Hessian."""
    streams = 2 if method.follows_float_model else 1
    squares = 4 + streams if windows.numel() else 0
    solver = max(4 * (8 * m * n + squares * n * n) for m, n in source.block_shapes.values())
    if not method.true_sequential:
        solver += sum(4 * streams * n * n for _, n in source.matrices(0).values())
    if method.tuning:  # steps, knobs, gradients and Adam's two moments, and autograd's copies
        solver = max(solver, 8 * 4 * block(source) // source.runtime.dtype.itemsize)
    work = (1 + streams) * block(source) + solver
    return max(2 * shell(source), work) + 2 * streams * one_pass(source, windows)


def distilling(source: Source) -> int:
    """Every block's codes, as bytes and as float32 steps, and the work on one."""
    return 5 * sum(m * n for m, n in source.block_shapes.values()) + 8 * block(source)


def scoring(source: Source, windows: Tensor) -> int:
    """A block, or else two models' heads with a chunk of logits."""
    heads = 3 * shell(source) + 6 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * source.vocabulary)
    return max(heads, 2 * block(source)) + 2 * one_pass(source, windows)


def check(
    config: RunConfig, source: Source, method: Method, calibration: Tensor, tests: list[Tensor]
) -> None:
    """Refuse a run whose quantization or evaluation would not fit."""
    steps = [("Quantizing", quantizing(source, calibration, method))]
    for purpose, count in steps + [("Scoring", scoring(source, windows)) for windows in tests]:
        Budget.measure(config, source.runtime.device).reserve(count, purpose)
