"""Small random models, and text for them."""

import json
import random
from functools import cache

import torch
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


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
