"""Train a LoRA adapter on a packed checkpoint, with a plain PyTorch loop.

python train_lora.py my-run my-adapter --steps 32
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, get_linear_schedule_with_warmup

import quant

C4 = "hf://datasets/allenai/c4/en/c4-train.00000-of-01024.json.gz"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("adapter", help="the folder to write")
    parser.add_argument("--data", default=C4, help="JSON lines with a `text` field")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seqlen", type=int, default=256)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = quant.load(args.checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=args.rank, lora_alpha=args.rank
    )
    model = get_peft_model(model, config).train()
    model.print_trainable_parameters()

    # Each window is the start of a document that is long enough.
    rows = load_dataset("json", data_files=args.data, split="train", streaming=True)
    rows = rows.map(lambda row: tokenizer(row["text"], truncation=True, max_length=args.seqlen))
    rows = rows.filter(lambda row: len(row["input_ids"]) == args.seqlen)
    batches = list(rows.take(args.steps * args.batch).iter(args.batch))
    if len(batches) < args.steps:
        parser.error(
            f"The texts of at least {args.seqlen} tokens fill only {len(batches)} steps. "
            "Lower --seqlen or --steps."
        )

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.lr, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 16, args.steps)
    for step, batch in enumerate(batches, start=1):
        tokens = torch.tensor(batch["input_ids"], device=model.device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.adapter)


if __name__ == "__main__":
    main()
