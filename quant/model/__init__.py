"""A model folder, opened lazily: its checks, its tensors and its blocks."""

from quant.model.lazy import LazyModel
from quant.model.spec import ModelSpec
from quant.model.store import Shards, Stored, TensorStore

__all__ = ["LazyModel", "ModelSpec", "Shards", "Stored", "TensorStore"]
