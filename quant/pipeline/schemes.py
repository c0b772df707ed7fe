"""Which matrices are quantized, and to which bit-width and group size."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from quant.config import RunConfig, is_group_size
from quant.errors import Refusal, some
from quant.formats import Format, format_of
from quant.model import LazyModel, ModelSpec
from quant.model.quantizers import cache_scheme, find_caches
from quant.solver import ActivationScheme, Distillation, Scheme
from quant.utils.console import Fallbacks


@dataclass(frozen=True)
class Schemes:
    """The scheme of each matrix, and the format that will store them."""

    default: Scheme  # what the checkpoint's config states; other schemes are its exceptions
    by_name: dict[str, Scheme]  # by module name; a matrix that stays in float is absent
    free: list[str]  # the matrices whose bit-width no rule has fixed, which `bpw` may choose
    format: Format
    cache: ActivationScheme | None = None  # of the KV cache, if the format stores its scales

    @property
    def has_static_scales(self) -> bool:
        """Whether the checkpoint holds scales for activations, which must be calibrated."""
        schemes = [self.cache, *(scheme.activations for scheme in self.by_name.values())]
        return any(scheme and scheme.is_calibrated for scheme in schemes)

    def stored_bits(self, model: ModelSpec, with_indices: bool = False) -> int:
        sizes = ((model.shapes[name], scheme) for name, scheme in self.by_name.items())
        return sum(self.format.stored_bits(*each, with_indices) for each in sizes)

    def float_names(self, model: LazyModel) -> set[str]:
        """The tensors that the checkpoint holds in float."""
        packed = {f"{name}.weight" for name in self.by_name}
        return model.weights.expected.keys() - model.weights.aliases - packed

    def checkpoint_bytes(self, model: ModelSpec) -> int:
        """Of its tensors. Without the model's weights, only the packed ones are counted."""
        packed = self.stored_bits(model, with_indices=True) // 8
        if not isinstance(model, LazyModel):
            return packed
        floats = sum(model.weights.expected[name].numel() for name in self.float_names(model))
        largest = max(model.weights.store.stored.values(), key=lambda stored: stored.nbytes)
        return packed + floats * largest.dtype.itemsize

    def packs_embedding_or_head(self, model: ModelSpec) -> bool:
        return not self.by_name.keys() <= model.block_shapes.keys()

    def call_for(self, distillation: Distillation) -> bool:
        """Whether any matrix has few enough bits for it."""
        least = min(scheme.bits for scheme in self.by_name.values())
        return least <= getattr(distillation, "up_to_bits", least)

    def at_bits(self, bits: int) -> Scheme:
        return self.format.scheme(bits, self.default.group_size, self.default.symmetric)

    def option(self, model: ModelSpec, name: str, bits: int) -> Scheme:
        """What a bit-width of the format stands for in a matrix that is `free`."""
        return self.format.fallback(model, name, self.at_bits(bits)) or self.at_bits(bits)

    def as_released(self, model: ModelSpec) -> "Schemes":
        """The first release took the dtype that a run computes in for the model's own."""
        format_ = replace(self.format, dtype=model.runtime.dtype)

        def moved(scheme: Scheme) -> Scheme:
            return format_.scheme(scheme.bits, scheme.group_size, scheme.symmetric)

        by_name = {name: moved(scheme) for name, scheme in self.by_name.items()}
        return replace(self, default=moved(self.default), by_name=by_name, format=format_)


def choose_schemes(config: RunConfig, source: ModelSpec, fallbacks: Fallbacks) -> Schemes:
    names, format_ = list(source.block_shapes), format_of(config.target, source)
    skipped = {name for pattern in config.skip for name in matching(pattern, names, "skip")}
    names = [name for name in names if name not in skipped]
    outer = _outer_bits(config, source, format_, fallbacks)
    if not names:
        raise Refusal(f"No matrix in the blocks of {config.model} is left to quantize.")
    in_features = [source.shapes[name][1] for name in [*names, *outer]]
    size = choose_group_size(config.groupsize, in_features)
    default = format_.scheme(config.wbits, size, config.sym)
    check_request(config, format_, default)

    ruled: dict[str, Scheme] = {}
    for rule in config.overrides:
        pattern, scheme = _parse(rule, default, format_)
        matched = matching(pattern, list(source.block_shapes), "overrides")
        if not (fresh := [name for name in matched if name not in ruled and name not in skipped]):
            reason = "skips or earlier rules take all that it matches"
            raise Refusal(f"`{rule}` has no effect: {reason}.")
        ruled |= dict.fromkeys(fresh, scheme)
    mix = format_.mix(source)
    wanted = {name: ruled.get(name) or mix.get(name, default) for name in names}
    for name, bits in outer.items():
        scheme = format_.scheme(bits, default.group_size, config.sym)
        wanted[name] = replace(scheme, activations=None)  # only the blocks round their inputs
    schemes = _fitted(wanted, source, format_, fallbacks)
    free = [name for name in names if name in schemes and name not in ruled]
    if cache := cache_scheme(config.kv_bits):
        find_caches(source)  # which refuses a model that has none
        cache = cache if format_.stores_cache(source, cache) else None
    return Schemes(default, schemes, free, format_, cache)


def _fitted(
    wanted: dict[str, Scheme | None], source: ModelSpec, format_: Format, fallbacks: Fallbacks
) -> dict[str, Scheme]:
    """With the format's fallback for each matrix whose shape does not fit its scheme."""
    schemes, replaced = {}, defaultdict(list)
    for name, scheme in wanted.items():
        if fitted := scheme and format_.fallback(source, name, scheme):
            schemes[name] = fitted
        if scheme and fitted != scheme:
            instead = format_.scheme_name(fitted) if fitted else "floats"
            replaced[f"{instead} in place of {format_.scheme_name(scheme)}"].append(name)
    if replaced:
        changes = "; ".join(f"{change}, as in {names[0]}" for change, names in replaced.items())
        fallbacks.add("target", f"Where a type's block size does not divide the inputs: {changes}.")
    return schemes


def check_request(config: RunConfig, format_: Format, default: Scheme) -> None:
    """Refuse settings that the format would otherwise have to ignore."""
    needed = {
        "wbits": config.target.bits or config.wbits,
        "groupsize": "auto" if config.groupsize == "auto" else default.group_size,
        "sym": default.symmetric,
        "static_groups": config.static_groups or not format_.reorders,
    }
    if wrong := {key: value for key, value in needed.items() if getattr(config, key) != value}:
        wanted = " and ".join(f"{key}={str(value).lower()}" for key, value in wrong.items())
        raise Refusal(f"target={format_.name} needs {wanted}. Leave {some(wrong)} unset.")


def matching(pattern: str, names: list[str], key: str) -> list[str]:
    """The names with `pattern` as whole dotted parts, so that `layers.1` misses `layers.10`."""
    body = re.escape(re.sub(r"\*+", "*", pattern)).replace(r"\*", ".*").replace(r"\?", ".")
    found = [name for name in names if re.search(rf"(^|\.){body}(\.|$)", name)]
    if not found:
        raise Refusal(
            f"`{pattern}` in {key} matches no matrix. Names are like {some(names, 7)}; "
            "`*` stands for any text."
        )
    return found


def _parse(rule: str, default: Scheme, format_: Format) -> tuple[str, Scheme]:
    match = re.fullmatch(r"([^:]+):(\d)(?::(-?\d{1,9}))?", rule.replace(" ", ""))
    size = int(match[3]) if match and match[3] else default.group_size
    if not match or int(match[2]) not in format_.bit_widths or not is_group_size(size):
        raise Refusal(
            f"Cannot use `{rule}` in overrides. Write PATTERN:BITS or PATTERN:BITS:GROUPSIZE, as "
            f"in overrides=[down_proj:8,layers.0:4:32], with bits from {format_.bit_widths}."
        )
    scheme = format_.scheme(int(match[2]), size, default.symmetric)
    if match[3] and scheme.group_size != size:
        reason = f"target={format_.name} chooses the group size itself"
        raise Refusal(f"{reason}: take it out of `{rule}`.")
    return match[1], scheme


def _outer_bits(
    config: RunConfig, source: ModelSpec, format_: Format, fallbacks: Fallbacks
) -> dict[str, int]:
    """The bit-widths of the embeddings and the LM head. Tied ones that agree stay one matrix."""
    usual = {
        name: bits or config.wbits for name, bits in format_.default_outer_bits(source).items()
    }
    head = config.head_bits or usual.pop(source.head_name, None)
    embedding = config.embedding_bits or usual.pop(source.embedding_name, None)
    if source.is_tied and embedding and head in (None, embedding):
        head = None
    elif source.is_tied and head:
        note = f"head_bits={head} unties the head from the embedding; both are stored."
        fallbacks.add("tensors", note)
    wanted = usual | {source.embedding_name: embedding, source.head_name: head}
    if odd := [name for name, bits in wanted.items() if bits and name not in source.shapes]:
        raise Refusal(f"{odd[0]} is not a plain matrix. Leave head_bits and embedding_bits unset.")
    return {name: bits for name, bits in wanted.items() if bits}


def choose_group_size(wanted: int | str, in_features: list[int]) -> int:
    if isinstance(wanted, str):
        return next((n for n in (128, 64, 32) if all(count % n == 0 for count in in_features)), 128)
    if wanted > max(*in_features, 1024):  # other tools take sizes up to 1,024 on any model
        raise Refusal(
            f"groupsize={wanted} is more than the widest layer's {max(in_features)} inputs. "
            "Use groupsize=-1 for whole rows."
        )
    return wanted
