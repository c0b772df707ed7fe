"""The GPTQ safetensors format: four tensors for each matrix, and a `quantization_config`.

Version 1 stores each zero point less one, and readers disagree on a zero point of 0. So we write
it only for symmetric grids, and version 2 otherwise. This module alone knows of the offset.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from quant.errors import Refusal, some
from quant.solver import Scheme
from quant.source.shards import Shards
from quant_kernels import WIDTHS, PackedWeight, pack
from quant_kernels.packing import word_count

PARTS = ("qweight", "qzeros", "scales", "g_idx")


def layout(
    outputs: int, inputs: int, scheme: Scheme
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each of a matrix's tensors."""
    groups = scheme.group_count(inputs)
    return {
        "qweight": ((word_count(inputs, scheme.bits), outputs), torch.int32),
        "qzeros": ((groups, word_count(outputs, scheme.bits)), torch.int32),
        "scales": ((groups, outputs), torch.float16),
        "g_idx": ((inputs,), torch.int32),
    }


def stored_bits(outputs: int, inputs: int, scheme: Scheme) -> int:
    """The size of a matrix's codes, scales and zeros."""
    parts = layout(outputs, inputs, scheme)
    del parts["g_idx"]
    return sum(8 * dtype.itemsize * torch.Size(shape).numel() for shape, dtype in parts.values())


def tensors(name: str, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
    """What the file holds for the module `name`."""
    parts = {part: getattr(weight, part) for part in PARTS}
    if scheme.symmetric:
        parts["qzeros"] = _shifted_zeros(weight, -1)
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def from_tensors(name: str, stored: Mapping[str, Tensor], bits: int, v1: bool) -> PackedWeight:
    """The inverse of `tensors`."""
    qweight, qzeros, scales, g_idx = (stored[f"{name}.{part}"] for part in PARTS)
    weight = PackedWeight(qweight, qzeros, scales, g_idx, bits)
    return PackedWeight(qweight, _shifted_zeros(weight, 1), scales, g_idx, bits) if v1 else weight


def _shifted_zeros(weight: PackedWeight, offset: int) -> Tensor:
    zeros = (weight.zeros().int() + offset) % 2**weight.bits
    return pack(zeros.T, weight.bits).T.contiguous()


def settings(
    scheme: Scheme,
    schemes: Mapping[str, Scheme | None],
    packed_head: bool,
    reordered: bool,
    details: dict[str, Any],
) -> dict[str, Any]:
    """The `quantization_config`: `scheme`, and a rule for each other one or None in `schemes`.

    `reordered` says that groups are not runs of inputs.
    """
    name = "gptq" if scheme.symmetric else "gptq_v2"
    rules: dict[str, Any] = {}
    for module, own in schemes.items():
        if own is None:
            rules[f"-:{re.escape(module)}$"] = {}
        elif own != scheme:
            rules[f"+:{re.escape(module)}$"] = {"bits": own.bits, "group_size": own.group_size}
    exceptions: dict[str, Any] = {"dynamic": rules} if rules else {}
    if None in schemes.values():  # transformers reads no rules, but does match these names' ends
        exceptions["modules_in_block_to_quantize"] = [[k] for k, own in schemes.items() if own]
    return {
        "quant_method": "gptq",
        "bits": scheme.bits,
        "group_size": scheme.group_size,
        "desc_act": reordered,
        "sym": scheme.symmetric,
        "checkpoint_format": name,
        "format": name,
        "lm_head": packed_head,
        **exceptions,
        "pack_dtype": "int32",
        "meta": {"quantizer": [f"quant:{version('quant')}"], **details},
    }


class Reader:
    """The packed matrices of a checkpoint, checked before any kernel sees them."""

    def __init__(self, shards: Shards, config: dict[str, Any]) -> None:
        self.shards, self.config = shards, config
        self.folder = shards.files[0].parent
        self.keys = {key for key in shards.stored if key.rpartition(".")[2] in PARTS}
        self._stored = {name: name for name in sorted({k.rpartition(".")[0] for k in self.keys})}
        kind = config.get("checkpoint_format", config.get("format", "gptq"))
        if kind not in ("gptq", "gptq_v2"):
            raise self._unsound(f"its format is {kind}, and only gptq and gptq_v2 can be read")
        if not self.names:
            raise self._unsound("its config says GPTQ, but it holds no packed tensors")
        self.v1 = kind == "gptq"

    @property
    def names(self) -> Collection[str]:
        return self._stored.keys()

    def rename(self, module_name: Callable[[str], str]) -> None:
        """Go by the model's names from now on, which the names on disk need not be."""
        self._stored = {module_name(name): name for name in self._stored.values()}

    def settings_in_memory(self) -> dict[str, Any]:
        """The config of what `read` returns, whose zero points have no offset."""
        return self.config | {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}

    def _unsound(self, problem: str) -> Refusal:
        return Refusal(f"Cannot load {self.folder}: {problem}. Copy or quantize it again.")

    def scheme(self, name: str) -> Scheme:
        """The config's settings for one module, after the first `dynamic` rule that matches."""
        config = self.config
        try:
            for rule, overrides in (config.get("dynamic") or {}).items():
                if re.match(rule.removeprefix("+:").removeprefix("-:"), self._stored[name]):
                    config = config | overrides
                    break
        except (re.error, AttributeError, TypeError) as error:
            raise self._unsound("the `dynamic` rules in its config are malformed") from error
        bits, size = config.get("bits"), config.get("group_size")
        if type(bits) is not int or bits not in WIDTHS:
            raise self._unsound(f"its config has bits={bits}, not one of {WIDTHS}")
        if type(size) is not int or not (size > 0 or size == -1):
            raise self._unsound(f"its config has group_size={size}")
        return Scheme(bits, size, bool(config.get("sym")))

    def check(self, matrices: dict[str, tuple[int, int]], unused: list[str]) -> None:
        """Compare the headers with the model's `matrices`, and refuse any tensor left over."""
        if strays := [key for key in unused if key.rpartition(".")[2] not in PARTS]:
            raise self._unsound(f"the model has no place for {some(strays)}")
        for name in self.names:
            if name not in matrices:
                raise self._unsound(f"{name} is packed, but the model has no such matrix")
            scheme = self.scheme(name)
            for part, (shape, dtype) in layout(*matrices[name], scheme).items():
                stored = self.shards.stored.get(f"{self._stored[name]}.{part}")
                if stored is None:
                    raise self._unsound(f"{name}.{part} is missing")
                if (stored.shape, stored.dtype) != (shape, dtype):
                    raise self._unsound(
                        f"{name}.{part} is {stored.dtype} {list(stored.shape)}, but bits="
                        f"{scheme.bits} and group_size={scheme.group_size} in its config call for "
                        f"{dtype} {list(shape)}"
                    )

    def read(self, names: Iterable[str]) -> dict[str, PackedWeight]:
        schemes = {name: self.scheme(name) for name in names}
        stored = self.shards.read(
            f"{self._stored[name]}.{part}" for name in schemes for part in PARTS
        )
        weights = {}
        for name, scheme in schemes.items():
            weight = weights[name] = from_tensors(self._stored[name], stored, scheme.bits, self.v1)
            if not weight.scales.isfinite().all():
                raise self._unsound(f"{name}.scales holds a value that is not finite")
            if not torch.equal(weight.g_idx.sort().values.long(), scheme.groups(weight.inputs)):
                raise self._unsound(f"{name}.g_idx does not give each group its share of inputs")
        return weights
