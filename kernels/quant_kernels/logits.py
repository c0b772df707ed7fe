"""Sampling from logits, and scoring them.

The native kernels pass over the logits twice. Torch passes a dozen times, which on a CPU takes half
as long as the LM head's matmul.
"""

import torch
from torch import Tensor

from quant_kernels import native


def draw(logits: Tensor, quantiles: Tensor, temperature: float) -> Tensor:
    """For each row of float32 logits [rows, vocabulary], the first token [rows] at which the
    cumulative probability reaches its quantile [rows], which is in (0, 1].

    That takes one random number a row, where `torch.multinomial` takes one for every token.
    """
    if not native.beats_torch(logits, quantiles):
        cumulative = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, quantiles[:, None] * cumulative[:, -1:])[:, 0]
    tokens = torch.empty(len(logits), dtype=torch.int64)
    logits, quantiles = logits.contiguous(), quantiles.expand(len(logits)).contiguous()
    tensors = logits, quantiles, tokens
    native.run("quant_draw", native.kernels(), *tensors, *logits.shape, temperature)
    if (tokens < 0).any():
        raise FloatingPointError("the model's logits are not finite")
    return tokens


def scores(targets: Tensor, logits: Tensor, reference: Tensor | None) -> Tensor:
    """Four scores [tokens, 4] for each prediction of `targets` [tokens] by the logits
    [tokens, vocabulary]: its loss, the reference's loss, KL(reference ‖ model), and whether both
    find the same token likeliest. Without a reference the last three are 0."""
    both = [logits] if reference is None else [logits, reference]
    if logits.is_cpu:
        both = [x.float().contiguous() for x in both]
    if not native.beats_torch(*both):
        return _scores_by_torch(targets[:, None], *both)
    rows, vocabulary = logits.shape
    if both[-1].shape != logits.shape or targets.shape != (rows,):
        raise ValueError("The targets and both models' logits must have the same sizes.")
    if ((targets < 0) | (targets >= vocabulary)).any():
        raise IndexError(f"A target lies outside the vocabulary of {vocabulary}.")
    targets, found = targets.long().contiguous(), torch.empty(rows, 4, dtype=torch.float64)
    theirs = None if reference is None else both[1]
    native.run("quant_score", native.kernels(), both[0], theirs, targets, found, rows, vocabulary)
    return found


def _scores_by_torch(targets: Tensor, logits: Tensor, reference: Tensor | None = None) -> Tensor:
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    each = log_q.new_zeros(4, len(targets))
    each[0] = -log_q.gather(1, targets)[:, 0]
    if reference is not None:
        log_p = reference.log_softmax(-1, dtype=torch.float32)
        each[1] = -log_p.gather(1, targets)[:, 0]
        each[3] = log_p.argmax(-1) == log_q.argmax(-1)
        p = log_p.exp()
        terms = log_p.sub_(log_q).mul_(p)  # p log(p / q), in place to spare memory
        each[2] = terms.masked_fill_(p == 0, 0).sum(-1)
    return each.T
