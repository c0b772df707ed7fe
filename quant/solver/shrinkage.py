"""Shrinkage of the Hessian towards the identity: more damping for a smaller calibration set."""

from dataclasses import dataclass
from typing import Protocol


class Shrinkage(Protocol):
    def share(self, inputs: int, tokens: int) -> float:
        """What to add to H's diagonal besides the damping, as a fraction of its mean."""


@dataclass(frozen=True)
class SamplingNoise:
    """`strength` · √(inputs / tokens), which is the relative error of a sampled covariance.

    Without it the solver hides errors in directions that only the calibration text leaves empty.
    """

    strength: float = 0.8

    def __post_init__(self) -> None:
        if not isinstance(self.strength, int | float) or not self.strength >= 0:
            raise ValueError("strength must be a number, at least 0")

    def share(self, inputs: int, tokens: int) -> float:
        return self.strength * (inputs / tokens) ** 0.5
