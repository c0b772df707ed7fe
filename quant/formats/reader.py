"""The packed matrices of a checkpoint in any format, checked before a kernel sees them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from quant.errors import some
from quant.formats.base import Format, InvalidCheckpoint, StoredScales
from quant.formats.trellis import OtherTrellis
from quant.model import LazyModel, ModelSpec, TensorStore
from quant.model.lazy import Matrix
from quant.model.weights import Weights
from quant.solver import Scheme
from quant_kernels import Backend, TrellisWeight


def packed_keys(format: Format, store: TensorStore) -> set[str]:
    """The names of the stored tensors that belong to packed matrices."""
    return format.packed_keys(store.stored)


def lazy_model(
    spec: ModelSpec,
    store: TensorStore,
    format: Format | None = None,
    settings: dict[str, Any] | None = None,
) -> LazyModel["Reader"]:
    """The model whose weights `store` holds: packed in `format`, or without one as floats."""
    keys = packed_keys(format, store) if format else ()
    modules = sorted({key.rpartition(".")[0] for key in keys})
    if format is None or (format.method == "gguf" and not modules):  # as in an F16 file
        return LazyModel(spec, Weights(spec, store), None)
    if not modules:
        with _locating_faults(store):
            problem = f"its config says {format.method}, but it holds no packed tensors"
            raise InvalidCheckpoint(problem)
    on_disk = {spec.names.of_module(module): module for module in modules}
    floats = Weights(spec, store, on_disk)
    reader = Reader(format, settings or {}, spec, floats, on_disk)
    backend = _backend_for(reader.schemes.values(), spec.runtime.backend)
    return LazyModel(spec, floats, reader).on(replace(spec.runtime, backend=backend))


def _backend_for(schemes: Iterable[Scheme], wanted: Backend) -> Backend:
    codebooks = dict.fromkeys(scheme.codebook for scheme in schemes)
    for codebook in codebooks:
        if isinstance(codebook, OtherTrellis) and wanted.name != "reference":
            reason = f"the {wanted.name} back end has no kernel for {codebook}."
            return Backend("reference", f"plain torch, which is slower: {reason}")
    return wanted.for_codebooks(*codebooks)


class Reader:
    """Decodes the packed matrices that are stored beside a model's `floats`."""

    def __init__(
        self,
        format: Format,
        settings: dict[str, Any],
        spec: ModelSpec,
        floats: Weights,
        on_disk: dict[str, str],
    ) -> None:
        """Compares every header with the `spec`, and refuses any tensor that is left over."""
        self.format = format
        self.settings = settings  # the config's quantization settings
        self.store = floats.store
        self.on_disk = on_disk  # each matrix's name in the files, by its name in the model
        self.keys = packed_keys(format, self.store)
        self.keys.update(filter(self._is_zero_bias, floats.unused))
        self._shapes = spec.shapes
        self.schemes = {name: self._scheme(name) for name in on_disk}
        scales = StoredScales(spec, self.store, floats.unused)
        with _locating_faults(self.store):
            self.quantizers = format.stored_quantizers(settings, self.schemes, scales)
            self.keys |= scales.used
            if strays := [key for key in floats.unused if key not in self.keys]:
                raise InvalidCheckpoint(f"the model has no place for {some(strays)}")

    @property
    def names(self) -> Collection[str]:
        return self.on_disk.keys()

    @property
    def meta(self) -> dict[str, Any]:
        """What the config records of how the checkpoint was made."""
        meta = self.settings.get("meta")
        return meta if isinstance(meta, dict) else {}

    @property
    def is_symmetric(self) -> bool:
        return all(scheme.symmetric for scheme in self.schemes.values())

    def read(self, names: Iterable[str]) -> dict[str, Matrix]:
        """The named matrices. Raises `InvalidCheckpoint` for values that a kernel must not see."""
        keys = {name: self._keys_of(name) for name in names}
        stored = self.store.read(key for own in keys.values() for key in own.values())
        return {
            name: self._decode(name, {suffix: stored.pop(key) for suffix, key in own.items()})
            for name, own in keys.items()
        }

    def matrix(self, name: str) -> Matrix:
        return self.read([name])[name]

    def is_reordered(self) -> bool:
        """Whether some matrix has act-order groups. Only the `g_idx` tensors are read."""
        keys = (key for key in self.keys if key.endswith("g_idx"))
        return any((self.store.read([key])[key].flatten().diff() < 0).any() for key in keys)

    def _is_zero_bias(self, key: str) -> bool:
        """AutoGPTQ and Optimum long gave every packed layer a bias, even where it had none."""
        is_bias = key.endswith(".bias") and f"{key.removesuffix('.bias')}.qweight" in self.keys
        return is_bias and not self.store.read([key])[key].any()

    def _keys_of(self, name: str) -> dict[str, str]:
        """The names of a matrix's stored tensors, by their suffixes."""
        suffixes = (*self.format.suffixes, "weight")
        keys = {suffix: f"{self.on_disk[name]}.{suffix}" for suffix in suffixes}
        return {suffix: key for suffix, key in keys.items() if key in self.keys}

    def _scheme(self, name: str) -> Scheme:
        with _locating_faults(self.store, name):
            if name not in self._shapes:
                raise InvalidCheckpoint(f"{name} is packed, but the model has no such matrix")
            try:
                return self._checked_scheme(name, self.on_disk[name])
            except InvalidCheckpoint:  # a rule may use the model's name, which saving has converted
                return self._checked_scheme(name, name)

    def _checked_scheme(self, name: str, in_config: str) -> Scheme:
        shape = self._shapes[name]
        headers = {suffix: self.store.stored[key] for suffix, key in self._keys_of(name).items()}
        scheme = self.format.stored_scheme(self.settings, in_config, headers, shape)
        for suffix, (sides, dtype) in self.format.tensor_specs(shape, scheme).items():
            stored = headers.get(suffix)
            if stored is None:
                if suffix in self.format.optional:
                    continue
                raise InvalidCheckpoint(f"{name}.{suffix} is missing", "missing_tensor")
            is_any_float = suffix in self.format.any_float and stored.dtype.is_floating_point
            if stored.shape != sides or not (stored.dtype == dtype or is_any_float):
                raise InvalidCheckpoint(
                    f"{name}.{suffix} is {stored.dtype} {list(stored.shape)}, but bits="
                    f"{scheme.bits} and group_size={scheme.group_size} in its config call for "
                    f"{dtype} {list(sides)}"
                )
        return scheme

    def _decode(self, name: str, tensors: dict[str, torch.Tensor]) -> Matrix:
        scheme, shape = self.schemes[name], self._shapes[name]
        with _locating_faults(self.store, name):
            weight = self.format.decode(tensors, shape, scheme)
            if isinstance(weight, TrellisWeight):  # any words are a valid trellis
                for suffix, scales in (("suh", weight.suh), ("svh", weight.svh)):
                    if not scales.isfinite().all():
                        problem = f"{name}.{suffix} holds a value that is not finite"
                        raise InvalidCheckpoint(problem, "not_finite")
                return weight
            if not (weight.scales.half().isfinite().all() and weight.qzeros.isfinite().all()):
                problem = f"{name}.scales holds a value that is not finite"
                raise InvalidCheckpoint(problem, "not_finite")
            if not torch.equal(weight.g_idx.sort().values.long(), scheme.groups(shape[1])):
                problem = f"{name}.g_idx does not give each group its share of inputs"
                raise InvalidCheckpoint(problem, "g_idx")
        return replace(weight, codebook=scheme.codebook)


@contextmanager
def _locating_faults(store: TensorStore, module: str | None = None) -> Iterator[None]:
    """Add the folder and the module to an `InvalidCheckpoint` that is raised within."""
    try:
        yield
    except InvalidCheckpoint as fault:
        fault.folder, fault.module = store.files[0].parent, module
        raise
