"""Estimates, in bytes, of the memory that each step needs, from the model's spec alone."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant.blockwise import LOGITS_AT_ONCE
from quant.model import LazyModel, ModelSpec
from quant.model.block_inputs import block_inputs
from quant.model.experts import DispatchedExperts, find_experts
from quant.solver import Method, Trellis
from quant.solver.batch import batch_size
from quant.solver.strips import GPU_STRIP_SIZE, STRIP_SIZE, WEIGHTS_AT_ONCE
from quant.utils.devices import Runtime
from quant_kernels.columns import laid_out_bytes
from quant_kernels.cpu_trellis import trellis_bytes
from quant_kernels.viterbi import gpu_scratch_bytes

HOST = torch.device("cpu")


def float_block_bytes(model: ModelSpec) -> int:
    """The largest block's float weights."""
    blocks = map(model.skeleton.get_submodule, model.block_names)
    largest = max(sum(each.numel() for each in block.parameters()) for block in blocks)
    return largest * model.runtime.dtype.itemsize


def ends_bytes(model: ModelSpec, end: str = "both") -> int:
    """What lies outside the blocks, with the stored copy of an embedding that changes its type."""
    shared = f"{model.head_name}.weight" if model.is_tied else None
    sizes = [tensor.nbytes for name, tensor in model.outer_tensors(end).items() if name != shared]
    return sum(sizes) + (max(sizes, default=0) // 2 if model.runtime.converts_on_device else 0)


def model_bytes(source: LazyModel) -> int:
    """The entire model, each packed matrix in its kernel's layout, and room to lay one out."""
    if source.adapter:  # it is in memory already
        return 0
    weights = source.weights
    total = sum(weights.expected[name].nbytes for name in weights.expected.keys() - weights.aliases)
    if not source.packed:
        return total
    for name, scheme in source.packed.schemes.items():
        m, n = source.shapes[name]
        if isinstance(trellis := scheme.codebook, Trellis):
            total += trellis_bytes(trellis.padded(m), trellis.padded(n), trellis.ring_words)
            continue
        copies = 2 if name == source.embedding_name and source.shares_embedding else 1
        total += copies * laid_out_bytes(m, n, scheme.bits, scheme.group_length(n))
        if not scheme.storage.fits_float16:
            total += 8 * m * scheme.group_count(n)  # grids that float16 cannot hold are kept too
    return total + float_block_bytes(source)


def hidden_bytes(model: ModelSpec, windows: Tensor) -> int:
    """The hidden states of all `windows` [windows, length]."""
    return windows.numel() * _width(model) * model.runtime.dtype.itemsize


def own_inputs_bytes(model: ModelSpec, windows: Tensor) -> int:
    """What else all blocks are given for those tokens, which waits in a file."""
    width = block_inputs(model).own_width * len(model.block_names)
    return windows.numel() * width * model.runtime.dtype.itemsize


def _width(model: ModelSpec) -> int:
    """Of a token's hidden state, with all its streams."""
    return max(model.hidden_size, block_inputs(model).layout.width)


def _batch_bytes(model: ModelSpec, windows: Tensor, narrow: int, wide: int) -> int:
    """For one batch, so many tensors of the hidden size, and so many of the widest matrix's."""
    tokens = windows[: model.runtime.batch_size(max(windows.shape[1], 1))].numel()
    widest = max(max(shape) for shape in model.block_shapes.values())
    for experts in find_experts(model.skeleton.get_submodule(model.block_names[-1])).values():
        if isinstance(experts, DispatchedExperts):  # each is handed a copy of the batch
            widest = max(widest, experts.num_experts * experts.hidden_size)
    return tokens * (narrow * _width(model) + wide * widest) * model.runtime.dtype.itemsize


def paused_bytes(model: ModelSpec, windows: Tensor) -> int:
    """What one batch holds while it waits at a matrix."""
    return _batch_bytes(model, windows, 5, 1)


def batch_bytes(model: ModelSpec, windows: Tensor) -> int:
    """The intermediate tensors of one batch inside a block."""
    total, config = _batch_bytes(model, windows, 8, 4), model.skeleton.config.get_text_config()
    if getattr(config, "_attn_implementation", None) == "eager":  # it holds every score
        batch = windows[: model.runtime.batch_size(max(windows.shape[1], 1))]
        total += batch.numel() * batch.shape[1] * getattr(config, "num_attention_heads", 0) * 10
    return total


def statistics_bytes(shape: tuple[int, int], method: Method) -> int:
    """The statistics of a matrix (outputs, inputs)."""
    m, n = shape
    return 4 * n * (n + (min(m, n) if method.target else 0))


def solver_bytes(shape: tuple[int, int], method: Method, device: torch.device) -> int:
    """The most that the solver holds for a matrix (outputs, inputs), its statistics included.

    The group size hardly matters, since the solver bounds the candidates that it holds at once.
    """
    m, n = shape
    strip = min(n, GPU_STRIP_SIZE if device.type == "cuda" else STRIP_SIZE)
    copies = 7 if method.refinement or method.gain or method.searches_grids else 5
    scratch = 4 * (copies * min(m * n, WEIGHTS_AT_ONCE[device.type]) + 4 * strip * n)
    squares = 0.0  # besides H: its factor, or else the order's copy or the descent's in bfloat16
    if method.rounding:
        squares = (not method.factors_in_place) + 0.5 * bool(method.refinement)
        squares = max(squares, method.order_copies_hessian)
    # A wide matrix's shift replaces its statistics. A tall one shares its stage with another.
    targets = 2 * (bool(method.target) and m >= n) + (3 if method.guidance else 0)
    if method.transform:  # T̃, and H̃ beside the H that a stage's other matrices need
        targets, squares = max(targets, 1), squares + (m >= n)
        scratch += gpu_scratch_bytes(2, device) if device.type == "cuda" else 0
    floats, codes = int(4 * (squares * n * n + targets * m * n)), 2 * m * n
    return statistics_bytes(shape, method) + floats + codes + scratch


def expert_count(model: ModelSpec) -> int:
    """In a MoE layer; 1 for a dense model."""
    return max((each.num_experts for each in find_experts(model.skeleton).values()), default=1)


def experts_at_once(runtime: Runtime, shape: tuple[int, int], method: Method, room: float) -> int:
    """How many experts with matrices of (outputs, inputs) are solved as a batch, within `room`."""
    if runtime.device.type != "cuda" or runtime.solves_on_host:
        return 1
    return max(1, min(batch_size(shape, method), int(room / 2 // _in_batch(shape, method))))


def _in_batch(shape: tuple[int, int], method: Method) -> int:
    """One expert of a batch, whose statistics are held twice."""
    return statistics_bytes(shape, method) + solver_bytes(shape, method, torch.device("cuda"))


@dataclass(frozen=True)
class SolverDevices:
    """Where a matrix's statistics are accumulated, and where it is solved."""

    accumulating: torch.device
    solving: torch.device


def solver_devices(
    runtime: Runtime, shape: tuple[int, int], method: Method, room: float
) -> SolverDevices:
    """The GPU for each part that fits its `room` beside the block and a batch; else the host."""
    device = runtime.device
    room = 0 if runtime.solves_on_host else room
    needs = statistics_bytes(shape, method), solver_bytes(shape, method, device)
    return SolverDevices(*(device if count <= room else HOST for count in needs))


def block_bytes(model: ModelSpec, method: Method) -> int:
    """A block that is being quantized: its weights in each model, and its codes."""
    codes = float_block_bytes(model) // model.runtime.dtype.itemsize
    return (1 + method.follows_float_model) * float_block_bytes(model) + codes


def forward_bytes(model: ModelSpec, windows: Tensor, method: Method) -> int:
    """One batch on its way through a block, beside the float model's and their difference."""
    compared = 2 * paused_bytes(model, windows) if method.follows_float_model else 0
    return batch_bytes(model, windows) + compared


def tuning_bytes(model: ModelSpec, windows: Tensor) -> int:
    """Codes, parameters, gradients, Adam's two moments and autograd's copies, in float32."""
    weights = float_block_bytes(model) // model.runtime.dtype.itemsize
    return 8 * 4 * weights + 3 * batch_bytes(model, windows)


def head(model: ModelSpec, method: Method) -> tuple[tuple[int, int], Method]:
    """The shape of the LM head or the embedding, and the parts of `method` that apply to it."""
    applied = replace(method, target=None, guidance=None, scaling=None)
    return model.shapes.get(model.head_name, (model.vocab_size, model.hidden_size)), applied


def sequential_bytes(
    model: ModelSpec, windows: Tensor, method: Method, room: float, with_head: bool = False
) -> dict[str, int]:
    """The peak on `cpu` and on `cuda`, without stored activations. A GPU has `room` in all."""
    kind = model.runtime.device.type
    weights = block_bytes(model, method)
    batch = forward_bytes(model, windows, method)
    peaks = {"cpu": 0, "cuda": 0} | {kind: ends_bytes(model, "front") + float_block_bytes(model)}
    if method.tuning:
        peaks[kind] = max(peaks[kind], weights + tuning_bytes(model, windows))
    others = 0
    if not (method.true_sequential or model.runtime.solves_on_host):
        shapes = {v for k, v in model.matrices(0).items() if ".experts." not in k}
        others = sum(statistics_bytes(shape, method) for shape in shapes)
    steps = [(weights, shape, method) for shape in set(model.block_shapes.values())]
    if with_head:  # packing takes two bytes a weight
        packing = 2 * model.vocab_size * model.hidden_size
        steps.append((ends_bytes(model, "back") + packing, *head(model, method)))
    expert_shapes = {v for k, v in model.block_shapes.items() if ".experts." in k}

    for held, shape, applied in steps:
        where = solver_devices(model.runtime, shape, applied, room - held - batch)
        statistics = statistics_bytes(shape, applied)
        solved = solver_bytes(shape, applied, where.solving)
        if not windows.numel():
            statistics, solved = 0, solved - statistics
        if shape in expert_shapes:
            at_once = experts_at_once(model.runtime, shape, applied, room - held - batch)
            count = min(expert_count(model), at_once)
            solved = count * _in_batch(shape, applied) if count > 1 else solved
        # Statistics accumulate while a batch passes, and are solved when none does.
        while_accumulating = Counter({kind: held + others + batch})
        while_accumulating[where.accumulating.type] += statistics
        while_solving = Counter({kind: held + others})
        while_solving[where.solving.type] += solved
        for each in peaks:
            peaks[each] = max(peaks[each], while_accumulating[each], while_solving[each])
    return peaks


def verification_bytes(model: ModelSpec) -> int:
    return ends_bytes(model) + float_block_bytes(model) + 8 * WEIGHTS_AT_ONCE["cpu"]


def backward_bytes(model: ModelSpec, windows: Tensor) -> int:
    """A backward pass: the head, and a block with all that autograd keeps of a batch."""
    logits = 4 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * model.vocab_size)
    return ends_bytes(model) + float_block_bytes(model) + 3 * batch_bytes(model, windows) + logits


def scoring_bytes(model: ModelSpec, windows: Tensor) -> int:
    """A block, or else two models' heads with a chunk of logits."""
    logits = 6 * 4 * min(LOGITS_AT_ONCE, windows.shape[1] * model.vocab_size)
    block = float_block_bytes(model)
    blocks = block + max(block + batch_bytes(model, windows), ends_bytes(model, "front"))
    return max(2 * ends_bytes(model, "back") + logits, blocks)
