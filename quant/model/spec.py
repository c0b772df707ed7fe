"""A model's structure and tokenizer, which are known before any weight is read."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedConfig

from quant.errors import Refusal
from quant.model import skeleton
from quant.model.config_checks import check_config
from quant.model.experts import split_experts
from quant.model.folder import read_generation_config
from quant.model.joined import split_fused
from quant.model.kinds import check_causal
from quant.model.names import Names, unwrapped
from quant.model.tokenizer import Tokenizer, load_tokenizer
from quant.model.tokenizer_conflicts import Conflict, find_conflicts
from quant.utils.devices import Runtime
from quant_eval.generation import stop_tokens


class ModelSpec:
    """Enough to choose the data and the bit-widths, and to plan memory."""

    def __init__(
        self, folder: Path, config: PreTrainedConfig, runtime: Runtime, stored: Collection[str] = ()
    ) -> None:
        """`stored` names the tensors on disk, if they are known."""
        self.folder = folder
        self.runtime = runtime
        self.stated_dtype = config.dtype  # the skeleton's config will have the runtime's
        self.context = skeleton.context_length(config)

        check_causal(config, folder)
        check_config(config, folder)
        model = skeleton.build(config, runtime.dtype, folder)
        self.skeleton = model
        self.added_biases = skeleton.add_biases(model, set(map(unwrapped, stored)))
        self.renamed = split_experts(model) | split_fused(model, stored)
        model.generation_config = read_generation_config(folder, config)
        model.generation_config.eos_token_id = stop_tokens(model) or None
        self.block_names = skeleton.find_blocks(model)
        self.towers = skeleton.find_towers(model)  # such as a vision tower, which text never enters

        names = {module: name for name, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        self.vocab_size, self.hidden_size = embedding.weight.shape
        self.embedding_name = names[embedding]
        self.head_name = names.get(model.get_output_embeddings(), "the head")
        self.is_tied = f"{self.head_name}.weight" in model.all_tied_weights_keys

        # Shapes are (outputs, inputs), or an embedding's (rows, columns), by module name.
        self.shapes = skeleton.find_matrices(model)
        self.block_shapes = {
            name: shape for name, shape in self.shapes.items() if not self.in_block(name, None)
        }
        if isinstance(embedding, nn.Embedding):
            self.shapes[self.embedding_name] = embedding.num_embeddings, embedding.embedding_dim
        lookups = {nn.Embedding, type(embedding)}  # other subclasses compute their own indices
        self.other_embeddings = {  # such as learned positions, or Gemma's per-layer embeddings
            name: (module.num_embeddings, module.embedding_dim)
            for module, name in names.items()
            if type(module) in lookups and module is not embedding and self._is_outer(name)
        }
        self.shapes |= self.other_embeddings

    @cached_property
    def names(self) -> Names:
        return Names(self.skeleton, self.renamed)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    @cached_property
    def has_tokenizer(self) -> bool:
        """A checkpoint can be converted without one."""
        try:
            return self.tokenizer is not None
        except Refusal:
            return False

    @cached_property
    def tokenizer_conflicts(self) -> list[Conflict]:
        return find_conflicts(self.folder, self.tokenizer) if self.has_tokenizer else []

    @property
    def can_chat(self) -> bool:
        return self.has_tokenizer and bool(self.tokenizer.chat_template)

    @property
    def head_dim(self) -> int:
        """Only for families whose modules are named as Llama's are."""
        return self.skeleton.model.layers[0].self_attn.head_dim

    def matrices(self, index: int) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of a block's matrices, by their names within it."""
        return self._matrices[index]

    @cached_property
    def _matrices(self) -> list[dict[str, tuple[int, int]]]:
        blocks = map(self.skeleton.get_submodule, self.block_names)
        return [skeleton.find_matrices(block) for block in blocks]

    def in_block(self, name: str, index: int | None) -> bool:
        """Whether the named tensor or module is in that block; for None, in no block."""
        if index is None:
            list_of_blocks = self.block_names[0].removesuffix("0")
            return not name.startswith(list_of_blocks)
        return name.startswith(f"{self.block_names[index]}.")

    def in_tower(self, name: str) -> bool:
        return name.startswith(tuple(f"{tower}." for tower in self.towers))

    def _is_outer(self, name: str) -> bool:
        """Whether text passes through it before the blocks or after them."""
        return self.in_block(name, None) and not self.in_tower(name)

    def outer_tensors(self, end: str = "both") -> dict[str, Tensor]:
        """The tensors outside the blocks that text passes through, without their values.

        `end="front"` leaves the head out and `end="back"` the embedding, unless they are one.
        The back has no other embeddings either.
        """
        state = self.skeleton.state_dict()
        tensors = {name: tensor for name, tensor in state.items() if self._is_outer(name)}
        has_own_head = self.head_name in self.shapes and not self.is_tied
        if has_own_head and end != "both":
            unneeded = self.head_name if end == "front" else self.embedding_name
            tensors.pop(f"{unneeded}.weight", None)
        for name in self.other_embeddings if end == "back" else ():
            del tensors[f"{name}.weight"]
        return tensors
