"""Ways to compare and score the results of runs."""

import numpy as np
import torch

import naive
import quant
from quant.formats import open_model
from quant.pipeline.journal import Journal

TOKENS = torch.randint(300, (3, 24), generator=torch.Generator().manual_seed(1))


def same_weights(first, second):
    ours, theirs = naive.tensors(first["checkpoint"]), naive.tensors(second["checkpoint"])
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def scored_on_tokens():
    np.save("test.npy", TOKENS.numpy())
    return {"eval.datasets": ["test.npy"]}


def interrupt_after_first_block(patch):
    write = Journal.write

    def interrupted(journal, index, entry, kind="block"):
        if (index, kind) == (1, "block"):
            raise KeyboardInterrupt
        write(journal, index, entry, kind)

    patch.setattr(Journal, "write", interrupted)


PROBE_TOKENS = torch.arange(3, 43)[None]


def matrices(checkpoint):
    reader = open_model(str(checkpoint), "cpu").packed
    return {name: weight.dequantize() for name, weight in reader.read(reader.names).items()}


def logits(checkpoint, backend="reference"):
    return quant.load(checkpoint, "cpu", "float32", backend)(PROBE_TOKENS).logits.double()
