"""The base class of formats: their grids and constraints, and how they write and read a matrix."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.config import TargetConfig, validate
from quant.errors import Problems, Refusal, some
from quant.formats.safetensors_writer import write_safetensors
from quant.formats.side_files import carried_config, json_bytes, side_contents
from quant.model import LazyModel, ModelSpec, Shards, Stored, TensorStore
from quant.model.lazy import Matrix
from quant.model.quantization import Settings
from quant.model.quantizers import Quantizers
from quant.solver import ActivationScheme, Scheme
from quant.solver.activations import Quantizer
from quant.utils.checksums import record_all
from quant.utils.console import Fallbacks
from quant.utils.files import atomic_write
from quant_kernels import PackedWeight

DEFAULT_SHARD_BYTES = 2**32
AS_BLOCKS = 0  # in `default_outer_bits`: whichever bit-width `wbits` gives the blocks

Shape = tuple[int, int]  # outputs and inputs
TensorSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shapes and dtypes, by suffix
Headers = Mapping[str, Stored]  # of a matrix's stored tensors, by suffix
TensorGroup = dict[str, Tensor | Matrix]  # floats by tensor name, matrices by module name


class InvalidCheckpoint(Refusal):
    """A stored matrix or its settings are damaged or inconsistent.

    A format gives the `problem`, and its `kind` among the doctor's findings. The reader adds the
    `module` and the `folder`.
    """

    def __init__(self, problem: str, kind: str = "wrong_config") -> None:
        super().__init__(problem)
        self.problem = problem
        self.kind = kind
        self.module: str | None = None
        self.folder: Path | None = None

    def __str__(self) -> str:
        return (
            f"Cannot load {self.folder}: {self.problem}. Copy or quantize it again; "
            "quant.doctor may be able to repair it."
        )


class StoredScales:
    """The static scales among a checkpoint's tensors, by the model's names for their modules."""

    def __init__(self, model: ModelSpec, store: TensorStore, keys: Iterable[str]) -> None:
        """`keys` are the tensors that the model itself has no place for."""
        self.model, self._store, self._keys = model, store, list(keys)
        self.used: set[str] = set()

    def read(self, suffix: str, modules: Iterable[str], stored_as: str) -> dict[str, float]:
        """Each module's one positive value MODULE.`suffix`. `stored_as` says who asks for it."""
        keys = {}
        for key in self._keys:
            if key.endswith(f".{suffix}"):
                keys[self.model.names.of_holder(key.rpartition(".")[0])] = key
        tensors, found = self._store.read(keys.values()), {}
        for name in modules:
            if name not in keys:
                problem = f"{name}.{suffix} is missing, which its config's {stored_as} calls for"
                raise InvalidCheckpoint(problem, "missing_tensor")
            scale = tensors[keys[name]].float()
            if scale.numel() != 1 or not 0 < float(scale) < math.inf:
                raise InvalidCheckpoint(f"{name}.{suffix} is not one positive number", "not_finite")
            found[name] = float(scale)
            self.used.add(keys[name])
        return found


@dataclass(frozen=True)
class Contents:
    """A checkpoint that is to be written."""

    source: LazyModel  # gives the structure, the config and the other files
    default: Scheme
    schemes: dict[str, Scheme]  # of the packed matrices
    blocks: Callable[[], Iterable[TensorGroup]]  # yields a block at a time; may be called twice
    reordered: bool  # whether some matrix has act-order groups
    details: dict[str, Any]  # the method and the calibration, to be recorded in the config
    max_shard_size: int
    changes: dict[str, Any] = field(default_factory=dict)  # to config.json
    companion: LazyModel | None = None  # gives the tokenizer and other files in place of `source`
    quantizers: Quantizers = field(default_factory=Quantizers)  # for their static scales

    @property
    def text_source(self) -> LazyModel:
        """The model whose tokenizer, stop tokens and other files the checkpoint gets."""
        return self.companion or self.source

    @property
    def is_untied(self) -> bool:
        """Whether the source's config ties an embedding and an LM head that are stored apart."""
        source = self.source
        return source.weights.untied or (source.is_tied and source.head_name in self.schemes)


@dataclass(frozen=True)
class Format:
    """A file format. A subclass sets the first three class variables, and implements the four
    methods that raise `NotImplementedError` here. `register_format` makes it available."""

    name: str  # one of `targets`
    shards: int = 1  # the number of GPUs over which the runtime splits each matrix
    version: int | str = "auto"  # of GPTQ's zero points
    dtype: torch.dtype | None = None  # the one that the model's config names

    targets: ClassVar[tuple[str, ...]]  # the values of `target=` that choose this class
    method: ClassVar[str]  # the `quant_method` in the checkpoint's config
    suffixes: ClassVar[tuple[str, ...]]  # a matrix is stored as the tensors MODULE.SUFFIX
    indices: ClassVar[tuple[str, ...]] = ()  # suffixes that do not count towards bits per weight
    optional: ClassVar[tuple[str, ...]] = ()  # suffixes that other tools may leave out
    any_float: ClassVar[tuple[str, ...]] = ()  # suffixes that they may store in another float dtype
    config_key: ClassVar[str] = "quantization_config"  # where config.json holds the `settings`
    reorders: ClassVar[bool] = False  # whether it can store act-order groups
    holds_tokenizer: ClassVar[bool] = False  # whether its own files repeat the tokenizer's
    is_tensor_parallel: ClassVar[bool] = False  # whether `shards` may be more than 1
    default_shard_bytes: ClassVar[int] = DEFAULT_SHARD_BYTES

    def shard_bytes(self, max_shard_size: int | str) -> int:
        return self.default_shard_bytes if max_shard_size == "auto" else int(max_shard_size)

    # Defaults, grids and constraints

    @property
    def bit_widths(self) -> tuple[int, ...]:
        """In ascending order."""
        return (2, 3, 4, 8)

    @property
    def implied_bits(self) -> int | None:
        """The bit-width that the format's name implies; None if `wbits` chooses it."""
        return self.bit_widths[0] if len(self.bit_widths) == 1 else None

    def defaults(self) -> TargetConfig:
        """The settings that `target=NAME` stands for."""
        is_symmetric = self.grid(self.implied_bits or self.bit_widths[0], 128, False).symmetric
        own = {"name": self.name, "bits": self.implied_bits, "sym": is_symmetric}
        return validate(TargetConfig, own | {"shards": 1, "version": "auto"})

    def scheme(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """The `grid` of that bit-width, or a refusal if the format has none."""
        if bits not in self.bit_widths:
            choices = ", ".join(map(str, self.bit_widths))
            raise Refusal(f"target={self.name} has no {bits}-bit grid. Choose from {choices}.")
        return self.grid(bits, group_size, symmetric)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """The scheme to solve on. A format may impose its own group size and symmetry."""
        return Scheme(bits, group_size, symmetric)

    def holding(self, old: Scheme, new: Scheme) -> Scheme:
        """For an export: `new`, with finer scales if the format has them and `old` needs them."""
        return new

    def conversion_note(self, schemes: Mapping[str, Scheme]) -> str | None:
        """What a runtime does with converted weights that it would not with solved ones."""
        if not any(scheme.storage.bfloat16 for scheme in schemes.values()):
            return None
        return (
            "The file is exact, but a runtime in bfloat16 rounds its float16 scales by up to 0.4%. "
            f"Run it in float16, or solve for it with target={self.name}."
        )

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        """The bit-widths of the embeddings and the LM head, if the format packs them by default."""
        return {}

    def mix(self, model: ModelSpec) -> dict[str, Scheme | None]:
        """Each matrix's scheme, or None for floats, if the format's name stands for a mix."""
        return {}

    def fallback(self, model: ModelSpec, name: str, scheme: Scheme) -> Scheme | None:
        """What takes the place of a scheme that the matrix does not fit; None for floats."""
        return scheme

    def scheme_name(self, scheme: Scheme) -> str:
        """As the format's users know it."""
        return f"{scheme.bits}-bit"

    @property
    def weight_type(self) -> str | None:
        """For the model card: what the weights are, if the format's name fixes that."""
        return None

    def runtime_inputs(self, inputs: Tensor, scheme: Scheme) -> Tensor:
        """A matrix's `inputs` [..., n] after any rounding that the runtime does unasked."""
        return inputs

    def stores_cache(self, model: ModelSpec, scheme: ActivationScheme) -> bool:
        """Whether its files can tell a runtime to hold the model's KV cache in that scheme."""
        return False

    def fused_name(self, model: ModelSpec, name: str) -> str:
        """The runtime's fused matrix that includes this one. Its members must share a scheme."""
        return name

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        """Why the matrix cannot have that scheme, or for None stay in float; None if it can."""
        return None

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        """Refuse a model that the runtime would not run as transformers does."""

    def check(self, model: ModelSpec, schemes: Mapping[str, Scheme], fallbacks: Fallbacks) -> None:
        """Refuse with every constraint that is not met."""
        self.check_model(model, fallbacks)
        blocked: dict[str, list[str]] = defaultdict(list)  # matrices, by their obstacle
        fused: dict[str, list[str]] = defaultdict(list)
        for name in model.shapes:
            if obstacle := self.obstacle(model, name, schemes.get(name)):
                blocked[obstacle].append(name)
            fused[self.fused_name(model, name)].append(name)
        problems = Problems()
        for obstacle, names in blocked.items():
            problems.found.append(f"{some(names, 1)}: {obstacle}")
        mixed = [names for names in fused.values() if len(set(map(schemes.get, names))) > 1]
        if mixed:
            problems.found.append(
                f"target={self.name} fuses {some(mixed[0])}, so they need one bit-width and "
                "group size. Give all of them the same override, or skip them all."
            )
        if problems.found:
            raise Refusal(problems.message())

    # One matrix

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        """The shape and dtype of each tensor that `encode` returns."""
        raise NotImplementedError

    def encode(self, weight: Any, scheme: Scheme) -> dict[str, Tensor]:
        """The stored tensors, by their suffixes, of the kind of `Matrix` that `decode` returns."""
        raise NotImplementedError

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> Matrix:
        """The inverse of `encode`. May raise `InvalidCheckpoint`."""
        raise NotImplementedError

    def stored_bits(self, shape: Shape, scheme: Scheme, with_indices: bool = False) -> int:
        """The size of a matrix's codes, scales and zero points."""
        return sum(
            8 * dtype.itemsize * math.prod(sides)
            for suffix, (sides, dtype) in self.tensor_specs(shape, scheme).items()
            if with_indices or suffix not in self.indices
        )

    def bits_per_weight(self, model: ModelSpec, schemes: Mapping[str, Scheme]) -> float:
        bits = sum(self.stored_bits(model.shapes[name], scheme) for name, scheme in schemes.items())
        return bits / sum(math.prod(model.shapes[name]) for name in schemes)

    # Writing a folder

    def settings(self, contents: Contents) -> dict[str, Any]:
        """What config.json holds under `config_key`."""
        return {"quant_method": self.method, "target": self.name, "meta": contents.details}

    def documents(self, contents: Contents) -> dict[str, bytes]:
        """The format's further files, by name."""
        return {}

    def unusable_documents(self, folder: Path) -> list[str]:
        """Those of `documents` that do not fit the weights as they were written to `folder`."""
        return []

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        """Further keys of config.json, for the format's runtimes."""
        return {}

    def stored_bias(self, bias: Tensor) -> Tensor:
        """A packed matrix's bias, in the dtype that the format's runtimes take."""
        return bias

    def tensors(self, contents: Contents) -> Iterator[dict[str, Tensor]]:
        """The contents a block at a time, with each matrix encoded."""
        for block in contents.blocks():
            tensors: dict[str, Tensor] = {}
            while block:  # emptied as it goes, so that no block is held twice
                name, value = block.popitem()
                if isinstance(value, Tensor):
                    is_bias = name.removesuffix(".bias") in contents.schemes
                    tensors[name] = self.stored_bias(value) if is_bias else value
                else:
                    encoded = self.encode(value, contents.schemes[name])
                    tensors |= {f"{name}.{key}": tensor for key, tensor in encoded.items()}
                del value
            yield dict(sorted(tensors.items()))

    def write_weights(self, folder: Path, contents: Contents) -> None:
        write_safetensors(folder, lambda: self.tensors(contents), contents.max_shard_size)

    def write(self, path: Path, contents: Contents) -> None:
        """Write the folder whole or not at all, with one block in memory."""
        if contents.reordered and not self.reorders:
            raise Refusal(
                f"{self.name} cannot be written with groups that follow the activation order. "
                "Use quant.export with target=gptq first."
            )
        files = side_contents(contents.text_source)
        files["config.json"] = json_bytes(self.config(contents))
        files |= self.documents(contents)
        with _new_folder(path) as aside:
            self.write_weights(aside, contents)
            for name in self.unusable_documents(aside):
                files.pop(name, None)
            for name, data in files.items():
                (aside / name).parent.mkdir(exist_ok=True)
                (aside / name).write_bytes(data)
            record_all(aside)

    def config(self, contents: Contents) -> dict[str, Any]:
        """What config.json will hold."""
        config = carried_config(contents.source) | contents.changes | self.config_changes(contents)
        config[self.config_key] = self.settings(contents)
        if contents.is_untied:
            config["tie_word_embeddings"] = False
            if isinstance(config.get("text_config"), dict):
                config["text_config"]["tie_word_embeddings"] = False
        return config

    # Reading a folder

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        """The format of a folder whose config has these settings."""
        name = settings.get("target", cls.targets[0])
        if name not in cls.targets:
            raise Refusal(f"The config in {folder} names no known target: {name}. Restore it.")
        return cls(name)

    def open(self, folder: Path, config: PreTrainedConfig) -> TensorStore:
        """The tensors, under the names that `tensors` gave them."""
        return Shards(folder)

    def fitted(self, store: TensorStore, model: ModelSpec) -> TensorStore:
        """What `open` returned, after any changes that need the model's structure."""
        return store

    def packed_keys(self, keys: Collection[str]) -> set[str]:
        """Those of the stored tensors' names that belong to packed matrices."""
        return {key for key in keys if key.rpartition(".")[2] in self.suffixes}

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        """A stored matrix's scheme. May raise `InvalidCheckpoint`."""
        raise NotImplementedError

    def stored_quantizers(
        self, settings: Settings, schemes: Mapping[str, Scheme], scales: StoredScales
    ) -> Quantizers:
        """How a checkpoint has its activations rounded. May raise `InvalidCheckpoint`."""
        rounded = {name: each.activations for name, each in schemes.items() if each.activations}
        return Quantizers({name: Quantizer(scheme) for name, scheme in rounded.items()})

    def checked_scheme(self, bits: Any, size: Any, symmetric: Any) -> Scheme:
        """A scheme from the values in a config."""
        if type(bits) is not int or bits not in self.bit_widths:
            raise InvalidCheckpoint(f"its config has bits={bits}, not one of {self.bit_widths}")
        if type(size) is not int or not (size > 0 or size == -1):
            raise InvalidCheckpoint(f"its config has group_size={size}")
        return Scheme(bits, size, bool(symmetric))

    @staticmethod
    def symmetric_weight(
        words: Tensor, scales: Tensor, g_idx: Tensor, scheme: Scheme, units: Tensor | None = None
    ) -> PackedWeight:
        """A matrix with every zero point at the middle, from packed codes and scales [N, G]."""
        zeros = torch.full(scales.shape, scheme.middle)
        tensors = words.contiguous(), zeros, scales, g_idx.int()
        codes_only = PackedWeight(*tensors, scheme.bits, codebook=scheme.codebook)
        return codes_only.with_grids(scales.float(), zeros, units)


def is_fixed_folder(path: Path) -> bool:
    """Whether a rename cannot replace it, since it is the current folder or a mount point."""
    return path == Path.cwd() or os.path.ismount(path)


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """A folder whose files appear at `path`, which is absent or empty, once all are written.

    Into a fixed folder the files are moved one by one. config.json, without which nothing loads
    them, comes last.
    """
    path = path.resolve()
    stays = is_fixed_folder(path)
    whole = path / ".checkpoint" if stays else path
    with atomic_write(whole) as aside:
        aside.mkdir()
        yield aside
    if stays:
        for file in sorted(whole.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(path / file.name)
        whole.rmdir()
