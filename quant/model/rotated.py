"""A `TensorStore` that folds a rotation into a float model's weights as they are read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from quant.model.lazy import LazyModel
from quant.model.store import Stored
from quant.model.weights import Weights
from quant.solver import Rotation
from quant.utils.cache import tensor_digest
from quant.utils.files import digest

_AT_ONCE = 2**19  # weights, so that a strip and its temporaries stay in the cache


@dataclass
class Wiring:
    """The modules that a rotation changes, by name."""

    norms: dict[str, float] = field(default_factory=dict)  # each one's gain less its weight
    readers: dict[str, str | None] = field(default_factory=dict)  # each one's norm; embeddings too
    writers: set[str] = field(default_factory=set)  # they add to the residual stream
    values: dict[str, tuple[slice, int]] = field(default_factory=dict)  # the rows, and head_dim
    outputs: dict[str, int] = field(default_factory=dict)  # they read heads of this head_dim
    permuted_norms: set[str] = field(default_factory=set)  # they keep their gains and biases

    def add(self, other: "Wiring", prefix: str = "") -> None:
        self.norms |= {prefix + name: offset for name, offset in other.norms.items()}
        self.readers |= {prefix + k: norm and prefix + norm for k, norm in other.readers.items()}
        self.permuted_norms |= {prefix + name for name in other.permuted_norms}
        self.writers |= {prefix + name for name in other.writers}
        self.values |= {prefix + name: rows for name, rows in other.values.items()}
        self.outputs |= {prefix + name: size for name, size in other.outputs.items()}

    def fold(
        self, name: str, tensor: Tensor, rotation: Rotation, weight_of: Callable[[str], Tensor]
    ) -> Tensor:
        """Change in place the parameter `name`: a vector, or a matrix [outputs, inputs].

        `weight_of` gives a norm's weight from before the change.
        """
        module, _, attribute = name.rpartition(".")
        if attribute not in ("weight", "bias"):
            return tensor
        if module in self.norms:
            return tensor.fill_(1 - self.norms[module])
        if module in self.permuted_norms:
            return tensor.copy_(rotation.rotate(tensor[None])[0])
        is_turned_twice = module in self.values or module in self.outputs
        work = tensor.float() if is_turned_twice else tensor  # so that it is rounded once
        if attribute == "weight" and module in self.readers:
            norm = self.readers[module]
            gain = weight_of(norm).float() + self.norms[norm] if norm else 1.0
            _rotate_rows(work, rotation, work.shape[1], gain)
        if attribute == "weight" and module in self.outputs:
            _rotate_rows(work, rotation, self.outputs[module])
        columns = work.T if attribute == "weight" and work.dim() == 2 else work[None]
        if module in self.values:
            rows, head_dim = self.values[module]
            _rotate_rows(columns[:, rows], rotation, head_dim)
        if module in self.writers:
            _rotate_rows(columns, rotation, columns.shape[1])
        return tensor.copy_(work)


def _rotate_rows(matrix: Tensor, rotation: Rotation, size: int, gain: Tensor | float = 1.0) -> None:
    """In place, each run of `size` columns by itself."""
    for strip in matrix.split(max(1, _AT_ONCE // matrix.shape[1])):
        strip.copy_(rotation.rotate((strip.float() * gain).reshape(-1, size)).view(strip.shape))


class RotatedStore:
    """A model's parameters, under its own names and in their stored dtypes. Tied ones are apart."""

    def __init__(self, model: LazyModel, wiring: Wiring, rotation: Rotation) -> None:
        self.wiring = wiring
        self._rotation = rotation
        self._weights = weights = model.weights
        modules = model.skeleton.named_modules()
        self._transposed = {f"{name}.weight" for name, each in modules if isinstance(each, Conv1D)}
        self._norms = weights.read(f"{name}.weight" for name in wiring.norms)
        self.files = weights.store.files
        self.stored = {
            name: Stored(self.files[0], tuple(like.shape), weights.stored_dtype(name))
            for name, like in weights.expected.items()
            if name not in weights.aliases or name.removesuffix(".weight") in wiring.readers
        }

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys, aliases = set(names), self._weights.aliases
        tensors = self._weights.read(keys - aliases.keys())
        for name in keys & aliases.keys():
            [tensors[name]] = self._weights.read([aliases[name]]).values()
        for name, tensor in tensors.items():
            view = tensor.T if name in self._transposed else tensor
            self.wiring.fold(name, view, self._rotation, lambda norm: self._norms[f"{norm}.weight"])
        return tensors


class RotatedModel(LazyModel):
    """Computes what `original` does, up to the rounding of its weights to their stored dtypes."""

    def __init__(self, original: LazyModel, wiring: Wiring, rotation: Rotation) -> None:
        fingerprint = original.fingerprint  # which its copies then share
        store = RotatedStore(original, wiring, rotation)
        super().__init__(original, Weights(original, store), None)
        self._original, self.wiring, self.rotation = original, wiring, rotation
        sample = rotation.rotate(torch.arange(float(self.hidden_size))[None])
        changed = sorted({*wiring.readers, *wiring.values})
        self.fingerprint = digest(fingerprint, tensor_digest(sample), changed)

    @property
    def original(self) -> LazyModel:
        return self._original.on(self.runtime)
