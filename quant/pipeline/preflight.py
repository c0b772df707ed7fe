"""Everything that can be known before the first block: checked, and gathered into a plan."""

import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from quant.config import RunConfig
from quant.console import Fallbacks, size
from quant.data.calibration import Calibration, load_calibration
from quant.data.evaluation import TestSet, load_test_sets
from quant.errors import Refusal, some
from quant.files import digest
from quant.formats import gptq, open_model
from quant.pipeline import methods, needs
from quant.pipeline.journal import Journal, check_apart
from quant.pipeline.memory import Budget
from quant.pipeline.sampling import encode_prompt
from quant.pipeline.survey import BlockPlan, survey
from quant.solver import Method, Scheme
from quant.source.model import Source


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    source: Source
    method: Method
    scheme: Scheme
    shapes: dict[str, tuple[int, int]]  # the (outputs, inputs) of each matrix to quantize
    blocks: list[BlockPlan]
    calibration: Calibration
    test_sets: dict[str, TestSet]
    journal: Journal

    def stored_bits(self) -> int:
        return sum(gptq.stored_bits(*shape, self.scheme) for shape in self.shapes.values())

    def weight_count(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.shapes.values())

    def summary(self) -> dict[str, Any]:
        weights = self.source.weights
        kept = (
            weights.expected.keys() - weights.aliases - {f"{name}.weight" for name in self.shapes}
        )
        floats = sum(weights.expected[name].numel() for name in kept)
        itemsize = max(weights.shards.stored.values(), key=lambda s: s.nbytes).dtype.itemsize
        indices = 4 * sum(inputs for _, inputs in self.shapes.values())
        return {
            "blocks": len(self.blocks),
            "matrices": len(self.shapes),
            "groupsize": self.scheme.group_size,
            "float_share": floats / (floats + self.weight_count()),
            "checkpoint_bytes": self.stored_bits() // 8 + indices + floats * itemsize,
        }


def preflight(config: RunConfig, out_is_parent: bool, fallbacks: Fallbacks) -> Plan:
    """Cheap checks come first. Nothing is written but the cache."""
    method = methods.build_method(config)
    source = _open_float(config, fallbacks)
    out = Path(config.out or "outputs").expanduser()
    check_apart(out, source.folder)

    shapes = {
        f"{block}.{name}": shape
        for index, block in enumerate(source.block_names)
        for name, shape in source.matrices(index).items()
    }
    if not shapes:
        raise Refusal(f"The blocks of {config.model} hold no linear layers to quantize.")
    widths = [inputs for _, inputs in shapes.values()]
    scheme = Scheme(config.wbits, _group_size(config.groupsize, widths), config.sym)

    test_sets = load_test_sets(config.eval, source, fallbacks)
    for prompt in config.eval.prompts:
        encode_prompt(source, prompt)
    free = Budget.measure(config, source.runtime.device).on_device
    calibration = load_calibration(config, source, max(widths), free, fallbacks)

    identity = {
        "model": source.fingerprint,
        "calibration": calibration.record["fingerprint"],
        "scheme": asdict(scheme),
        "method": methods.describe(method),
        "target": config.target.name,
        "dtype": config.dtype,
    }
    if out_is_parent or config.out is None:
        name = re.sub(r"[^\w.-]+", "-", Path(config.model).expanduser().resolve().name)
        out /= f"{name}-{digest(identity)[:8]}"
    journal = Journal(out, identity)
    journal.check()

    needs.check(config, source, calibration.windows, [each.windows for each in test_sets.values()])
    with torch.no_grad():
        blocks = survey(source)
    plan = Plan(config, source, method, scheme, shapes, blocks, calibration, test_sets, journal)
    if not journal.checkpoint.exists():
        _check_disk(out, plan.summary()["checkpoint_bytes"] + plan.stored_bits() // 8)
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


def _group_size(wanted: int | str, widths: list[int]) -> int:
    if isinstance(wanted, str):
        return next((n for n in (128, 64, 32) if all(width % n == 0 for width in widths)), 128)
    if wanted > max(*widths, 1024):  # other tools take sizes up to 1,024 on any model
        raise Refusal(
            f"groupsize={wanted} is more than the widest layer's {max(widths)} inputs. "
            "Use groupsize=-1 for whole rows."
        )
    return wanted


def _check_disk(out: Path, needed: int) -> None:
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    written = sum(file.stat().st_size for file in out.glob("journal/block-*"))
    if (free := shutil.disk_usage(nearest).free) < needed - written:
        raise Refusal(
            f"The run needs {size(needed)} at {out}, and {size(free)} is free. "
            "Make room, or choose another out."
        )
