"""Perplexity, and KL divergence from a reference model, computed a chunk of logits at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quant_eval.uncertainty import MAX_EXPONENT, standard_error
from quant_kernels.logits import scores


@dataclass
class Scorer:
    """Accumulates losses. With windows of one length, the mean is that of the GPTQ paper."""

    predictions: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    has_reference: bool = False
    window_losses: list[float] = field(default_factory=list)  # each window's mean
    window_kl: list[float] = field(default_factory=list)
    float_window_losses: list[float] = field(default_factory=list)

    def add_window(
        self, targets: Tensor, logits: Iterable[Tensor], reference: Iterable[Tensor | None]
    ) -> None:
        """`add` for one window, whose logits come in chunks."""
        self.add_windows([(targets, logits, reference)])

    def add_windows(
        self, windows: Iterable[tuple[Tensor, Iterable[Tensor], Iterable[Tensor | None]]]
    ) -> None:
        """`add_window` for each. The totals stay on the device until the last one is done."""
        totals, lengths = [], []
        for targets, logits, reference in windows:
            done, parts = 0, []
            for chunk, reference_chunk in zip(logits, reference, strict=False):
                own_targets = targets[done : done + len(chunk)]
                parts.append(self._totals(own_targets, chunk, reference_chunk))
                done += len(chunk)
            totals.append(torch.stack(parts).sum(0))
            lengths.append(len(targets))
        on_host = torch.stack(totals).tolist() if totals else []
        for found, length in zip(on_host, lengths, strict=True):
            self._count(*found)
            self.window_losses.append(found[0] / length)
            self.float_window_losses.append(found[1] / length)
            self.window_kl.append(found[2] / length)

    def add(self, targets: Tensor, logits: Tensor, reference: Tensor | None = None) -> None:
        """Count the next tokens `targets` [t], under both models' logits [t, vocabulary]."""
        self._count(*self._totals(targets, logits, reference).tolist())

    def _count(self, loss: float, reference_loss: float, divergence: float, agreed: float) -> None:
        self.loss += loss
        self.reference_loss += reference_loss
        self.divergence += divergence
        self.agreements += round(agreed)

    def _totals(self, targets: Tensor, logits: Tensor, reference: Tensor | None) -> Tensor:
        """The arguments of `_count` [4], in float64 so that the chunks' size does not matter."""
        self.predictions += len(targets)
        self.has_reference |= reference is not None
        return scores(targets.to(logits.device), logits, reference).sum(0, dtype=torch.float64)

    def result(self) -> dict[str, Any]:
        """`kl` is KL(reference ‖ model), in nats per token. Without a reference it is None."""
        if not self.predictions:
            raise ValueError("Nothing was scored.")
        compared: dict[str, Any] = {
            "float_perplexity": self._perplexity(self.reference_loss),
            "kl": self.divergence / self.predictions,
            "kl_stderr": standard_error(self.window_kl),
            "top1_agreement": self.agreements / self.predictions,
            "window_kl": self.window_kl,
            "float_window_losses": self.float_window_losses,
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
