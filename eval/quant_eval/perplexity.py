"""Perplexity, and the distance from a reference model, summed over logits a chunk at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from quant_eval.uncertainty import MAX_EXPONENT, standard_error


@dataclass
class Scorer:
    """Sums over predictions. With windows of one length, the mean is that of the GPTQ paper."""

    predictions: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    has_reference: bool = False
    window_losses: list[float] = field(default_factory=list)  # each window's mean
    window_kl: list[float] = field(default_factory=list)

    def add_window(
        self, targets: Tensor, logits: Iterable[Tensor], reference: Iterable[Tensor | None]
    ) -> None:
        """`add` for one window, whose logits come in chunks."""
        loss_before = self.loss
        divergence_before = self.divergence
        done = 0
        for chunk, reference_chunk in zip(logits, reference, strict=False):
            self.add(targets[done : done + len(chunk)], chunk, reference_chunk)
            done += len(chunk)
        self.window_losses.append((self.loss - loss_before) / len(targets))
        self.window_kl.append((self.divergence - divergence_before) / len(targets))

    def add(self, targets: Tensor, logits: Tensor, reference: Tensor | None = None) -> None:
        """Count the next tokens `targets` [t], under both models' logits [t, vocabulary]."""
        targets = targets.to(logits.device)[:, None]
        log_q = logits.float().log_softmax(-1)
        self.predictions += len(targets)
        self.loss -= float(log_q.gather(1, targets).sum())
        if reference is None:
            return
        log_p = reference.float().log_softmax(-1)
        self.has_reference = True
        self.reference_loss -= float(log_p.gather(1, targets).sum())
        self.agreements += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
        p = log_p.exp()
        terms = log_p.sub_(log_q).mul_(p)  # p log(p / q), in place to spare memory
        self.divergence += float(terms.masked_fill_(p == 0, 0).sum())

    def result(self) -> dict[str, Any]:
        """`kl` is KL(reference ‖ model), in nats a token. Without a reference it is None."""
        if not self.predictions:
            raise ValueError("Nothing was scored.")
        compared: dict[str, Any] = {
            "float_perplexity": self._perplexity(self.reference_loss),
            "kl": self.divergence / self.predictions,
            "kl_stderr": standard_error(self.window_kl),
            "top1_agreement": self.agreements / self.predictions,
            "window_kl": self.window_kl,
        }
        if not self.has_reference:
            compared = dict.fromkeys(compared)
        perplexity = self._perplexity(self.loss)
        loss_error = standard_error(self.window_losses)
        return {
            "perplexity": perplexity,
            "window_losses": self.window_losses,
            "perplexity_stderr": None if loss_error is None else perplexity * loss_error,
            **compared,
        }

    def _perplexity(self, loss: float) -> float:
        mean = loss / self.predictions
        return math.inf if mean > MAX_EXPONENT else math.exp(mean)
