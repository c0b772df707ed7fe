"""Estimates, in bytes, of the memory that each step needs, from the model's outline alone."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from quant.blockwise.replay import LOGITS_AT_ONCE
from quant.model.experts import find_experts
from quant.model.lazy import LazyModel
from quant.model.spec import ModelSpec
from quant.solver import Method
from quant.solver.batch import batch_size
from quant.solver.strips import GPU_STRIP_SIZE, STRIP_SIZE, elements_at_once
from quant_kernels.columns import laid_out_bytes

HOST = torch.device("cpu")


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def block(model: ModelSpec) -> int:
    """The largest block's float weights."""
    largest = max(_count(model.skeleton.get_submodule(name)) for name in model.block_names)
    return largest * model.runtime.dtype.itemsize


def shell(model: ModelSpec, end: str = "both") -> int:
    """What lies outside the blocks, with the stored copy of a table that changes its type."""
    shared = f"{model.head_name}.weight" if model.is_tied else None
    sizes = [tensor.nbytes for name, tensor in model.outer_tensors(end).items() if name != shared]
    return sum(sizes) + (max(sizes, default=0) // 2 if model.runtime.converts_on_device else 0)


def model_bytes(source: LazyModel) -> int:
    """The entire model, each packed matrix in its kernel's layout, and room to lay one out."""
    weights = source.weights
    total = sum(weights.expected[name].nbytes for name in weights.expected.keys() - weights.aliases)
    if not source.packed:
        return total
    for name, scheme in source.packed.schemes.items():
        m, n = source.shapes[name]
        copies = 2 if name == source.embedding_name and source.shares_embedding else 1
        total += copies * laid_out_bytes(m, n, scheme.bits, scheme.group_length(n))
        if not scheme.storage.fits_float16:
            total += 8 * m * scheme.group_count(n)  # grids that float16 cannot hold are kept too
    return total + block(source)


def hidden(model: ModelSpec, windows: Tensor) -> int:
    """The hidden states of all `windows` [windows, length]."""
    return windows.numel() * model.hidden_size * model.runtime.dtype.itemsize


def _batch(model: ModelSpec, windows: Tensor) -> Tensor:
    return windows[: model.runtime.batch_size(max(windows.shape[1], 1))]


def paused_pass(model: ModelSpec, windows: Tensor) -> int:
    """What one batch holds while it waits at a matrix."""
    widest = max(max(shape) for shape in model.block_shapes.values())
    return (
        hidden(model, _batch(model, windows))
        * (5 * model.hidden_size + widest)
        // model.hidden_size
    )


def one_pass(model: ModelSpec, windows: Tensor) -> int:
    """The intermediate tensors of one batch inside a block."""
    batch, config = _batch(model, windows), model.skeleton.config.get_text_config()
    widest = max(max(shape) for shape in model.block_shapes.values())
    total = batch.numel() * (8 * model.hidden_size + 4 * widest) * model.runtime.dtype.itemsize
    if getattr(config, "_attn_implementation", None) == "eager":  # it holds every score
        total += batch.numel() * batch.shape[1] * getattr(config, "num_attention_heads", 0) * 10
    return total


def sums(shape: tuple[int, int], method: Method) -> int:
    """The statistics of a matrix (outputs, inputs)."""
    m, n = shape
    return 4 * n * (n + (min(m, n) if method.target else 0))


def solving(shape: tuple[int, int], method: Method, device: torch.device) -> int:
    """The most that the solver holds for a matrix (outputs, inputs), its statistics included.

    The group size hardly matters, since the solver bounds the candidates that it holds at once.
    """
    m, n = shape
    strip = min(n, GPU_STRIP_SIZE if device.type == "cuda" else STRIP_SIZE)
    copies = 7 if method.refinement or method.gain or method.searches_grids else 5
    scratch = 4 * (copies * min(m * n, elements_at_once(device.type)) + 4 * strip * n)
    squares = 0.0  # besides H: its factor, or else the order's copy or the descent's in bfloat16
    if method.rounding:
        squares = (not method.factors_in_place) + 0.5 * bool(method.refinement)
        squares = max(squares, method.order_copies_hessian)
    # A wide matrix's shift takes the place of its sums. A tall one shares its stage with another.
    targets = 2 * (bool(method.target) and m >= n) + (3 if method.guidance else 0)
    codes = 2 * m * n
    return sums(shape, method) + int(4 * (squares * n * n + targets * m * n)) + codes + scratch


def experts_at_once(model: ModelSpec, shape: tuple[int, int], method: Method, room: float) -> int:
    """How many experts with matrices of (outputs, inputs) are solved as a batch, within `room`."""
    if model.runtime.device.type != "cuda" or model.runtime.solves_on_host:
        return 1
    return max(1, min(batch_size(shape, method), int(room / 2 // _in_batch(shape, method))))


def _in_batch(shape: tuple[int, int], method: Method) -> int:
    """One expert of a batch, whose statistics are held twice."""
    return sums(shape, method) + solving(shape, method, torch.device("cuda"))


@dataclass(frozen=True)
class Placement:
    """Where a matrix's statistics are summed, and where it is solved."""

    summing: torch.device
    solving: torch.device


def placement(model: ModelSpec, shape: tuple[int, int], method: Method, room: float) -> Placement:
    """The GPU for each part that fits its `room` beside the block and a batch; else the host."""
    device = model.runtime.device
    room = 0 if model.runtime.solves_on_host else room
    summing = device if sums(shape, method) <= room else HOST
    return Placement(summing, device if solving(shape, method, device) <= room else HOST)


def block_bytes(model: ModelSpec, method: Method) -> int:
    """A block that is being quantized: its weights for each stream, and its codes."""
    codes = block(model) // model.runtime.dtype.itemsize
    return (1 + method.follows_float_model) * block(model) + codes


def forward_bytes(model: ModelSpec, windows: Tensor, method: Method) -> int:
    """One batch on its way through a block, beside the other stream's and their difference."""
    return one_pass(model, windows) + method.follows_float_model * 2 * paused_pass(model, windows)


def tuning(model: ModelSpec, windows: Tensor) -> int:
    """Steps, knobs, gradients, Adam's two moments and autograd's copies, all in float32."""
    return 8 * 4 * block(model) // model.runtime.dtype.itemsize + 3 * one_pass(model, windows)


def table(model: ModelSpec, method: Method) -> tuple[tuple[int, int], Method]:
    """The shape of a head or an embedding, and the parts of `method` that apply to it."""
    parts = replace(method, target=None, guidance=None, scaling=None)
    return model.shapes.get(model.head_name, (model.vocab_size, model.hidden_size)), parts


def quantizing(
    model: ModelSpec, windows: Tensor, method: Method, room: float, with_tables: bool = False
) -> dict[str, int]:
    """The peak on the `cpu` and on `cuda`, without stored activations. A GPU has `room` in all."""
    kind = model.runtime.device.type
    weights = block_bytes(model, method)
    batch = forward_bytes(model, windows, method)
    peaks = {"cpu": 0, "cuda": 0} | {kind: shell(model, "front") + block(model)}
    if method.tuning:
        peaks[kind] = max(peaks[kind], weights + tuning(model, windows))
    others = 0
    if not (method.true_sequential or model.runtime.solves_on_host):
        shapes = {v for k, v in model.matrices(0).items() if ".experts." not in k}
        others = sum(sums(shape, method) for shape in shapes)
    steps = [(weights, shape, method) for shape in set(model.block_shapes.values())]
    if with_tables:  # packing takes two bytes a weight
        packing = 2 * model.vocab_size * model.hidden_size
        steps.append((shell(model, "back") + packing, *table(model, method)))
    expert_shapes = {v for k, v in model.block_shapes.items() if ".experts." in k}
    expert_count = max(
        (each.num_experts for each in find_experts(model.skeleton).values()), default=1
    )

    for held, shape, parts in steps:
        where = placement(model, shape, parts, room - held - batch)
        summed = sums(shape, parts)
        solved = solving(shape, parts, where.solving)
        if not windows.numel():
            summed, solved = 0, solved - summed
        if shape in expert_shapes:
            count = min(expert_count, experts_at_once(model, shape, parts, room - held - batch))
            solved = count * _in_batch(shape, parts) if count > 1 else solved
        # Sums are made while a batch passes, and solved when none does.
        while_summing = Counter({kind: held + others + batch})
        while_summing[where.summing.type] += summed
        while_solving = Counter({kind: held + others})
        while_solving[where.solving.type] += solved
        for each in peaks:
            peaks[each] = max(peaks[each], while_summing[each], while_solving[each])
    return peaks


def surveying(model: ModelSpec) -> int:
    return shell(model) + block(model) + 8 * elements_at_once("cpu")


def differentiating(model: ModelSpec, windows: Tensor) -> int:
    """A backward pass: the head, and a block with all that autograd keeps of a batch."""
    logits = 4 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * model.vocab_size)
    return shell(model) + block(model) + 3 * one_pass(model, windows) + logits


def measuring_widths(model: ModelSpec, windows: Tensor) -> int:
    """A backward pass with two Hessians for each input of a block, and a solution at each width."""
    shapes = model.matrices(0).values()
    hessians = sum(8 * n * n for _, n in shapes) * 3 // 4  # about that share of them are distinct
    return differentiating(model, windows) + hessians + 20 * max(m * n for m, n in shapes)


def distilling(model: ModelSpec) -> int:
    """Every block's codes, as bytes and as float32 steps, and the work on one."""
    return 5 * sum(m * n for m, n in model.block_shapes.values()) + 8 * block(model)


def scoring(model: ModelSpec, windows: Tensor) -> int:
    """A block, or else two models' heads with a chunk of logits."""
    logits = 6 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * model.vocab_size)
    blocks = max(2 * block(model) + one_pass(model, windows), shell(model, "front") + block(model))
    return max(2 * shell(model, "back") + logits, blocks)
