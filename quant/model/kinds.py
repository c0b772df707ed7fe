"""Refusals for intact folders that hold something other than a causal language model."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from quant.errors import Refusal, some

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|ia3_l|base_layer)(\.|$)")
_TASK_HEAD = re.compile(r"(^|\.)(score|classifier|classification_head|qa_outputs)\.")
_GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_NO_GGUF = re.compile(r"mmproj|(^|[./])imatrix(_[a-z]+)?\.gguf$|-(?!00001)\d{5}-of-\d{5}\.gguf$")
_NAME_A_MODEL = "Only causal language models are read here: name one that generates text."


class WrongKind(Refusal):
    """The files are not damaged, but are not of a kind that can be read."""


def adapter_refusal(name: object) -> WrongKind:
    return WrongKind(
        f"{name} is a PEFT adapter (such as LoRA), not a whole model. Merge it into its base model "
        "with `peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()`, and "
        "save that with its tokenizer, or pass it to `quant.quantize`. To evaluate or generate "
        "without merging, name the base model, and this as `adapter=`."
    )


def gguf_models(files: Collection[str]) -> list[str]:
    """The GGUF files that are language models, by their names. A split one counts once."""
    return sorted(file for file in files if file.endswith(".gguf") and not _NO_GGUF.search(file))


def gguf_refusal(name: object, files: Collection[str]) -> WrongKind:
    paths = (f"{name}/{file}" for file in gguf_models(files))
    return WrongKind(f"{name} has its weights in GGUF files. Name one: {some(paths, 30)}.")


def no_config_refusal(name: str, files: Collection[str]) -> Refusal:
    """For a folder or a repository that has these `files`, and no config.json."""
    if ADAPTER_CONFIG in files:
        return adapter_refusal(name)
    if "model_index.json" in files:
        return WrongKind(f"{name} is a diffusers pipeline. {_NAME_A_MODEL}")
    if "params.json" in files:
        return WrongKind(
            f"{name} is in Meta's or Mistral's own format, with no config.json. Name the model's "
            "transformers version, or convert it with transformers' script."
        )
    if gguf_models(files):
        return gguf_refusal(name, files)
    inner = sorted(str(Path(file).parent) for file in files if file.endswith("/config.json"))
    hint = f", such as {some(inner, 3)} in it" if inner else ""
    return Refusal(
        f"{name} is not a model folder: it has no config.json. Name the folder that has{hint}."
    )


def check_causal(config: PreTrainedConfig, folder: Path) -> None:
    """Refuse a model whose tokens see those after them. transformers builds some as causal LMs."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise WrongKind(f"{folder} is an encoder-decoder ({config.model_type}). {_NAME_A_MODEL}")
    is_decoder = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    is_encoder = type(text) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    is_bidirectional |= getattr(text, "attn_type", None) == "bi"
    if is_encoder or is_bidirectional or getattr(text, "is_causal", True) is False:
        raise WrongKind(
            f"{folder} is an encoder ({config.model_type} with bidirectional attention), as "
            f"embedding models and classifiers are. {_NAME_A_MODEL}"
        )


def check_not_embedding_model(folder: Path) -> None:
    """Its pooling and dense layers lie in folders of their own, which no checkpoint holds."""
    if (folder / "modules.json").is_file():
        raise WrongKind(
            f"{folder} is a sentence-transformers embedding model, and a checkpoint would lack "
            "its pooling. To quantize only its language model, remove modules.json from a copy."
        )


def check_no_adapter(name: object, keys: Collection[str]) -> None:
    """Refuse a model whose tensors, named by `keys`, include a PEFT adapter's."""
    if any(map(_ADAPTER_TENSOR.search, keys)):
        raise adapter_refusal(name)


def claims_to_generate(config: PreTrainedConfig) -> bool:
    return bool(_GENERATES.search(str(config.architectures)))


def check_no_task_head(
    config: PreTrainedConfig, folder: Path, keys: Collection[str], is_used: Callable[[str], bool]
) -> None:
    """Refuse a classifier. A model that also has its LM head, and says so, is a language model."""
    heads = [key for key in keys if _TASK_HEAD.search(key) and not is_used(key)]
    has_lm_head = getattr(config, "tie_word_embeddings", False) or any("lm_head" in k for k in keys)
    if heads and not (claims_to_generate(config) and has_lm_head):
        raise WrongKind(
            f"{folder} is a classifier, reranker or reward model: its head is {some(heads, 2)}, "
            f"which a language model has no place for. {_NAME_A_MODEL}"
        )


def own_model_classes(config: PreTrainedConfig) -> list[str]:
    """The classes in the model's own code that its config asks for, as `module.Class`."""
    classes = getattr(config, "auto_map", None)
    if not isinstance(classes, dict):
        return []
    return [str(name) for auto, name in classes.items() if auto.startswith("AutoModel")]


def needs_own_code(model: PreTrainedModel) -> bool:
    """Whether the config asks for classes of its own, none of which transformers has taken over."""
    names = {name.rpartition(".")[2].lower() for name in own_model_classes(model.config)}
    return bool(names) and type(model).__name__.lower() not in names


def own_code_refusal(folder: Path, evidence: str) -> WrongKind:
    return WrongKind(
        f"{folder} needs its own modelling code (auto_map in config.json): {evidence}. A model's "
        "own code is never run. Name a version of it that transformers runs by itself."
    )
