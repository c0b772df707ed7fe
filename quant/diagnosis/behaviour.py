"""A short text through the checkpoint and its reference, one block at a time."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from quant.console import progress
from quant.data.named import python_manual
from quant.diagnosis.chart import AGAIN, Chart
from quant.diagnosis.weights import Factors
from quant.errors import some
from quant.formats.reader import Reader
from quant.pipeline.health import is_poor
from quant.pipeline.replay import Shell
from quant.pipeline.store import Store
from quant.source.model import Source
from quant.source.tokenizer import Tokenizer, encode
from quant_eval.diagnosis import relative_error
from quant_eval.perplexity import Scorer
from quant_kernels import PackedLinear, dense

WINDOWS, LENGTH = 2, 256
_HALF_MAX = torch.finfo(torch.half).max


def probe_windows(tokenizer: Tokenizer, model: Source) -> Tensor:
    text = " ".join(" ".join(map(str, python_manual().documents()))[:20000].split())
    length = min(LENGTH, model.context or LENGTH)
    return (
        torch.tensor(encode(tokenizer, text)[: WINDOWS * length]).view(-1, length)
        % model.vocabulary
    )


@torch.no_grad()
def check_behaviour(
    model: Source,
    reference: Source | None,
    windows: Tensor,
    factors: Factors,
    in_half: bool,
    chart: Chart,
) -> dict[str, Any]:
    """The scores, and each packed matrix's error on the inputs that the reference gives it."""
    sources, device = [model, *filter(None, [reference])], model.runtime.device
    streams = [
        Shell(each, "front").embed(windows, Store(device, device, model.folder)) for each in sources
    ]
    errors: dict[str, float] = {}
    for index in progress(range(len(model.block_names)), "Behaviour"):
        blocks, prefix = [each.block(index) for each in sources], model.block_names[index]
        with ExitStack() as hooks:
            for name, module in blocks[0].named_modules(prefix=prefix):
                hooks.enter_context(
                    module.register_forward_hook(partial(_watch, name, in_half, chart))
                )
                if reference and isinstance(module, PackedLinear):
                    theirs = blocks[1].get_submodule(name.removeprefix(f"{prefix}."))
                    hook = partial(_measure, name, module, factors, errors)
                    hooks.enter_context(theirs.register_forward_hook(hook))
            for stream, block in zip(streams, blocks, strict=True):
                stream.advance(block, index)
    shells, scorer = [Shell(each, "back") for each in sources], Scorer()
    hidden = [torch.cat(list(stream.hidden))[:, :-1] for stream in streams]
    for number, window in enumerate(windows):
        own, *other = (
            shell.logits(each[number]) for shell, each in zip(shells, hidden, strict=True)
        )
        scorer.add_window(window[1:], own, other[0] if other else repeat(None))
    return scorer.result() | {"layer_errors": errors}


def _watch(name: str, in_half: bool, chart: Chart, _: nn.Module, __: Any, output: Any) -> None:
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor) or not output.numel() or not output.is_floating_point():
        return
    peak, kinds = float(output.abs().max()), {finding.kind for finding in chart.findings}
    if not peak < torch.inf and "not_finite" not in kinds:
        chart.add(
            "not_finite", name, f"The output of {name} is not finite, even in float32.", AGAIN
        )
    elif in_half and _HALF_MAX < peak < torch.inf and "float16_overflow" not in kinds:
        evidence = f"The output of {name} reaches {peak:.3g}, and float16 ends at {_HALF_MAX:.0f}."
        chart.add(
            "float16_overflow", name, evidence, "Run it with dtype=bfloat16 or dtype=float32."
        )


def _measure(
    name: str,
    packed: PackedLinear,
    factors: Factors,
    errors: dict[str, float],
    layer: Any,
    args: Any,
    _: Tensor,
) -> None:
    x = args[0].reshape(-1, packed.in_features)[1:]  # a first token's huge values would decide all
    weight = factors.undone(name, packed.packed.dequantize().cpu()).to(x)
    if len(x):
        errors[name] = relative_error(dense.linear(x, weight), dense.linear(x, layer.weight)) ** 2


def judge_quality(model: Source, scores: dict[str, Any], chart: Chart) -> None:
    """Where no fault explains a poor model, its grid does."""
    perplexity, reader = scores["perplexity"], model.packed
    schemes = list(reader.schemes.values()) if isinstance(reader, Reader) else []
    if scores["kl"] is None:
        # Trained models stay far below this, and chance is the vocabulary's size.
        if model.vocabulary < 1000 or perplexity < model.vocabulary**0.55:
            return
        evidence = f"Its perplexity on plain English is {perplexity:,.0f}, and no fault was found."
    elif is_poor(scores):
        evidence = (
            f"Its perplexity is {perplexity:,.1f} against the reference's "
            f"{scores['float_perplexity']:,.1f}, and KL is {scores['kl']:.2f}, but the "
            "file is sound."
        )
    else:
        return
    if not schemes or (scores["kl"] is None and min(scheme.bits for scheme in schemes) > 3):
        remedy = "Add reference=MODEL, which shows a wrong tokenizer or a damaged tensor."
        chart.add("unexplained", None, evidence, remedy)
        return
    errors = scores["layer_errors"]
    worst = sorted(errors, key=errors.__getitem__, reverse=True)[:5]
    usual, changes = Counter(schemes).most_common(1)[0][0], []
    changes += [f"wbits={ {2: 3, 3: 4}.get(usual.bits, 8) }"] * (usual.bits < 8)
    changes += ["groupsize=32"] * (not 0 < usual.group_size <= 32)
    changes += ["method=plus"] * (
        "refinement" not in str(getattr(reader, "settings", {}).get("meta"))
    )
    changes += [f"overrides=[{','.join(f'{name}:8' for name in worst[:3])}]"] * bool(worst)
    costs = some(f"{name} ({errors[name]:.0%})" for name in worst)
    evidence += f" The largest errors, as shares of their outputs' energy, are in {costs}." * bool(
        worst
    )
    chart.add(
        "too_coarse",
        next(iter(worst), None),
        evidence,
        f"Quantize again with {' or '.join(changes)}.",
    )
    chart.findings[-1].modules = worst
