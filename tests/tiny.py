"""Small random models, and text for them."""

import io
import json
import random
from functools import cache

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
WORDS = "the a cat dog sat ran on under mat tree quickly slowly and but café, naïve; river stone"


def documents(count=120):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS.split(), k=rng.randint(5, 60))) + "." for _ in range(count)]


@cache
def _rules():
    rules = Tokenizer(models.BPE())
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    rules.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rules.train_from_iterator(documents(), trainer)
    return rules.to_str()


@cache
def sentencepiece_model():
    file = io.BytesIO()
    settings = {"vocab_size": 310, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents()), model_writer=file, **settings
    )
    return file.getvalue()


def tokenizer(bos=True, eos=True):
    """It never has a pad token."""
    rules = Tokenizer.from_str(_rules())
    if bos:
        rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = ({"bos_token": "<s>"} if bos else {}) | ({"eos_token": "</s>"} if eos else {})
    return PreTrainedTokenizerFast(tokenizer_object=rules, chat_template=TEMPLATE, **special)


def model(family, dtype=torch.float32, **changes):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 128, "initializer_range": 0.1}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes))
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide their loss
            parameter.data.normal_(std=0.1)
    return made.to(dtype).eval()


def save(family, folder, shard="1GB", **changes):
    model(family, **changes).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return folder


def save_mpt_with_biases(folder, **changes):
    """transformers builds none, so they are added to the file."""
    save("mpt", folder, no_bias=False, max_seq_len=128, **changes)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "wte" not in name and "lm_head" not in name]:
        tensors[name.replace("weight", "bias")] = torch.randn(len(tensors[name])) / 4
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_as_old_llama(folder, **changes):
    """Sharded `.bin` files, and only a `tokenizer.model`."""
    made = model("llama", **changes)
    made.config.save_pretrained(folder)
    state, files = made.state_dict(), {}
    for number in (0, 1):
        shard = dict(list(state.items())[number::2])
        torch.save(shard, folder / f"pytorch_model-{number}.bin")
        files |= dict.fromkeys(shard, f"pytorch_model-{number}.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
