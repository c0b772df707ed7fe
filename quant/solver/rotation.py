"""Rotations that can be folded into a model's weights, as in QuaRot.

An RMSNorm without its gain commutes with any orthogonal R. So the residual stream x may become x R,
if each matrix that reads it becomes W · diag(gain) · R and each that adds to it Rᵀ W. Attention
only averages a head's values, so those may be rotated likewise. R spreads outliers evenly.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

_LARGEST_FACTOR = 128  # of a Kronecker product; each costs its order in products for a weight


class Rotation(Protocol):
    @property
    def residual(self) -> bool:
        """Whether the residual stream is rotated."""
        return True

    @property
    def values(self) -> bool:
        """Whether each attention head's values are."""
        return True

    def rotate(self, x: Tensor) -> Tensor:
        """x R, for float32 x [rows, n] on the CPU. R is orthogonal, and depends only on n."""


@dataclass(frozen=True)
class HadamardRotation:
    """R = diag(random signs) · H, where H is a Kronecker product of small Hadamard matrices.

    H is never formed: each factor multiplies one axis of x.
    """

    residual: bool = True
    values: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.residual, bool) and isinstance(self.values, bool)):
            raise ValueError("residual and values must be true or false")
        if not (self.residual or self.values):
            raise ValueError("it would rotate nothing; use method.rotation=null")
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise ValueError("seed must be an integer from 0 to 2^63 - 1")

    def rotate(self, x: Tensor) -> Tensor:
        rows, n = x.shape
        generator = torch.Generator().manual_seed(self.seed)
        x = x * (torch.randint(2, (n,), generator=generator) * 2 - 1).to(x)
        inner = 1
        for factor in _factors(n):
            order, factor = len(factor), factor.to(x)
            if inner == 1:
                x = x.reshape(-1, order) @ factor
            else:
                x = factor.T @ x.reshape(-1, order, inner)
            inner *= order
        return x.reshape(rows, n)


@dataclass(frozen=True)
class SortedChannels:
    """Orders the residual stream's channels by the size of the final norm's gain.

    llama.cpp rounds the LM head's inputs in blocks, and one outlier ruins the rest of its block.
    Sorting gathers the outliers in one block. A permutation commutes with every kind of norm, so
    no gain is folded and tied embeddings stay tied.
    """

    def permutation(self, gains: Tensor) -> "Permutation":
        return Permutation(gains.abs().argsort(stable=True))


@dataclass(frozen=True, eq=False)
class Permutation:
    """The `Rotation` whose channel i is the original's channel `order`[i]."""

    order: Tensor
    residual, values = True, False

    def rotate(self, x: Tensor) -> Tensor:
        return x[:, self.order]


@cache
def _factors(n: int) -> list[Tensor]:
    """Orthogonal matrices whose orders multiply to n, innermost first.

    Sylvester's construction serves the powers of two, and Paley's the odd part times 4 or 8.
    """
    odd = n // (n & -n)
    outer = []
    if odd > 1:
        found = (_paley(order) for order in (4 * odd, 8 * odd) if n % order == 0)
        outer = [next((matrix for matrix in found if matrix is not None), _hartley(odd))]
        n //= len(outer[0])
    inner = []
    while n > 1:
        inner.append(_sylvester(min(n, _LARGEST_FACTOR)))
        n //= len(inner[-1])
    return [(matrix / math.sqrt(len(matrix))).float() for matrix in (*inner, *outer)]


def _sylvester(order: int) -> Tensor:
    if order == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _sylvester(order // 2))


def _paley(order: int) -> Tensor | None:
    """A matrix of ±1 with orthogonal rows, if the order is q + 1 or 2 (q + 1) for a fit prime q."""
    if _is_prime(q := order - 1):
        return _conference(q) + torch.eye(order)
    if _is_prime(q := order // 2 - 1) and q % 4 == 1:
        on_diagonal = torch.tensor([[1.0, -1.0], [-1.0, -1.0]])
        return torch.kron(_conference(q), _sylvester(2)) + torch.kron(torch.eye(q + 1), on_diagonal)
    return None


def _conference(q: int) -> Tensor:
    """[q + 1, q + 1]: whether j − i is a square modulo the prime q, within a border of ±1."""
    numbers, character = torch.arange(q), -torch.ones(q)
    character[numbers.square() % q] = 1
    character[0] = 0
    matrix = torch.zeros(q + 1, q + 1)
    matrix[0, 1:], matrix[1:, 0] = 1, character[-1]
    matrix[1:, 1:] = character[(numbers - numbers[:, None]) % q]
    return matrix


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def _hartley(order: int) -> Tensor:
    """For an order with no Hadamard matrix: its rows are orthogonal, and no entry exceeds √2."""
    numbers = torch.arange(order, dtype=torch.float64)
    angles = torch.outer(numbers, numbers) * (2 * math.pi / order)
    return angles.cos() + angles.sin()
