"""Self-generated calibration: how much text the model adds to the calibration set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OwnText:
    """Self-generated calibration adds `times` as many windows, up to `limit` tokens in all.

    A few dozen windows are easily overfitted: the solver can make the error on them less than half
    of that on new text. The model's own continuations of them are as good a guide to its outputs.
    """

    times: float = 3.0
    limit: int = 2**18

    def __post_init__(self) -> None:
        if not (0 <= self.times <= 1000 and isinstance(self.limit, int) and self.limit <= 2**27):
            raise ValueError("times must be from 0 to 1,000, and limit a count of at most 2^27")

    def added(self, windows: int, length: int) -> int:
        """The number of windows to add to that many windows of `length` tokens."""
        return max(0, min(round(self.times * windows), self.limit // length - windows))
