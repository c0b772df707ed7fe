"""Loads checkpoints with other tools and saves their logits, and has those tools write some.

It is a process of its own, since importing GPTQModel patches transformers.

    python in_runtimes.py SOURCE LOADER:FOLDER...
"""

import os
import sys

# It would compile for minutes.
os.environ |= {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"

import torch
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 43)[None]


def by_gptqmodel(source, folder):
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = {"desc_act": True, "act_group_aware": False, "sym": False, "device": "cpu"}
    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=32, **settings))
    rows = torch.randint(300, (4, 64)).tolist()
    model.quantize([{"input_ids": row, "attention_mask": [1] * 64} for row in rows])
    model.save(folder)


def main(source, *jobs):
    from gptqmodel import GPTQModel

    for loader, folder in (job.split(":", 1) for job in jobs):
        if loader == "make":
            by_gptqmodel(source, folder)
        if loader == "transformers":
            model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
        else:
            model = GPTQModel.load(folder, device="cpu", backend="torch").model
        with torch.no_grad():
            torch.save(model(TOKENS).logits.double(), f"{folder}/{loader}.logits")


if __name__ == "__main__":
    main(*sys.argv[1:])
