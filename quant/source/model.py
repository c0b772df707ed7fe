"""A model folder, from which one part at a time is brought into memory."""

from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from quant.devices import Runtime
from quant.files import digest, file_digest, read_json
from quant.source import skeleton
from quant.source.attention import use_fast_attention
from quant.source.folder import read_generation_config
from quant.source.shards import Shards
from quant.source.tokenizer import Tokenizer, load_tokenizer
from quant.source.weights import Weights
from quant_eval.generation import stop_tokens
from quant_kernels import PackedEmbedding, PackedLinear, PackedWeight


class PackedReader(Protocol):
    """What a format offers for the matrices that it stores packed."""

    @property
    def names(self) -> Collection[str]: ...

    def check(self, matrices: dict[str, tuple[int, int]], unused: list[str]) -> None: ...

    def read(self, names: Iterable[str]) -> dict[str, PackedWeight]: ...

    def settings_in_memory(self) -> dict[str, Any]: ...


class Source:
    """A float model or a packed checkpoint. Nothing but its structure stays in memory."""

    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        shards: Shards,
        runtime: Runtime,
        packed: PackedReader | None,
    ) -> None:
        self.folder, self.runtime, self.packed = folder, runtime, packed
        self.skeleton = skeleton.build(config, runtime.dtype)
        self.skeleton.generation_config = read_generation_config(folder, config)
        self.skeleton.generation_config.eos_token_id = stop_tokens(self.skeleton) or None
        self.block_names = skeleton.find_blocks(self.skeleton)

        names = {module: name for name, module in self.skeleton.named_modules()}
        embedding, head = (
            self.skeleton.get_input_embeddings(),
            self.skeleton.get_output_embeddings(),
        )
        self.embedding_name, self.head_name = names[embedding], names.get(head, "the head")
        self.shapes = skeleton.find_matrices(self.skeleton)  # (outputs, inputs), by full name
        self.block_shapes = {k: v for k, v in self.shapes.items() if not self.in_block(k, None)}
        if isinstance(embedding, nn.Embedding):
            self.shapes[self.embedding_name] = embedding.num_embeddings, embedding.embedding_dim

        stored = set(packed.names if packed else ())
        tied = f"{self.head_name}.weight" in self.skeleton.all_tied_weights_keys
        self._shares_table = tied and self.embedding_name in stored and self.head_name not in stored
        self.weights = Weights(
            self.skeleton, shards, stored | {self.head_name} if self._shares_table else stored
        )
        self.is_tied = tied and not self.weights.untied
        if packed:
            packed.check(self.shapes, self.weights.unused)
        self.context = skeleton.context_length(config)
        self.vocabulary, self.width = self.skeleton.get_input_embeddings().weight.shape

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the configuration, wherever the folder lies."""
        config = read_json(self.folder / "config.json")
        return digest(config, [file_digest(file) for file in self.weights.shards.files])

    @property
    def backend_record(self) -> dict[str, str]:
        """Which kernels multiply this model's matrices."""
        if not self.packed:
            return {"backend": "float", "backend_detail": f"torch, in {self.runtime.dtype}"}
        return {"backend": self.runtime.backend.name, "backend_detail": self.runtime.backend.detail}

    def matrices(self, index: int) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of a block's matrices, by their names within it."""
        return skeleton.find_matrices(self.skeleton.get_submodule(self.block_names[index]))

    def in_block(self, name: str, index: int | None) -> bool:
        """Whether the named tensor or module is in that block; for None, in no block."""
        if index is None:
            return not name.startswith(self.block_names[0].removesuffix("0"))
        return name.startswith(f"{self.block_names[index]}.")

    def tensor_names(self, index: int | None) -> list[str]:
        """The float tensors of a block; for None, those outside the blocks."""
        return [name for name in self.weights.expected if self.in_block(name, index)]

    def own_block(self, index: int) -> nn.Module:
        """A fresh copy of a block, made of the model's own modules and of packed layers."""
        block = self._copy(self.skeleton.get_submodule(self.block_names[index]))
        self._fill(block, f"{self.block_names[index]}.", index)
        return block

    def block(self, index: int) -> nn.Module:
        """`own_block`, with each float matrix as a `Dense`, which can be tapped and replaced."""
        block = self.own_block(index)
        for name in skeleton.find_matrices(block):
            block.set_submodule(name, skeleton.Dense(block.get_submodule(name)))
        use_fast_attention(block, self.skeleton)
        return block

    def shell(self, run_block: Callable[..., Any]) -> PreTrainedModel:
        """The model around its blocks: it calls `run_block(index, *args, **kwargs)` for each."""
        model = self._outside()
        for index, name in enumerate(self.block_names):
            model.get_submodule(name).forward = partial(run_block, index)
        return model

    def whole(self, fast: bool = False) -> PreTrainedModel:
        """The entire model, in memory. If `fast`, it is made of `block`s, and cannot be saved."""
        model = self._outside()
        for index, name in enumerate(self.block_names):
            model.set_submodule(name, self.block(index) if fast else self.own_block(index))
        return model

    def _outside(self) -> PreTrainedModel:
        model = self._copy(self.skeleton)
        self._fill(model, "", None)
        return model

    def _copy(self, module: nn.Module) -> Any:
        configs = (vars(child).get("config") for child in module.modules())
        return deepcopy(module, {id(config): config for config in configs if config is not None})

    def _fill(self, module: nn.Module, prefix: str, index: int | None) -> None:
        """Give `module`, whose name is `prefix`, the weights of one block or of none."""
        device, aliases = self.runtime.device, self.weights.aliases
        names = self.tensor_names(index)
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
