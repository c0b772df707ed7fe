"""GGUF files, through the `gguf` package, with one block of the model in memory."""

import importlib.util
import struct
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.errors import Refusal, first_line
from quant.formats.gguf.blocks import TYPES
from quant.formats.translated import Place

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
Entry = tuple[str, Tensor, str]  # a name, values or blocks, and the name of their type


def package() -> Any:
    if importlib.util.find_spec("gguf") is None:
        raise Refusal("GGUF needs the `gguf` package. Install it with `pip install gguf`.")
    import gguf

    return gguf


def write(
    path: Path,
    metadata: dict[str, Any],
    templates: Any,
    entries: Callable[[], Iterable[Entry]],
    limit: int,
) -> None:
    """`entries` is called twice. A model of more than `limit` bytes becomes several files."""
    gguf, metadata = package(), dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_size=limit)
    kinds = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
    for key, value in metadata.items():
        getattr(writer, f"add_{kinds[type(value)]}")(key, value)
    if isinstance(templates, dict):
        writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])
    elif templates:
        writer.add_chat_template(templates)

    def raw(tensor: Tensor) -> np.ndarray:
        return tensor.contiguous().view(torch.uint8).numpy()

    for name, tensor, kind in entries():
        data = raw(tensor)
        code = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, code)
    level, logger = gguf.gguf_writer.logger.level, gguf.gguf_writer.logger
    logger.setLevel("ERROR")  # it warns when a model is small enough for one file
    try:
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for _, tensor, _ in entries():
                writer.write_tensor_data(raw(tensor))
    finally:
        logger.setLevel(level)


def read_places(file: Path) -> dict[str, tuple[Place, str]]:
    """Each tensor's place, and the name of its type. Blocks are uint8 [rows, bytes]."""
    gguf = package()

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            """Steps over arrays: the package takes many seconds to read a vocabulary."""
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, raw_type)
            data, end = memoryview(self.data), start + 12
            kind, count = struct.unpack_from("<IQ", data, start)
            if kind == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
            return end - start, [self.data[start:end]], [], []

    try:
        tensors = Reader(file).tensors
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise Refusal(
            f"{file} is damaged or cut short ({first_line(error)}). Copy it again."
        ) from error
    found = {}
    for tensor in tensors:
        kind, shape = tensor.tensor_type.name.lower(), tuple(map(int, tensor.shape[::-1]))
        if kind not in FLOATS and kind not in TYPES:
            raise Refusal(f"{tensor.name} in {file} is {kind}, which is not run here.")
        shape = shape if kind in FLOATS else tuple(tensor.data.shape)
        found[tensor.name] = (
            Place(file, tensor.data_offset, shape, FLOATS.get(kind, torch.uint8)),
            kind,
        )
    return found
