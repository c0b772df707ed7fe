"""A run's settings, as far as they apply to a lone layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quant import methods
from quant.cli.overrides import compose
from quant.cli.parts import SLOTS, split_parts
from quant.config import RunConfig
from quant.errors import Refusal, did_you_mean
from quant.formats import Format, Shape
from quant.formats.gguf.mixes import MIXES
from quant.formats.trellis import TrellisFormat
from quant.pipeline.schemes import check_request, choose_group_size
from quant.solver import CorrectedTarget, HalfQuadraticGrid, Method, Scheme
from quant.solver.storage import Tiles
from quant.utils.console import Fallbacks

_KEYS = (
    *("wbits", "groupsize", "sym", "damp", "act_order", "static_groups"),
    *("method", "without", "target", "backend", "plugins"),
)
_NEED_A_MODEL = ("rotation", "weighting", "augmentation", "guidance", "tuning", "distillation")


@dataclass(frozen=True)
class Request:
    """What the caller asked for: the config, and the parts that were given as objects."""

    config: RunConfig
    objects: dict[str, object]  # by slot
    whole: Method | None  # in the place of the config's method

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Request":
        plain, objects = split_parts(settings)
        for key in plain:
            _check_key(key.partition(".")[0])
        whole = plain.pop("method") if isinstance(plain.get("method"), Method) else None
        if whole and (twice := [*objects, *filter(_is_of_method, plain)]):
            raise Refusal(
                f"{twice[0]} is given beside a `Method`, which has its own. Set it there, with "
                "`dataclasses.replace`."
            )
        return cls(compose("run", RunConfig, plain), objects, whole)

    def method(self, fallbacks: Fallbacks) -> Method:
        """The method, without the parts that need the rest of a model."""
        method = self.whole or self._configured_method(fallbacks)
        off = [slot for slot in _NEED_A_MODEL if getattr(method, slot)]
        off += ["target"] if type(method.target) is CorrectedTarget else []
        if off:
            keys = ", ".join(f"method.{slot}" for slot in off)
            note = f"A lone layer is solved without {keys}, for which a whole model is needed."
            fallbacks.add("setting", note)
        cleared: dict[str, Any] = dict.fromkeys(off)
        return replace(method, **cleared)

    def _configured_method(self, fallbacks: Fallbacks) -> Method:
        named = {slot: methods.naming(part) for slot, part in self.objects.items()}
        config = methods.with_rounding(methods.with_parts(self.config, named))
        slots = [slot for slot in config.target.parts if slot not in self.objects]
        replaced = [f"method.{slot}" for slot in slots if getattr(config.method, slot, None)]
        if replaced and config.method.rounding:
            note = f"target={config.target.name} brings its own parts for {', '.join(replaced)}."
            fallbacks.add("setting", note)
        method = methods.build_method(config, self.objects)
        if lost := [slot for slot in self.objects if getattr(method, slot) is None]:
            reason = "each weight is rounded to nearest" if config.act_order else "act_order=False"
            fallbacks.add("setting", f"method.{lost[0]} is not applied, since {reason}.")
        return method

    def scheme(self, format_: Format, shape: Shape, method: Method, notes: Fallbacks) -> Scheme:
        """Refuses a scheme that does not suit the method, or a matrix of that shape."""
        config = self.config
        size = choose_group_size(config.groupsize, [shape[1]])
        scheme = format_.scheme(config.wbits, size, config.sym)
        check_request(config, format_, scheme)
        if obstacle := method.obstacle(scheme):
            raise Refusal(obstacle)
        _check_shape(format_, scheme, shape)
        if format_.name.removeprefix("gguf_") in MIXES:
            kind = format_.scheme_name(scheme)
            notes.add("target", f"{format_.name} is a mix of types; a lone layer gets {kind}.")
        if scheme.activations:
            note = f"target={format_.name} also rounds a layer's inputs; this layer does not."
            notes.add("target", note)
        has_offsets = scheme.storage.offsets and not scheme.symmetric
        if isinstance(method.grid, HalfQuadraticGrid) and not has_offsets:
            note = "HQQ needs a target such as mlx or gguf_q4_1. The min-max grid takes its place."
            notes.add("setting", note)
        return replace(scheme, activations=None)


def _is_of_method(key: str) -> bool:
    return key.startswith(("method.", "without", "damp", "act_order", "static_groups"))


def _check_key(key: str) -> None:
    if key in _KEYS:
        return
    if key == "device":
        raise Refusal("A lone layer is solved on its own device. Move it there, with `layer.to`.")
    if key in RunConfig.model_fields:
        raise Refusal(
            f"{key} does not apply to a lone layer. Its settings are {', '.join(_KEYS)}, and the "
            "method's parts."
        )
    raise Refusal(f"There is no key {key}. {did_you_mean(key, [*_KEYS, *SLOTS])}".strip())


def _check_shape(format_: Format, scheme: Scheme, shape: Shape) -> None:
    """Trellises, super-blocks and tables of levels are stored in whole blocks."""
    storage, rows, columns = scheme.storage, 1, 1
    if isinstance(format_, TrellisFormat):
        rows = columns = 1 if format_.pads else format_.multiple
    elif scheme.group_size > 0 and (storage.has_super_blocks or format_.method != "gptq"):
        rows = storage.rows if isinstance(storage, Tiles) else 1
        columns = scheme.group_size * storage.super_block_groups
    if shape[0] % rows or shape[1] % columns:
        raise Refusal(
            f"target={format_.name} stores blocks of {rows} × {columns}, which do not divide this "
            f"layer's {shape[0]} × {shape[1]} weights. target=gptq and target=exl3 take any shape."
        )
