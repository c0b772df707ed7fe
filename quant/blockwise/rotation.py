"""Rotating a whole model, and checking that its output is unchanged."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from quant.blockwise.replay import ModelEnds, random_tokens
from quant.blockwise.verify import TOKENS, verify
from quant.blockwise.wiring import cannot_rotate, find_norms, find_wiring, gain_offset, gains
from quant.errors import Refusal, some
from quant.model import LazyModel
from quant.model.block_inputs import refusing_failures
from quant.model.rotated import RotatedModel, Wiring
from quant.solver import Rotation, SortedChannels
from quant.solver.rotation import Permutation


@torch.no_grad()
def rotated(source: LazyModel, rotation: Rotation | SortedChannels) -> RotatedModel:
    """The float model with `rotation` folded in. It is refused if that would change a block."""
    if source.towers and (isinstance(rotation, SortedChannels) or rotation.residual):
        raise cannot_rotate(f"{some(source.towers)} would write to it unrotated")
    on_cpu = source.on(replace(source.runtime, device=torch.device("cpu")))
    with refusing_failures(source):
        if isinstance(rotation, SortedChannels):
            rotation = rotation.permutation(gains(_final_norm(on_cpu)[1]))
        wiring = _wiring(on_cpu, rotation)
    if not (wiring.writers or wiring.values):
        raise Refusal(
            "No matrix of this model makes values that can be rotated. Use method.rotation=null."
        )
    return RotatedModel(source, wiring, rotation)


def _wiring(source: LazyModel, rotation: Rotation) -> Wiring:
    """Blocks that are built alike are probed once, unless they hand something on to others."""
    tokens, _ = random_tokens(source, TOKENS, seed=0)
    hidden, calls, carried = ModelEnds(source, "front").embed_batch(tokens)
    if rotation.residual and hidden.shape[-1] != source.hidden_size:
        raise cannot_rotate("it is not one stream as wide as the embedding")
    wiring, by_kind = Wiring(), dict[object, Wiring]()
    are_linked = any(call.slots for call in calls)
    for index, name in enumerate(source.block_names):
        built = repr(source.skeleton.get_submodule(name)), repr(source.matrices(index))
        if (kind := index if are_linked else built) not in by_kind:
            block, call = source.block(index), calls[index].giving(carried)
            output, left = call.step(block, hidden.clone())
            if not output.isfinite().all():
                verify(source, with_folds=False)  # which names the cause
            carried.update(left)
            by_kind[kind] = find_wiring(block, call, hidden, rotation)
            del block
        wiring.add(by_kind[kind], f"{name}.")
    if rotation.residual:
        wiring.add(_ends(source, rotation))
    return wiring


def _final_norm(source: LazyModel) -> tuple[str, nn.Module]:
    """The one norm between the last block and the LM head, and its name."""
    ends = ModelEnds(source, "back")
    norms, called = find_norms(ends.model, source.hidden_size), list[str]()
    with ExitStack() as hooks:
        for name, norm in norms.items():
            note = partial(lambda name, *_: called.append(name), name)
            hooks.enter_context(norm.register_forward_hook(note))
        tokens, _ = random_tokens(source, TOKENS, seed=0)
        ends.logits(ModelEnds(source, "front").embed_batch(tokens)[0][:, :1])
    if len(called) != 1 or source.head_name not in source.shapes:
        raise cannot_rotate("outside the blocks it does not pass just one norm and a plain LM head")
    return called[0], norms[called[0]]


def _ends(source: LazyModel, rotation: Rotation) -> Wiring:
    """The embeddings, the final norm and the LM head."""
    final, norm = _final_norm(source)
    if isinstance(rotation, Permutation):
        head: dict[str, str | None] = {} if source.is_tied else {source.head_name: None}
        wiring = Wiring(readers=head, permuted_norms={final})
    else:
        wiring = Wiring({final: gain_offset(final, norm)}, {source.head_name: final})
    for name in (source.embedding_name, *source.other_embeddings):
        if source.skeleton.get_parameter(f"{name}.weight").shape[1] == source.hidden_size:
            wiring.readers[name] = None
    return wiring


@torch.no_grad()
def check_unchanged(model: RotatedModel) -> None:
    """Compare the embedding, each block and the logits with the original's, as the run reads them.

    Each gets the original's input, so that rounding errors do not add up. The median token is
    judged, since rounding may send one to another expert.
    """
    original, dtype = model.original, model.runtime.dtype
    dtypes = {dtype, *(each.dtype for each in model.weights.store.stored.values())}
    tolerance = max(1e-3, *(8 * torch.finfo(each).eps for each in dtypes if each.is_floating_point))

    def turned(x: Tensor) -> Tensor:
        if not model.wiring.writers:
            return x.clone()
        return model.rotation.rotate(x.flatten(0, -2).float().cpu()).view_as(x).to(x)

    def pairs() -> Iterator[tuple[str, Tensor, Tensor]]:
        tokens, _ = random_tokens(model, TOKENS, seed=0)
        hidden, calls, carried = ModelEnds(original, "front").embed_batch(tokens)
        yield "the embedding", ModelEnds(model, "front").embed_batch(tokens)[0], turned(hidden)
        for index, name in enumerate(model.block_names):
            call = calls[index].giving(carried)
            found = call.run(model.block(index), turned(hidden))
            hidden, left = call.step(original.block(index), hidden)
            carried.update(left)
            yield name, found, turned(hidden)
        found = ModelEnds(model, "back").logits(turned(hidden))
        yield "the LM head", found, ModelEnds(original, "back").logits(hidden)

    for name, found, expected in pairs():
        found, expected = (x.float().nan_to_num(neginf=0) for x in (found, expected))
        error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nanmedian())
        if error > tolerance:
            raise Refusal(
                f"The rotation changes the output of {name} by {error:.1%} in {dtype}. Use "
                "method.rotation.residual=false to rotate only the values, or method.rotation=null."
            )
