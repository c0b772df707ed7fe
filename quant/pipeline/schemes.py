"""Which matrices are quantized, and to which width and group size."""

import re
from dataclasses import dataclass, replace

from quant.config import RunConfig, is_group_size
from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.formats import gptq
from quant.solver import Scheme
from quant.source.outline import Outline
from quant_kernels import WIDTHS


@dataclass(frozen=True)
class Choice:
    default: Scheme  # what the checkpoint's config states; other schemes are its exceptions
    schemes: dict[str, Scheme]  # by full name; a skipped matrix is absent
    free: list[str]  # the matrices whose width no rule has fixed, which `bpw` may choose

    def stored_bits(self, model: Outline) -> int:
        return sum(gptq.stored_bits(*model.shapes[k], scheme) for k, scheme in self.schemes.items())


def choose_schemes(config: RunConfig, source: Outline, fallbacks: Fallbacks) -> Choice:
    names = list(source.block_shapes)
    skipped = {name for pattern in config.skip for name in _matching(pattern, names, "skip")}
    names = [name for name in names if name not in skipped]
    outer = _outer_widths(config, source, fallbacks)
    if not names:
        raise Refusal(f"No matrix in the blocks of {config.model} is left to quantize.")
    widths = [source.shapes[name][1] for name in [*names, *outer]]
    default = Scheme(config.wbits, _group_size(config.groupsize, widths), config.sym)

    ruled: dict[str, Scheme] = {}
    for rule in config.overrides:
        pattern, scheme = _parse(rule, default)
        matched = _matching(pattern, list(source.block_shapes), "overrides")
        if not (fresh := [name for name in matched if name not in ruled and name not in skipped]):
            raise Refusal(
                f"`{rule}` has no effect: skips or earlier rules take all that it matches."
            )
        ruled |= dict.fromkeys(fresh, scheme)
    schemes = {name: ruled.get(name, default) for name in names}
    schemes |= {name: replace(default, bits=bits) for name, bits in outer.items()}
    return Choice(default, schemes, [name for name in names if name not in ruled])


def _matching(pattern: str, names: list[str], key: str) -> list[str]:
    """The names with `pattern` as whole dotted parts, so that `layers.1` misses `layers.10`."""
    body = re.escape(re.sub(r"\*+", "*", pattern)).replace(r"\*", ".*").replace(r"\?", ".")
    found = [name for name in names if re.search(rf"(^|\.){body}(\.|$)", name)]
    if not found:
        raise Refusal(
            f"`{pattern}` in {key} matches no matrix. Names are like {some(names, 7)}; "
            "`*` stands for any text."
        )
    return found


def _parse(rule: str, default: Scheme) -> tuple[str, Scheme]:
    match = re.fullmatch(r"([^:]+):(\d)(?::(-?\d{1,9}))?", rule.replace(" ", ""))
    size = int(match[3]) if match and match[3] else default.group_size
    if not match or int(match[2]) not in WIDTHS or not is_group_size(size):
        raise Refusal(
            f"Cannot use `{rule}` in overrides. Write PATTERN:BITS or PATTERN:BITS:GROUPSIZE, as "
            "in overrides=[down_proj:8,layers.0:4:32], with 2, 3, 4 or 8 bits."
        )
    return match[1], replace(default, bits=int(match[2]), group_size=size)


def _outer_widths(config: RunConfig, source: Outline, fallbacks: Fallbacks) -> dict[str, int]:
    """The embedding's and the head's widths. Tied ones of one width stay one matrix."""
    head, embedding = config.head_bits, config.embedding_bits
    if source.is_tied and embedding and head in (None, embedding):
        head = None
    elif source.is_tied and head:
        fallbacks.add(
            "tensors", f"head_bits={head} unties the head from the embedding; both are stored."
        )
    wanted = {source.embedding_name: embedding, source.head_name: head}
    if odd := [name for name, bits in wanted.items() if bits and name not in source.shapes]:
        raise Refusal(f"{odd[0]} is not a plain matrix. Leave head_bits and embedding_bits unset.")
    return {name: bits for name, bits in wanted.items() if bits}


def _group_size(wanted: int | str, widths: list[int]) -> int:
    if isinstance(wanted, str):
        return next((n for n in (128, 64, 32) if all(width % n == 0 for width in widths)), 128)
    if wanted > max(*widths, 1024):  # other tools take sizes up to 1,024 on any model
        raise Refusal(
            f"groupsize={wanted} is more than the widest layer's {max(widths)} inputs. "
            "Use groupsize=-1 for whole rows."
        )
    return wanted
