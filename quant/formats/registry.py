"""The formats that can be written and read: ours, and those that users register."""

from typing import TypeVar

from quant.errors import Refusal
from quant.formats.awq import AutoRoundAwq, Awq
from quant.formats.base import Format
from quant.formats.compressed_tensors import CompressedTensors
from quant.formats.exl2 import Exl2
from quant.formats.exl3 import Exl3
from quant.formats.gguf import Gguf
from quant.formats.gptq import Gptq
from quant.formats.mlc import Mlc
from quant.formats.mlx import Mlx
from quant.formats.side_files import QUANTIZATION_KEYS
from quant.formats.trellis import TrellisFormat
from quant.formats.vllm import Vllm

F = TypeVar("F", bound=type[Format])

TARGETS: dict[str, type[Format]] = {}  # by the value of `target=`
READERS: dict[str, type[Format]] = {AutoRoundAwq.method: AutoRoundAwq}  # by `quant_method`


def register_format(kind: F) -> F:
    """A class decorator that makes a `Format` available to runs, to export and to `quant.load`.

    A subclass that keeps its parent's `method` is read back by the parent. Defining a class
    again, as a notebook does, replaces it.
    """
    if missing := [key for key in ("targets", "method", "suffixes") if not hasattr(kind, key)]:
        raise Refusal(f"The format {kind.__name__} must set {' and '.join(missing)}.")
    reader = READERS.get(kind.method, kind)
    owners = {f"target={name}": TARGETS.get(name, kind) for name in kind.targets}
    if not issubclass(kind, reader):
        owners[f"method={kind.method}"] = reader
    for name, owner in owners.items():
        if repr(owner) != repr(kind):
            raise Refusal(f"{name} belongs to {owner.__name__}. Give {kind.__name__} another name.")
    TARGETS.update(dict.fromkeys(kind.targets, kind))
    READERS[kind.method] = kind if repr(reader) == repr(kind) else reader
    QUANTIZATION_KEYS.add(kind.config_key)
    return kind


for _kind in (Gptq, Vllm, CompressedTensors, Gguf, Mlc, Exl2, TrellisFormat, Exl3, Mlx, Awq):
    register_format(_kind)
