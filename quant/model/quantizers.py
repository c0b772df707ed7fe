"""Rounding a model's activations as a runtime would: its matrices' inputs, and its KV cache."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from quant.config import ActivationBits
from quant.errors import Refusal
from quant.model.spec import ModelSpec
from quant.solver.activations import FP8_PER_TOKEN, FP8_STATIC, ActivationScheme, Quantizer

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Quantizers:
    """All that rounds a model's activations, by module name."""

    inputs: dict[str, Quantizer] = field(default_factory=dict)  # of matrices
    caches: dict[str, tuple[Quantizer, Quantizer]] = field(default_factory=dict)  # keys, values

    def __bool__(self) -> bool:
        return bool(self.inputs or self.caches)

    def __or__(self, other: "Quantizers") -> "Quantizers":
        return Quantizers(self.inputs | other.inputs, self.caches | other.caches)

    def attach(self, module: nn.Module, prefix: str) -> None:
        """Hook those that lie within `module`, whose name in the model is `prefix`."""
        for name, child in module.named_modules(prefix=prefix) if self else ():
            if name in self.inputs:
                child.register_forward_pre_hook(partial(_change_input, self.inputs[name]))
            if name in self.caches:
                hook_cache(child, *self.caches[name])

    def outside(self, blocks: list[str]) -> "Quantizers":
        """Those of the LM head, whose inputs another tool may have had rounded."""
        inside = tuple(f"{name}." for name in blocks)
        return Quantizers({k: each for k, each in self.inputs.items() if not k.startswith(inside)})

    def simulating(
        self,
        model: ModelSpec,
        matrices: Iterable[str],
        abits: ActivationBits,
        kv_bits: ActivationBits,
    ) -> "Quantizers":
        """With `abits` for the inputs of `matrices`, and `kv_bits`, where those are not None."""
        inputs, caches = self.inputs, self.caches
        if abits:
            scheme = input_scheme(abits)
            inputs = dict.fromkeys(matrices, Quantizer(scheme)) if scheme else {}
        if kv_bits:
            scheme = cache_scheme(kv_bits)
            if scheme is None:
                caches = {}
            elif scheme != self.cache_scheme:  # a runtime's FP8 cache has a scale of 1 by default
                quantizer = Quantizer(scheme, scheme.static_scale(0))
                caches = dict.fromkeys(find_caches(model), (quantizer, quantizer))
        return Quantizers(inputs, caches)

    @property
    def cache_scheme(self) -> ActivationScheme | None:
        return next((keys.scheme for keys, _ in self.caches.values()), None)


def input_scheme(abits: ActivationBits) -> ActivationScheme | None:
    """What `abits=` stands for: a symmetric scale for each token."""
    if abits == "fp8":
        return FP8_PER_TOKEN
    return None if abits is None or abits == 16 else ActivationScheme(abits)


def cache_scheme(kv_bits: ActivationBits) -> ActivationScheme | None:
    """What `kv_bits=` stands for. Integers have a scale and a zero point for each head's token."""
    if kv_bits == "fp8":
        return FP8_STATIC
    return None if kv_bits is None or kv_bits == 16 else ActivationScheme(kv_bits, symmetric=False)


def _change_input(change: Change, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return change(args[0]), *args[1:]


def find_caches(model: ModelSpec) -> list[str]:
    """The names of the attention modules that hand keys and values to the KV cache."""
    found = [
        name
        for block in model.block_names
        for name, module in model.skeleton.get_submodule(block).named_modules(prefix=block)
        if cache_argument(module)
    ]
    if not found:
        kind = type(model.skeleton).__name__
        raise Refusal(f"{kind} has no KV cache that can be rounded. Leave kv_bits unset.")
    return found


def cache_argument(module: nn.Module) -> str | None:
    """The name of the cache that it calls `update` on. Recurrent layers use other methods."""
    code = inspect.unwrap(type(module).forward).__code__
    names = code.co_varnames[: code.co_argcount] if "update" in code.co_names else ()
    return next((name for name in names if name in ("cache", "layer_past")), None)


def hook_cache(attention: nn.Module, keys: Change, values: Change) -> RemovableHandle:
    """Change keys and values [batch, heads, tokens, head_dim] on their way into the cache.

    Keys are then past their rotary positions. It also works where no cache is kept.
    """
    name = cache_argument(attention)
    position = list(inspect.signature(attention.forward).parameters).index(str(name))
    hook = partial(_replace_cache, str(name), position, partial(_ChangingCache, keys, values))
    return attention.register_forward_pre_hook(hook, with_kwargs=True)


def _replace_cache(
    name: str, position: int, wrap: Callable[[Any], Any], _: nn.Module, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    if position < len(args):
        return (*args[:position], wrap(args[position]), *args[position + 1 :]), kwargs
    return args, kwargs | {name: wrap(kwargs.get(name))}


class _ChangingCache:
    """Stands in for transformers' `Cache`, or for None."""

    def __init__(self, keys: Change, values: Change, cache: Any) -> None:
        self._cache, self._keys, self._values = cache, keys, values

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        changed = self._keys(keys), self._values(values)
        return changed if self._cache is None else self._cache.update(*changed, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return 0 if self._cache is None else self._cache.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._cache is None and not name.startswith("_"):
            raise Refusal(
                f"This model's attention also uses its cache's `{name}`, so its keys and values "
                "cannot be rounded. Leave kv_bits unset."
            )
        return getattr(self._cache, name)
