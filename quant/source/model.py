"""A model folder, from which one part at a time is brought into memory."""

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy, deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from quant.devices import Runtime
from quant.files import digest, read_json, remembered_digest
from quant.source import skeleton
from quant.source.attention import use_fast_attention
from quant.source.names import Names
from quant.source.outline import Outline
from quant.source.shards import Shards
from quant.source.weights import Weights
from quant_kernels import PackedEmbedding, PackedLinear, PackedWeight


class PackedReader(Protocol):
    """What a format offers for the matrices that it stores packed."""

    @property
    def schemes(self) -> Mapping[str, Any]: ...

    @property
    def names(self) -> Collection[str]: ...

    def rename(self, module_name: Callable[[str], str]) -> None: ...

    def check(self, matrices: dict[str, tuple[int, int]], unused: list[str]) -> None: ...

    def read(self, names: Iterable[str]) -> dict[str, PackedWeight]: ...

    def nbytes(self) -> int: ...


class Source(Outline):
    """A float model or a packed checkpoint. Nothing but its structure stays in memory."""

    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        shards: Shards,
        runtime: Runtime,
        packed: PackedReader | None,
    ) -> None:
        super().__init__(folder, config, runtime, shards.stored)
        self.packed, names = packed, Names(self.skeleton, self.renamed)
        if packed:
            packed.rename(names.of_module)
        stored = set(packed.names if packed else ())
        self._shares_table = self.is_tied and stored & {self.embedding_name, self.head_name} == {
            self.embedding_name
        }
        self.weights = Weights(
            names, shards, stored | {self.head_name} if self._shares_table else stored
        )
        self.is_tied = self.is_tied and not self.weights.untied
        if packed:
            packed.check(self.shapes, self.weights.unused)

    @property
    def shares_table(self) -> bool:
        """Whether the head and the embedding are one matrix, packed or not."""
        packed = self.packed.names if self.packed else ()
        return self._shares_table or (self.is_tied and self.head_name not in packed)

    def on(self, runtime: Runtime) -> "Source":
        """The same model, run in another way but in the same type."""
        twin = copy(self)
        twin.runtime = runtime
        return twin

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the configuration, wherever the folder lies."""
        config = read_json(self.folder / "config.json")
        return digest(config, [remembered_digest(file) for file in self.weights.shards.files])

    @property
    def backend_record(self) -> dict[str, str]:
        """Which kernels multiply this model's matrices."""
        if not self.packed:
            return {"backend": "float", "backend_detail": f"torch, in {self.runtime.dtype}"}
        return {"backend": self.runtime.backend.name, "backend_detail": self.runtime.backend.detail}

    def tensor_names(self, index: int | None) -> list[str]:
        """The float tensors of a block; for None, those outside the blocks."""
        return [name for name in self.weights.expected if self.in_block(name, index)]

    def own_block(self, index: int) -> nn.Module:
        """A fresh copy of a block, made of the model's own modules and of packed layers."""
        block = self._copy(self.skeleton.get_submodule(self.block_names[index]))
        self._fill(block, f"{self.block_names[index]}.", index, self.tensor_names(index))
        return block

    def block(self, index: int) -> nn.Module:
        """`own_block`, with each float matrix as a `Dense`, which can be tapped and replaced."""
        return self.tapped(self.own_block(index))

    def tapped(self, block: nn.Module) -> nn.Module:
        """Turn an `own_block` into a `block`."""
        for name in skeleton.find_matrices(block):
            block.set_submodule(name, skeleton.Dense(block.get_submodule(name)))
        use_fast_attention(block, self.skeleton)
        return block

    def twin(self, block: nn.Module) -> nn.Module:
        """A copy of a `block` that shares its matrices, until they are replaced."""
        shared = (m.weight for m in block.modules() if isinstance(m, skeleton.Dense))
        return self._copy(block, shared)

    def shell(self, run_block: Callable[..., Any], end: str = "both") -> PreTrainedModel:
        """The model around its blocks: it calls `run_block(index, *args, **kwargs)` for each.

        It holds the `outer_tensors` of that `end`. NaNs that take no memory stand for the others.
        """
        model, needed = self._copy(self.skeleton), self.outer_tensors(end)
        self._fill(model, "", None, [k for k in self.tensor_names(None) if k in needed])
        for name, like in list(model.named_parameters(remove_duplicate=False)):
            if like.is_meta and self.in_block(name, None):
                owner, _, attribute = name.rpartition(".")
                value = like.new_full((), torch.nan, device=self.runtime.device).expand_as(like)
                setattr(model.get_submodule(owner), attribute, nn.Parameter(value, False))
        for index, name in enumerate(self.block_names):
            model.get_submodule(name).forward = partial(run_block, index)
        return model

    def whole(self, fast: bool = False) -> PreTrainedModel:
        """The entire model, in memory. If `fast`, it is made of `block`s, and cannot be saved."""
        model = self._copy(self.skeleton)
        self._fill(model, "", None, self.tensor_names(None))
        for index, name in enumerate(self.block_names):
            model.set_submodule(name, self.block(index) if fast else self.own_block(index))
        return model

    def _copy(self, module: nn.Module, shared: Iterable[Any] = ()) -> Any:
        configs = (vars(child).get("config") for child in module.modules())
        return deepcopy(
            module, {id(each): each for each in (*configs, *shared) if each is not None}
        )

    def _fill(self, module: nn.Module, prefix: str, index: int | None, names: list[str]) -> None:
        """Give `module`, whose name is `prefix`, the named float tensors, and the packed ones of
        one block or of none."""
        device, aliases = self.runtime.device, self.weights.aliases
        tensors: dict[str, Tensor] = self.weights.read({aliases.get(name, name) for name in names})
        placed: dict[str, Any] = {}
        for name in names:
            owner, _, attribute = name.removeprefix(prefix).rpartition(".")
            holder, original = module.get_submodule(owner), aliases.get(name, name)
            if original in placed:
                setattr(holder, attribute, placed[original])
                continue
            value = tensors.pop(original)
            set_module_tensor_to_device(holder, attribute, device, value, clear_cache=False)
            placed[original] = getattr(holder, attribute)
        if self.packed:
            wanted = [name for name in self.packed.names if self.in_block(name, index)]
            weights = self.packed.read(wanted)
            if self._shares_table and index is None:
                weights[self.head_name] = weights[self.embedding_name]
            for name, weight in weights.items():
                local = name.removeprefix(prefix)
                module.set_submodule(local, self._packed_layer(module.get_submodule(local), weight))
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if buffer.device != device and not buffer.is_meta:
                set_module_tensor_to_device(module, name, device, clear_cache=False)

    def _packed_layer(self, module: nn.Module, weight: PackedWeight) -> nn.Module:
        bias = getattr(module, "bias", None)
        layer = PackedLinear(weight, None if bias is None else bias.data, self.runtime.backend.name)
        return PackedEmbedding(layer, module) if isinstance(module, nn.Embedding) else layer
