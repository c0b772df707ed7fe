"""Writing GGUF files, through the `gguf` package, with one block of the model in memory."""

import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.errors import Refusal

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
NamedTensor = tuple[str, Tensor, str]  # a name, values or blocks, and the name of their type


def package() -> Any:
    """The `gguf` module, which is an optional dependency."""
    if importlib.util.find_spec("gguf") is None:
        raise Refusal("GGUF needs the `gguf` package. Install it with `pip install gguf`.")
    import gguf

    return gguf


def file_type(kind: str) -> int:
    """llama.cpp's number for a file of that block type. Of a K-quant's mixes, S is the purest."""
    numbers = package().LlamaFileType.__members__
    name = f"MOSTLY_{kind.upper()}"
    return int(numbers[name] if name in numbers else numbers[f"{name}_S"])


def write(
    path: Path,
    metadata: dict[str, Any],
    templates: Any,
    tensors: Callable[[], Iterable[NamedTensor]],
    limit: int,
) -> None:
    """`tensors` is called twice. A model of more than `limit` bytes becomes several files."""
    gguf = package()
    metadata = dict(metadata)
    architecture = metadata.pop(gguf.Keys.General.ARCHITECTURE)
    writer = gguf.GGUFWriter(path, architecture, split_max_size=limit)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        adders[type(value)](key, value)
    if isinstance(templates, dict):
        writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])
    elif templates:
        writer.add_chat_template(templates)
    for name, tensor, kind in tensors():
        data = _bytes_of(tensor)
        code = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, code)
    # It warns when a model is small enough for one file.
    with _errors_only(gguf.gguf_writer.logger), closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor, _ in tensors():
            writer.write_tensor_data(_bytes_of(tensor).view(_CheckedArray))


class _CheckedArray(np.ndarray):
    """numpy's own `tofile` says nothing if the disk refuses the last few kilobytes."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.data)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().view(torch.uint8).numpy()


@contextmanager
def _errors_only(logger: logging.Logger) -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
