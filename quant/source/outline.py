"""What a model folder says of its model before any weight is read."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedConfig

from quant.devices import Runtime
from quant.source import skeleton
from quant.source.experts import split_experts
from quant.source.folder import read_generation_config
from quant.source.tokenizer import Tokenizer, load_tokenizer
from quant_eval.generation import stop_tokens


class Outline:
    """The structure and the tokenizer: enough to choose data and widths, and to plan memory."""

    def __init__(
        self, folder: Path, config: PreTrainedConfig, runtime: Runtime, stored: Collection[str] = ()
    ) -> None:
        """`stored` names the tensors on disk, if they are known."""
        self.folder, self.runtime = folder, runtime
        model = self.skeleton = skeleton.build(config, runtime.dtype)
        self.added_biases = skeleton.add_biases(model, stored)
        self.renamed = split_experts(model)
        model.generation_config = read_generation_config(folder, config)
        model.generation_config.eos_token_id = stop_tokens(model) or None
        self.block_names = skeleton.find_blocks(model)
        self.towers = skeleton.find_towers(model)  # modules that text never passes through

        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding_name, self.head_name = names[embedding], names.get(head, "the head")
        self.shapes = skeleton.find_matrices(model)  # (outputs, inputs), by full name
        self.block_shapes = {k: v for k, v in self.shapes.items() if not self.in_block(k, None)}
        if isinstance(embedding, nn.Embedding):
            self.shapes[self.embedding_name] = embedding.num_embeddings, embedding.embedding_dim
        self.lookups = {  # other tables, such as one of learned positions
            name: tuple(module.weight.shape)
            for module, name in names.items()
            if type(module) is nn.Embedding and module is not embedding
            if self.in_block(name, None) and not self.in_tower(name)
        }
        self.shapes |= self.lookups
        self.is_tied = f"{self.head_name}.weight" in model.all_tied_weights_keys
        self.context = skeleton.context_length(config)
        self.vocabulary, self.width = embedding.weight.shape

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def matrices(self, index: int) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of a block's matrices, by their names within it."""
        return self._matrices[index]

    @cached_property
    def _matrices(self) -> list[dict[str, tuple[int, int]]]:
        return [skeleton.find_matrices(self.skeleton.get_submodule(n)) for n in self.block_names]

    def in_block(self, name: str, index: int | None) -> bool:
        """Whether the named tensor or module is in that block; for None, in no block."""
        if index is None:
            return not name.startswith(self.block_names[0].removesuffix("0"))
        return name.startswith(f"{self.block_names[index]}.")

    def in_tower(self, name: str) -> bool:
        return name.startswith(tuple(f"{tower}." for tower in self.towers))

    def outer_tensors(self, end: str = "both") -> dict[str, Tensor]:
        """The tensors, without values, that text needs before the blocks (`front`), after them
        (`back`) or at `both` ends. Only the two vocabulary tables are told apart."""
        other = {"front": self.head_name, "back": self.embedding_name}.get(end)
        other = None if self.is_tied or self.head_name not in self.shapes else other
        return {
            name: tensor
            for name, tensor in self.skeleton.state_dict().items()
            if self.in_block(name, None) and not self.in_tower(name) and name != f"{other}.weight"
        }
