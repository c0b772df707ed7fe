"""A model on disk, from which one block at a time is brought into memory."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from copy import copy, deepcopy
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Protocol, Self

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel
from typing_extensions import TypeVar

from quant.config import ActivationBits
from quant.model import skeleton
from quant.model.attention import use_fast_attention
from quant.model.block_inputs import stand_in_for_weights
from quant.model.quantizers import Quantizers
from quant.model.spec import ModelSpec
from quant.model.weights import Weights
from quant.solver import Scheme
from quant.utils.devices import Runtime
from quant.utils.files import digest, read_json, remembered_digest
from quant.utils.transfers import Background, upload
from quant_kernels import PackedEmbedding, PackedLinear, PackedWeight, TrellisLinear, TrellisWeight

Matrix = PackedWeight | TrellisWeight  # on a grid, or on a trellis


class PackedReader(Protocol):
    """Reads the matrices that a checkpoint stores packed, by their modules' names."""

    keys: set[str]  # the stored tensors that make them up
    schemes: dict[str, Scheme]
    quantizers: Quantizers

    @property
    def names(self) -> Collection[str]: ...

    def read(self, names: Iterable[str]) -> dict[str, Matrix]: ...


R = TypeVar("R", bound=PackedReader, default=PackedReader, covariant=True)


class LazyModel(ModelSpec, Generic[R]):
    """A float model or a packed checkpoint. Nothing but its structure stays in memory."""

    adapter: Path | None = None  # see `AdaptedModel`

    def __init__(self, spec: ModelSpec, weights: Weights, packed: R | None) -> None:
        vars(self).update(vars(spec))  # shares the skeleton, which is slow to build again
        self.weights = weights
        self.packed = packed
        self.quantizers = packed.quantizers if packed else Quantizers()
        self.is_tied = spec.is_tied and not weights.untied
        self._ahead: _ReadAhead | None = None

    @property
    def shares_embedding(self) -> bool:
        """Whether the LM head and the embedding are one matrix, packed or not."""
        is_head_packed = self.packed is not None and self.head_name in self.packed.names
        return self.weights.head_is_packed_embedding or (self.is_tied and not is_head_packed)

    @property
    def original(self) -> "LazyModel[Any]":
        """The model as its files hold it, without any rotation."""
        return self

    def on(self, runtime: Runtime) -> Self:
        """The same model on another device, back end or batch size. The dtype must stay."""
        moved = copy(self)
        moved.runtime, moved._ahead = runtime, None
        return moved

    def simulating(self, abits: ActivationBits, kv_bits: ActivationBits) -> Self:
        """With activations rounded as those keys say: the packed matrices', or a float model's."""
        names = self.block_shapes.keys()
        matrices = names & self.packed.names if self.packed else names
        changed = copy(self)
        changed.quantizers = self.quantizers.simulating(self, matrices, abits, kv_bits)
        return changed

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the configuration, wherever the folder lies."""
        config = read_json(self.folder / "config.json")
        return digest(config, [remembered_digest(file) for file in self.weights.store.files])

    @property
    def backend_record(self) -> dict[str, str]:
        """Which kernels multiply this model's matrices."""
        if not self.packed:
            return {"backend": "float", "backend_detail": f"torch, in {self.runtime.dtype}"}
        return {"backend": self.runtime.backend.name, "backend_detail": self.runtime.backend.detail}

    def tensor_names(self, index: int | None) -> list[str]:
        """The float tensors of a block; for None, those outside the blocks."""
        return [name for name in self.weights.expected if self.in_block(name, index)]

    def load_block(self, index: int, dense: bool = False) -> nn.Module:
        """A fresh copy of a block, made of the model's own modules and of packed layers."""
        early = self._ahead.take(index) if self._ahead else None
        block = self._read_block(index) if early is None else early
        block = self.with_dense_layers(block) if dense else block
        self.quantizers.attach(block, self.block_names[index])
        return block

    def _read_block(self, index: int, pinned: bool = False) -> nn.Module:
        block = _copy(self.skeleton.get_submodule(self.block_names[index]))
        self._fill(block, index, self.tensor_names(index), pinned)
        return block

    @contextmanager
    def reading_ahead(self, wanted: bool) -> Iterator[None]:
        """Within this, asking for a block starts copying the next one to the GPU."""
        if not wanted:
            yield
            return
        with closing(Background(self.runtime.device)) as background:
            read = partial(self._read_block, pinned=True)
            self._ahead = _ReadAhead(read, len(self.block_names), background)
            try:
                yield
            finally:
                self._ahead = None

    def block(self, index: int) -> nn.Module:
        """A block whose float matrices are `Dense` layers, which can be hooked and replaced."""
        return self.load_block(index, dense=True)

    def with_dense_layers(self, block: nn.Module) -> nn.Module:
        """Replace each linear layer with a `Dense`, in place."""
        for name in skeleton.find_matrices(block):
            block.set_submodule(name, skeleton.Dense(block.get_submodule(name)))
        use_fast_attention(block, self.skeleton)
        return block

    def copy_block(self, block: nn.Module) -> nn.Module:
        """A copy of a `block` that shares its matrices, until they are replaced."""
        layers = [layer for layer in block.modules() if isinstance(layer, skeleton.Dense)]
        return _copy(block, shared=[layer.weight for layer in layers])

    def without_blocks(self, run_block: Callable[..., Any], end: str = "both") -> PreTrainedModel:
        """The model, calling `run_block(index, *args, **kwargs)` in place of each block.

        It holds the `outer_tensors` of that `end`. NaNs that take no memory stand for the others.
        """
        model = _copy(self.skeleton)
        needed = self.outer_tensors(end)
        self._fill(model, None, [name for name in self.tensor_names(None) if name in needed])
        stand_in_for_weights(model, self, self.runtime.device)
        for index, name in enumerate(self.block_names):
            model.get_submodule(name).forward = partial(run_block, index)
        return model

    def whole(self, fast: bool = False) -> PreTrainedModel:
        """The entire model, in memory. If `fast`, it is made of `block`s, and cannot be saved."""
        model = _copy(self.skeleton)
        self._fill(model, None, self.tensor_names(None))
        for index, name in enumerate(self.block_names):
            model.set_submodule(name, self.block(index) if fast else self.load_block(index))
        if fast:
            skeleton.use_fast_head(model)
        return model

    def _fill(
        self, module: nn.Module, index: int | None, names: list[str], pinned: bool = False
    ) -> None:
        """Give a copy of block `index`, or for None of the model, its weights on the device.

        It gets the float tensors in `names`, and all of its packed matrices. torch never releases
        `pinned` memory, so pinning pays only for the blocks, which all reuse it.
        """
        prefix = "" if index is None else f"{self.block_names[index]}."
        device = self.runtime.device
        send = partial(upload if pinned else torch.Tensor.to, device=device)
        self._fill_floats(module, prefix, names, send)
        for name, weight in self._packed_weights(index).items():
            local = name.removeprefix(prefix)
            module.set_submodule(local, self._packed_layer(module.get_submodule(local), weight))
        if index is None:
            self.quantizers.outside(self.block_names).attach(module, "")
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if buffer.device != device and not buffer.is_meta:
                set_module_tensor_to_device(module, name, device, send(buffer), clear_cache=False)

    def _fill_floats(
        self, module: nn.Module, prefix: str, names: list[str], send: Callable[[Tensor], Tensor]
    ) -> None:
        """Tied tensors are read once, and become one parameter."""
        device = self.runtime.device
        originals = {name: self.weights.aliases.get(name, name) for name in names}
        unplaced = self.weights.read(set(originals.values()))
        placed: dict[str, Tensor] = {}
        for name, original in originals.items():
            owner, _, attribute = name.removeprefix(prefix).rpartition(".")
            holder = module.get_submodule(owner)
            if original in placed:
                setattr(holder, attribute, placed[original])
                continue
            # Popped, so that it is freed once it has been cast.
            value = send(unplaced.pop(original).to(getattr(holder, attribute).dtype))
            set_module_tensor_to_device(holder, attribute, device, value, clear_cache=False)
            placed[original] = getattr(holder, attribute)

    def _packed_weights(self, index: int | None) -> dict[str, Matrix]:
        """Those of a block; for None, those outside the blocks."""
        if not self.packed:
            return {}
        names = [name for name in self.packed.names if self.in_block(name, index)]
        weights = self.packed.read(names)
        if self.weights.head_is_packed_embedding and index is None:
            weights[self.head_name] = weights[self.embedding_name]
        return weights

    def _packed_layer(self, module: nn.Module, weight: Matrix) -> nn.Module:
        """What takes the place of `module`, with its bias."""
        bias = getattr(module, "bias", None)
        layer = linear_layer(weight, None if bias is None else bias.data, self.runtime.backend.name)
        if isinstance(module, nn.Embedding):
            assert isinstance(layer, PackedLinear)
            return PackedEmbedding(layer, module)
        return layer


def linear_layer(weight: Matrix, bias: Tensor | None, backend: str) -> PackedLinear | TrellisLinear:
    if isinstance(weight, TrellisWeight):
        return TrellisLinear(weight, bias, backend)
    return PackedLinear(weight, bias, backend)


class _ReadAhead:
    """Reads the block after the furthest that was asked for, in the background."""

    def __init__(
        self, read: Callable[[int], nn.Module], count: int, background: Background
    ) -> None:
        self._read, self._count, self._background = read, count, background
        self._coming: dict[int, Future[nn.Module]] = {}
        self._furthest = -1

    def take(self, index: int) -> nn.Module | None:
        """The block, if it was the one being read."""
        coming = self._coming.pop(index, None)
        if self._furthest < index < self._count - 1:
            self._furthest, read = index, partial(self._read, index + 1)
            self._coming = {index + 1: self._background.submit(read, waits=False)}
        if coming is None:
            return None
        block, stream = coming.result(), torch.cuda.current_stream(self._background.device)
        for tensor in chain(block.parameters(), block.buffers()):
            if tensor.is_cuda:  # once freed, it must not be refilled while queued work reads it
                tensor.record_stream(stream)
        return block


def _copy(module: nn.Module, shared: Iterable[Tensor] = ()) -> Any:
    """A deep copy that shares the original's configs, and the tensors in `shared`."""
    configs = [vars(child)["config"] for child in module.modules() if "config" in vars(child)]
    return deepcopy(module, memo={id(each): each for each in (*configs, *shared)})
