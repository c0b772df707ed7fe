"""A saved LoRA adapter on a model: for `quant.load`, and for the commands' `adapter=`."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from quant.errors import Refusal
from quant.model.download import download_adapter
from quant.model.experts import find_experts
from quant.model.frozen import present_as_linear
from quant.model.kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quant.model.lazy import LazyModel, R
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime, is_oom
from quant.utils.files import read_json


def locate_adapter(name: str, model: LazyModel[Any], fallbacks: Fallbacks) -> Path:
    """The folder of a LoRA adapter for `model`, given by folder or by Hub id[@revision]."""
    if importlib.util.find_spec("peft") is None:
        raise Refusal("An adapter needs PEFT. Run `pip install peft`.")
    folder = Path(name).expanduser()
    if not folder.exists():
        repo, _, revision = name.partition("@")
        folder = download_adapter(repo, revision or None)
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).is_file():
            raise Refusal(
                f"{name} is not an adapter: it has no {file}. Name the folder that PEFT's "
                "`save_pretrained` wrote."
            )
    config = read_json(folder / ADAPTER_CONFIG)
    changes_passes = config.get("alora_invocation_tokens") or config.get("layer_replication")
    if config.get("peft_type") != "LORA" or changes_passes:
        raise Refusal(
            f"{name} is not a plain LoRA adapter. Load it in Python, with "
            "`peft.PeftModel.from_pretrained(quant.load(CHECKPOINT), ADAPTER)`."
        )
    base = config.get("base_model_name_or_path")
    if model.packed and base and Path(str(base)).resolve() != model.folder.resolve():
        fallbacks.add(
            "adapter",
            f"The adapter was trained on {base}. Unless that is this checkpoint, it may not fit: "
            "quantization can rescale or rotate the layers' inputs and outputs.",
        )
    return folder


@contextmanager
def _experts_as_saved(model: PreTrainedModel) -> Iterator[None]:
    """PEFT would convert a MoE's adapter for fused experts, by the model's type. Ours are split."""
    model_type = model.config.model_type
    if find_experts(model):
        model.config.model_type = ""
    try:
        yield
    finally:
        model.config.model_type = model_type


def load_adapter(model: PreTrainedModel, folder: Path) -> Any:
    """`model` within a `peft.PeftModel`. Every tensor of the adapter must find its place."""
    from peft import PeftModel

    options = {"torch_device": "cpu", "strict_adapter_check": "error"}
    try:
        # PEFT initializes what it then overwrites.
        with torch.random.fork_rng(devices=[]), _experts_as_saved(model):
            return PeftModel.from_pretrained(model, str(folder), **options)
    except (ValueError, TypeError, RuntimeError, SafetensorError) as error:
        if is_oom(error):
            raise
        reason = " ".join(str(error).split())[:300].rstrip(". ")  # torch gives it on a second line
        raise Refusal(
            f"The adapter in {folder} cannot be loaded on this model ({reason}). Check that its "
            "files are whole, and name the checkpoint that it was trained on."
        ) from error


def with_adapter(model: LazyModel[R], name: str | None, fallbacks: Fallbacks) -> LazyModel[R]:
    """The model with the adapter of that name, if one is named."""
    return AdaptedModel(model, locate_adapter(name, model, fallbacks)) if name else model


class AdaptedModel(LazyModel[R]):
    """A model with an adapter. PEFT takes only a whole model, so it all stays in memory."""

    adapter: Path

    def __init__(self, base: LazyModel[R], adapter: Path) -> None:
        vars(self).update(vars(base))
        self._base, self.adapter = base, adapter
        model = base.whole()
        present_as_linear(model, base)
        self._whole = load_adapter(model, adapter).get_base_model()

    def on(self, runtime: Runtime) -> Self:
        if (runtime.device, runtime.backend) == (self.runtime.device, self.runtime.backend):
            return super().on(runtime)
        return type(self)(self._base.on(runtime), self.adapter)

    def whole(self, fast: bool = False) -> PreTrainedModel:
        return self._whole

    def load_block(self, index: int, dense: bool = False) -> nn.Module:
        return self._whole.get_submodule(self.block_names[index])

    def without_blocks(self, run_block: Callable[..., Any], end: str = "both") -> PreTrainedModel:
        """It shares the tensors of both ends, which an adapter may have trained too."""
        tensors = chain(self._whole.parameters(), self._whole.buffers())
        kept: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
        for index in range(len(self.block_names)):
            block = self.load_block(index)
            kept[id(block)] = stub = copy(block)
            stub.forward = partial(run_block, index)
        return deepcopy(self._whole, kept)
