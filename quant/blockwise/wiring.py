"""Experiments on a float32 block, which find what a rotation must change in it, and prove that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from quant.blockwise.calls import Call
from quant.blockwise.structure import BlockStructure, close, in_float32, probe
from quant.errors import Refusal
from quant.model.experts import Experts, find_experts
from quant.model.rotated import Wiring
from quant.model.skeleton import Dense
from quant.solver import Rotation
from quant.solver.rotation import Permutation

_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size")  # as attention modules call it


def cannot_rotate(reason: str) -> Refusal:
    return Refusal(
        f"This model's residual stream cannot be rotated: {reason}. Use method.rotation=null, or "
        "HadamardRotation with method.rotation.residual=false to rotate only the values."
    )


def find_norms(module: nn.Module, width: int) -> dict[str, nn.Module]:
    """The modules with a weight for each of `width` channels."""
    modules = module.named_modules()
    return {name: each for name, each in modules if _weight_shape(each) == (width,)}


def gain_offset(name: str, norm: nn.Module) -> float:
    """An RMSNorm's gain less its weight, which is 0 or 1. Any other norm is refused."""
    own: Any = deepcopy(norm).float()
    x = 10 + 10 * torch.randn(1, 4, len(own.weight), generator=torch.Generator().manual_seed(0))
    for offset in (0.0, 1.0):
        if close(own(x), F.rms_norm(x, x.shape[-1:]) * (own.weight + offset)):
            return offset
    raise cannot_rotate(f"{name} is no RMSNorm, and a LayerNorm's mean and bias do not rotate")


def gains(norm: nn.Module) -> Tensor:
    """Of any kind of norm: its weight, plus 1 if it lets its input through at a weight of 0."""
    own = deepcopy(norm).float().cpu()
    weight = own.get_parameter("weight").clone()
    for parameter in own.parameters():
        parameter.zero_()
    return weight + own(torch.arange(float(len(weight)))[None, None]).any()


def find_wiring(block: nn.Module, call: Call, hidden: Tensor, rotation: Rotation) -> Wiring:
    """Learn it from one batch `hidden`, on the CPU. The `block` is used up."""
    structure = probe(block, call, hidden, with_folds=False)  # which leaves it in float32
    generator = torch.Generator().manual_seed(0)
    norms = find_norms(block, hidden.shape[-1])
    for norm in norms.values():  # equal gains would hide which norm a matrix reads
        norm.get_parameter("weight").data.uniform_(0.5, 1.5, generator=generator)
    trial = _Trial(block, in_float32(call), hidden.float(), rotation)
    wiring = _stream(trial, norms) if rotation.residual else Wiring()
    for name, module in block.named_modules() if rotation.values else ():
        pairs = _value_pairs(name, module, structure)
        wiring.add(next(filter(trial.is_unchanged, pairs), Wiring()))
    return wiring


class _Trial:
    """Runs a block on one batch, as it is and with changes."""

    def __init__(self, block: nn.Module, call: Call, hidden: Tensor, rotation: Rotation) -> None:
        self.block, self.hidden, self._call, self.rotation = block, hidden, call, rotation
        self.expected = self.run(hidden)

    def run(self, hidden: Tensor) -> list[Tensor]:
        """What the block adds to `hidden`, and then what else it leaves for later blocks."""
        output, left = self._call.step(self.block, hidden.clone())
        return [output - hidden, *(x.float() for x in tree_leaves(left) if isinstance(x, Tensor))]

    def hooked(self, hooks: dict[str, Callable[..., Any]]) -> Tensor:
        """What it adds, with each named module's `hook(args and kwargs, output)`."""
        with ExitStack() as stack:
            for name, hook in hooks.items():
                register = self.block.get_submodule(name).register_forward_hook
                stack.enter_context(register(partial(_call_hook, hook), with_kwargs=True))
            return self.run(self.hidden)[0]

    def is_unchanged(self, wiring: Wiring) -> bool:
        def turned(x: Tensor) -> Tensor:
            return self.rotation.rotate(x.flatten(0, -2)).view_as(x) if wiring.writers else x

        with _folded(self.block, wiring, self.rotation):
            found = self.run(turned(self.hidden))
        return all(map(close, found, [turned(self.expected[0]), *self.expected[1:]]))


def _call_hook(hook: Callable[..., Any], _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    return hook((args, kwargs), output)


@contextmanager
def _folded(block: nn.Module, wiring: Wiring, rotation: Rotation) -> Iterator[None]:
    """The block with the rotation folded in, in float32. A matrix is changed only while it runs."""
    originals = {name: parameter.data for name, parameter in block.named_parameters()}

    def fold(name: str, tensor: Tensor) -> Tensor:
        copy = tensor.to(torch.float32, copy=True)
        return wiring.fold(name, copy, rotation, lambda norm: originals[f"{norm}.weight"])

    def multiply(name: str, layer: Dense, x: Tensor) -> Tensor:
        bias = None if layer.bias is None else fold(f"{name}.bias", layer.bias)
        return F.linear(x, fold(f"{name}.weight", layer.weight), bias)

    with ExitStack() as undo:
        for name, parameter in block.named_parameters():
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = fold(name, parameter.data)
        for name in {*wiring.readers, *wiring.writers, *wiring.values, *wiring.outputs}:
            if isinstance(layer := block.get_submodule(name), Dense):
                undo.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(multiply, name, layer)  # type: ignore[method-assign]
        yield


def _stream(trial: _Trial, norms: dict[str, nn.Module]) -> Wiring:
    """The norms, readers and writers of the residual stream. Routers are readers like any other."""
    block, width = trial.block, trial.hidden.shape[-1]
    experts = {k: each for k, each in find_experts(block).items() if each.hidden_size == width}
    inside = tuple(f"{name}." for name in experts)
    shapes = {k: _weight_shape(m) for k, m in block.named_modules() if not k.startswith(inside)}
    shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    shapes |= dict.fromkeys(experts, (width, width))
    inputs: dict[str, Tensor] = {}
    normed: dict[str, Tensor] = {}

    def note(name: str, arguments: Any, output: Any) -> None:
        if name in norms:
            normed[name] = output.clone()
        else:
            inputs[name] = tree_leaves(arguments)[0].clone()

    watched = [*norms, *(name for name, shape in shapes.items() if shape[1] == width)]
    trial.hooked({name: partial(note, name) for name in watched})
    readers = {k: norm for k, x in inputs.items() for norm in normed if _is_among(x, normed[norm])}
    frozen = {norm: normed[norm] for norm in readers.values()}
    if is_permutation := isinstance(trial.rotation, Permutation):
        wiring = Wiring(permuted_norms=set(normed))
    elif late := [name for name in normed if name not in frozen and _writes(trial, name, frozen)]:
        raise cannot_rotate(f"{late[0]} is a post-norm, whose gain has no matrix to be folded into")
    else:
        wiring = Wiring({name: gain_offset(name, norms[name]) for name in frozen})
    if not readers:
        raise cannot_rotate("no matrix reads it through a norm")

    for name, norm in readers.items():
        own = _of_experts(name, experts[name], experts[name].readers) if name in experts else [name]
        wiring.readers |= dict.fromkeys(own, None if is_permutation else norm)
    for name, shape in shapes.items():
        may_write = shape[0] == width and (name in experts or name not in readers)
        if may_write and (is_permutation or _writes(trial, name, frozen)):
            moe = experts.get(name)
            wiring.writers.update(_of_experts(name, moe, (moe.writer,)) if moe else [name])
    if not (wiring.writers and trial.is_unchanged(wiring)):
        raise cannot_rotate("a block reads or writes it otherwise than through norms and matrices")
    return wiring


def _weight_shape(module: nn.Module) -> tuple[int, ...]:
    weight = getattr(module, "weight", None)
    return tuple(weight.shape) if isinstance(weight, Tensor) else ()


def _of_experts(prefix: str, experts: Experts, matrices: tuple[str, ...]) -> list[str]:
    return [f"{prefix}.{n}.{matrix}" for n in range(experts.num_experts) for matrix in matrices]


def _is_among(x: Tensor, normed: Tensor) -> bool:
    """Whether each token of x is a multiple of one of `normed`. Llama 4 scales experts' inputs."""
    rows, wanted = (F.normalize(each.flatten(0, -2), eps=1e-30) for each in (x, normed))
    cosines = (rows[rows.any(1)] @ wanted.T).abs().amax(1)
    return len(cosines) > 0 and bool(cosines.min() > 0.9999)


def _writes(trial: _Trial, name: str, frozen: dict[str, Tensor]) -> bool:
    """Whether a vector that is added to the module's output arrives in the stream unturned.

    The norms give their `frozen` outputs, so that later matrices do not respond to it.
    """
    added = trial.expected[0]
    mark = F.normalize(
        torch.randn(added.shape[-1], generator=torch.Generator().manual_seed(0)), 2, 0
    )
    size = added.norm(dim=-1).mean()

    def marked(_: Any, output: Any) -> Any:
        return output + size * mark if isinstance(output, Tensor) else output

    hooks = {norm: partial(lambda y, *_: y.clone(), y) for norm, y in frozen.items()}
    change = trial.hooked({**hooks, name: marked}) - added
    return bool((change @ mark).norm() > 0.999 * change.norm())


def _value_pairs(prefix: str, attention: nn.Module, structure: BlockStructure) -> Iterator[Wiring]:
    """Guesses at the values that an attention module's last matrix reads: the rows of an earlier
    matrix, or the last rows of a fused one, for any number of heads that the queries can share."""
    size = next(filter(None, (getattr(attention, key, None) for key in _HEAD_SIZES)), None)
    children = {f"{prefix}.{name}": _weight_shape(m) for name, m in attention.named_children()}
    order = [name for stage in structure.stages for name in stage if children.get(name)]
    if not (size and order) or children[order[-1]][1] % size:
        return
    *earlier, last = order
    heads = children[last][1] // size
    counts = [size * count for count in range(heads, 0, -1) if heads % count == 0]
    for name in reversed(earlier):
        rows = children[name][0]
        for count in [rows] if rows in counts else (n for n in counts if n < rows):
            yield Wiring(values={name: (slice(rows - count, rows), size)}, outputs={last: size})
