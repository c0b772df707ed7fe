"""Everything that can be known before the first block: checked, and gathered into a plan."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path

from quant.config import RunConfig
from quant.console import Fallbacks, size
from quant.data.calibration import load_calibration
from quant.data.evaluation import load_test_sets
from quant.errors import Refusal, some
from quant.files import digest
from quant.formats import open_model
from quant.pipeline import methods, needs, widths
from quant.pipeline.guides import MAX_ROWS
from quant.pipeline.journal import Journal, check_apart
from quant.pipeline.memory import Budget
from quant.pipeline.plan import Plan
from quant.pipeline.sampling import encode_prompt
from quant.pipeline.schemes import choose_schemes
from quant.pipeline.survey import survey
from quant.source.model import Source

_WIDTH_KEYS = {"bpw", "overrides", "skip", "head_bits", "embedding_bits"}


def preflight(config: RunConfig, out_is_parent: bool, fallbacks: Fallbacks) -> Plan:
    """Cheap checks come first. Nothing is written but the cache."""
    method = methods.build_method(config)
    source = _open_float(config, fallbacks)
    out = Path(config.out or "outputs").expanduser()
    check_apart(out, source.folder)

    choice = choose_schemes(config, source, fallbacks)
    if config.bpw is not None:
        choice = widths.provisional(choice, source, config.bpw)
    test_sets = load_test_sets(config.eval, source, fallbacks)
    for prompt in config.eval.prompts:
        encode_prompt(source, prompt)
    free = Budget.measure(config, source.runtime.device).on_device
    widest = max(source.shapes[name][1] for name in choice.schemes)
    calibration = load_calibration(config, source, widest, free, fallbacks)
    if method.augmentation and len(calibration.given):
        calibration = calibration.with_room(method.augmentation.added(*calibration.given.shape))

    identity = {
        "model": source.fingerprint,
        "calibration": calibration.fingerprint,
        "seed": config.seed if len(calibration.own) else None,
        "scheme": asdict(choice.default),
        **config.model_dump(include=_WIDTH_KEYS),
        "method": methods.describe(method),
        "target": config.target.name,
        "dtype": config.dtype,
    }
    if out_is_parent or config.out is None:
        name = re.sub(r"[^\w.-]+", "-", Path(config.model).expanduser().resolve().name)
        out /= f"{name}-{digest(identity)[:8]}"
    journal = Journal(out, identity)
    journal.check()

    needs.check(
        config, source, method, calibration.windows, [each.windows for each in test_sets.values()]
    )
    blocks = survey(source, with_folds=bool(method.scaling))
    plan = Plan(config, source, method, choice, blocks, calibration, test_sets, journal)
    _check_packable(plan)
    if not journal.checkpoint.exists():
        _check_disk(plan)
    return plan


def _open_float(config: RunConfig, fallbacks: Fallbacks) -> Source:
    source = open_model(config.model, config.device, config.dtype, config.backend)
    if source.packed:
        raise Refusal(f"{config.model} is already quantized. Name its float original.")
    source.tokenizer  # noqa: B018 - a checkpoint without one would be of no use
    if unused := source.weights.unused:
        fallbacks.add(
            "tensors",
            f"transformers' {type(source.skeleton).__name__} has no place for {some(unused)}: "
            "they are neither run nor saved.",
        )
    if source.weights.untied:
        fallbacks.add("tensors", "The config ties tensors that differ; both are kept, untied.")
    return source


def _check_packable(plan: Plan) -> None:
    for prefix, block in zip(plan.source.block_names, plan.blocks, strict=True):
        if bypassed := [name for name in block.bypassed if f"{prefix}.{name}" in plan.schemes]:
            raise Refusal(
                f"{prefix} reads the weights of {some(bypassed)} directly, so they cannot be "
                f"packed. Add skip=[{','.join(bypassed)}]."
            )


def _check_disk(plan: Plan) -> None:
    """Room for the checkpoint, the journal, and what a backward pass keeps of each block."""
    out, source = plan.journal.out, plan.source
    needed = plan.summary()["checkpoint_bytes"] + plan.stored_bits() // 8
    if plan.method.guidance or plan.config.bpw:
        needed += (len(plan.blocks) + 1) * needs.hidden(source, plan.calibration.windows)
    if plan.method.guidance:
        needed += sum(
            4 * m * m for m, _ in source.block_shapes.values() if m <= MAX_ROWS * source.width
        )
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    written = sum(file.stat().st_size for file in out.glob("journal/*.safetensors"))
    if (free := shutil.disk_usage(nearest).free) < needed - written:
        raise Refusal(
            f"The run needs {size(needed)} at {out}, and {size(free)} is free. "
            "Make room, or choose another out."
        )
