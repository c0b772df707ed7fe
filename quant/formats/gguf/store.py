"""A GGUF model's tensors under transformers' names: packed where we have the grid, else decoded."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from quant.errors import Refusal, some
from quant.formats.gguf import rotary
from quant.formats.gguf.blocks import TYPES
from quant.formats.gguf.config import Keys, keys_of
from quant.formats.gguf.container import package
from quant.formats.gguf.header import Entry, Header
from quant.formats.gguf.tensors import from_file, movable_inputs, stored_names, tensor_names
from quant.model import LazyModel, ModelSpec
from quant.model.kinds import WrongKind
from quant.model.overlay import View, ViewStore
from quant.solver import Scheme
from quant.utils.console import Fallbacks

_DECODED_AT_ONCE = 2**20  # bytes: the package's temporaries are many times as large as its result
_FUSED = {  # llama.cpp's converter may put these matrices' rows one after another
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class GgufStore(ViewStore):
    def __init__(self, header: Header, model: ModelSpec) -> None:
        self.header = header
        self.decoded: dict[str, str] = {}  # the type of each tensor that is read as float32
        keys = {name: key for key, name in tensor_names(model.skeleton).items()}
        if not getattr(model.skeleton.config, "no_bias", True):  # MPT's are built once found
            modules = stored_names(model.skeleton).items()
            keys |= {f"{name}.bias": f"{module}.bias" for module, name in modules}
        groups: dict[tuple[str | None, range | None], dict[str, Entry]] = defaultdict(dict)
        strays = []
        for name, entry, rows in _weights(header, model, keys):
            if name not in keys:
                strays.append(name)
            elif entry.is_quantized and not _stays_packed(model, keys[name], entry.kind):
                _check_decoder(name, entry)
                groups[entry.kind, rows][name] = entry
            else:
                groups[None, rows][name] = entry
        if strays:
            raise WrongKind(
                f"{header.files[0]} has {some(strays, 3)}, which transformers' "
                f"{type(model.skeleton).__name__} has no place for."
            )
        views: dict[str, View] = {}
        for (kind, rows), entries in groups.items():
            headers = {name: (e.stored, "f32" if kind else e.kind) for name, e in entries.items()}
            for key, (stored, arrange) in from_file(model.skeleton, headers).items():
                views[key] = stored, partial(_read, kind, rows, arrange)
                if kind:
                    self.decoded[key] = kind
        super().__init__(header.files, views)

    @property
    def is_quantized(self) -> bool:
        return any(entry.is_quantized for entry in self.header.tensors.values())

    def decoded_schemes(self) -> dict[str, Scheme]:
        """For each `decoded` module, a plain grid that is about as fine as its type."""
        gguf, schemes = package(), {}
        for key, kind in self.decoded.items():
            length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]]
            schemes[key.removesuffix(".weight")] = Scheme(max(2, 8 * size // length), 32, False)
        return schemes

    def note(self) -> str | None:
        """On the `decoded` tensors, if there are any."""
        counts = Counter(map(str.upper, self.decoded.values())).most_common()
        kinds = ", ".join(f"{count} in {kind}" for kind, count in counts)
        note = (
            f"No kernel here takes some matrices of {self.files[0].name} ({kinds}). They are "
            "decoded exactly, and take the memory and the time of floats."
        )
        return note if counts else None


def note_decoded(model: LazyModel, fallbacks: Fallbacks) -> None:
    """Say so if a GGUF model is not run as its file holds it."""
    store = model.weights.store
    if isinstance(store, GgufStore) and (note := store.note()):
        fallbacks.add("tensors", note)


def _weights(
    header: Header, model: ModelSpec, keys: Mapping[str, str]
) -> Iterator[tuple[str, Entry, range | None]]:
    """The tensors that text passes through. `keys` has the model's name for each of the file's.

    Each part of a fused tensor that the model keeps apart gets its own name, and its rows.
    """
    settings = keys_of(header)
    for name, entry in header.tensors.items():
        if _is_unused(name, settings):
            continue
        module = re.sub(r"^blk\.\d+\.|\.\w+$", "", name)
        parts = [name.replace(module, part) for part in _FUSED.get(module, ())]
        if name in keys or not parts or any(part not in keys for part in parts):
            yield name, entry, None
            continue
        ends = [0, *accumulate(len(model.skeleton.get_parameter(keys[part])) for part in parts)]
        if ends[-1] != entry.shape[-2:][0]:
            raise Refusal(f"{name} in {entry.stored.file} has other sizes than its metadata says.")
        for part, span in zip(parts, pairwise(ends), strict=True):
            yield part, entry, range(*span)


def _is_unused(name: str, keys: Keys) -> bool:
    """Rotary tensors, which are in the config; blocks that only draft further tokens; and the k
    and v of blocks that take those of an earlier one."""
    if name.endswith(rotary.TENSORS):
        return True
    found = re.match(r"blk\.(\d+)\.(attn_[kv][._])?", name)
    if not found:
        return False
    if shared := found[2] and keys.get("attention.shared_kv_layers"):
        return int(found[1]) >= keys["block_count"] - shared
    return "nextn_predict_layers" in keys and int(found[1]) >= keys["block_count"]


def _stays_packed(model: ModelSpec, key: str, kind: str) -> bool:
    module = key.removesuffix(".weight")
    is_packable = kind in TYPES and module in model.shapes
    return is_packable and movable_inputs(model, module) % TYPES[kind].length == 0


def _check_decoder(name: str, entry: Entry) -> None:
    try:
        _decode(entry.kind, torch.zeros(1, entry.stored.shape[-1], dtype=torch.uint8))
    except NotImplementedError:
        raise WrongKind(
            f"{name} in {entry.stored.file} is {entry.kind.upper()}, which the gguf package cannot "
            "decode. Name a file of another type."
        ) from None


def _read(
    kind: str | None, rows: range | None, arrange: Callable[[Tensor], Tensor], data: Tensor
) -> Tensor:
    if rows:
        data = data[rows.start : rows.stop].clone()
    return arrange(_decode(kind, data) if kind else data)


def _decode(kind: str, data: Tensor) -> Tensor:
    """From blocks, uint8 [..., bytes of a row], the float32 values."""
    gguf = package()
    code = gguf.GGMLQuantizationType[kind.upper()]
    shape = gguf.quant_shape_from_byte_shape(data.shape, code)
    values = data.new_empty(shape, dtype=torch.float32)
    if not data.is_meta:
        step = max(1, _DECODED_AT_ONCE // data.shape[-1])
        runs = (each.view(-1, each.shape[-1]).split(step) for each in (data, values))
        for blocks, rows in zip(*runs, strict=True):
            rows.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), code)))
    return values
