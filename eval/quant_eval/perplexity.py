"""Perplexity, and the distance from a reference model, summed over logits a chunk at a time."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass
class Scorer:
    """Sums over predictions. With windows of one length, the mean is that of the GPTQ paper."""

    predictions: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    has_reference: bool = False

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
        self.divergence += float(log_p.sub_(log_q).mul_(p).masked_fill_(p == 0, 0).sum())

    def result(self) -> dict[str, float | None]:
        """`kl` is KL(reference ‖ model), in nats a token."""
        if not self.predictions:
            raise ValueError("Nothing was scored.")
        compared = {
            "float_perplexity": self._perplexity(self.reference_loss),
            "kl": self.divergence / self.predictions,
            "top1_agreement": self.agreements / self.predictions,
        }
        own: dict[str, float | None] = {"perplexity": self._perplexity(self.loss)}
        return own | (compared if self.has_reference else dict.fromkeys(compared))

    def _perplexity(self, loss: float) -> float:
        mean = loss / self.predictions
        return math.inf if mean > 700 else math.exp(mean)
