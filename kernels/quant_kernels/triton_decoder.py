"""The blocks of a Llama-family model on a GPU: a few kernels each, and one CUDA graph a step.

Through transformers a step is over a thousand launches, and the GPU mostly waits for Python.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton import cdiv, next_power_of_2

from quant_kernels import triton_step as kernels
from quant_kernels.backends import Product, choose_backend
from quant_kernels.decoder import BlockWeights, CachedStep, Step
from quant_kernels.graphs import captured
from quant_kernels.packing import PackedWeight
from quant_kernels.trellis import TrellisWeight
from quant_kernels.triton_launch import launch, processors
from quant_kernels.triton_trellis_product import TritonTrellisProduct, can_join

TOKENS_AT_ONCE = 1024  # of a prompt, which bounds its activations
TILE = 4096  # values of the KV cache that a program of attention reads at a time
GATED = 512  # outputs of one program of the gate
MOST_SPLITS = 32
Matrix = PackedWeight | TrellisWeight


def norm_warps(padded: int) -> int:
    return min(max(padded // 256, 1), 16)


def _can_join(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, PackedWeight) and isinstance(second, PackedWeight):
        is_alike = (first.bits, first.codebook) == (second.bits, second.codebook)
        return is_alike and torch.equal(first.g_idx, second.g_idx)
    if isinstance(first, TrellisWeight) and isinstance(second, TrellisWeight):
        return can_join(first, second)
    return False


def _product(run: list[Any], device: torch.device) -> Product:
    """For matrices of one kind, each of which can join the next."""
    prepare = choose_backend("triton", device).prepare
    if isinstance(run[0], PackedWeight):
        return prepare(PackedWeight.join(run).for_kernels())
    return TritonTrellisProduct(*run) if run[1:] else prepare(run[0])


class _Fused:
    """Matrices that share an input, fused. Neighbours are joined if their layouts agree."""

    def __init__(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], like: Tensor
    ) -> None:
        runs: list[list[Matrix]] = []
        for matrix in (each.to(like.device) for each in matrices):
            if runs and _can_join(runs[-1][-1], matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self._products = [_product(run, like.device) for run in runs]
        self._bias = None
        if any(bias is not None for bias in biases):
            pairs = zip(matrices, biases, strict=True)
            parts = [like.new_zeros(m.outputs) if b is None else b.to(like) for m, b in pairs]
            self._bias = torch.cat(parts)

    def __call__(self, x: Tensor) -> Tensor:
        parts = [product(x) for product in self._products]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return y if self._bias is None else y.add_(self._bias)


class _Block:
    def __init__(self, weights: BlockWeights, head_dim: int, like: Tensor) -> None:
        self.qkv, self.o, self.gate_up, self.down = (
            _Fused(weights.matrices[span], weights.biases[span], like)
            for span in (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))
        )
        gammas = [g.to(like.device, torch.float32) for g in weights.gammas if g is not None]
        self.attention_gamma, self.mlp_gamma = gammas[:2]
        self.head_gammas = torch.stack(gammas[2:]) if gammas[2:] else None
        self.heads, self.kv_heads = (each.outputs // head_dim for each in weights.matrices[:2])
        self.window = weights.window or 0


class TritonDecoder:
    """What `Decoder` is to a CPU. Activations and KV cache are in `dtype`, residuals in float32."""

    def __init__(
        self,
        blocks: Iterable[BlockWeights],
        final_gamma: Tensor,
        head_dim: int,
        epsilon: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`blocks` are taken one at a time, so only one is ever held in two layouts."""
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._blocks = [_Block(block, head_dim, self._like) for block in blocks]
        self._final_gamma = final_gamma.to(device, torch.float32)
        self._head_dim, self._epsilon = head_dim, epsilon
        self._sizes = {"SIZE": head_dim, "PADDED": next_power_of_2(head_dim)}

    @torch.no_grad()
    def start(self, cosines: Tensor, sines: Tensor, embed: Step, head: Step) -> CachedStep:
        """As `Decoder.start`. `embed` and `head` join the graph, so they must not wait for it."""
        like = self._like
        rope = torch.stack([cosines, sines], dim=1).to(like.device, torch.float32)
        caches = [like.new_empty(len(rope), 2, b.kv_heads, self._head_dim) for b in self._blocks]
        position, used = like.new_zeros(1, dtype=torch.int32), 0

        def forward(tokens: Tensor) -> Tensor:
            residual, update = embed(tokens).float().contiguous(), None
            for block, cache in zip(self._blocks, caches, strict=True):
                qkv = block.qkv(self._norm(residual, update, block.attention_gamma))
                q = self._apply_rope(block, qkv, rope, position, cache)
                if len(tokens) == 1:
                    attended = self._attend(block, q, cache, position)
                else:
                    attended = _attend_at_once(q, cache[: used + len(tokens)], block.window)
                x = self._norm(residual, block.o(attended.flatten(1)), block.mlp_gamma)
                update = block.down(self._gate(block.gate_up(x)))
            position.add_(len(tokens))
            return head(self._norm(residual, update, self._final_gamma)[-1:]).float()

        one_token = captured(forward, like.new_zeros(1, dtype=torch.int64))
        position.zero_()

        @torch.no_grad()
        def step(tokens: Tensor, keep: int | None = None) -> Tensor:
            nonlocal used
            if keep is not None:
                if not 0 <= keep <= used:
                    raise ValueError(f"The KV cache holds {used} tokens.")
                used = keep
                position.fill_(keep)
            if not 0 < len(tokens) <= len(rope) - used:
                raise ValueError(f"There is room for 1 to {len(rope) - used} tokens.")
            for part in tokens.to(like.device).split(TOKENS_AT_ONCE):
                logits = one_token(part) if len(part) == 1 else forward(part)
                used += len(part)
            return logits

        return step

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        launch(kernel, grid, self._like.device, *args, **options)

    def _norm(self, residual: Tensor, update: Tensor | None, gammas: Tensor) -> Tensor:
        """Add `update` to `residual` [tokens, hidden_size], and give its RMSNorm."""
        y, padded = self._like.new_empty(residual.shape), next_power_of_2(len(gammas))
        arguments = residual, update, gammas, y, self._epsilon, len(gammas), padded
        self._launch(kernels.norm_kernel, (len(y),), *arguments, num_warps=norm_warps(padded))
        return y

    def _apply_rope(
        self, block: _Block, qkv: Tensor, rope: Tensor, position: Tensor, cache: Tensor
    ) -> Tensor:
        """Cache the keys and values, and give the queries [tokens, heads, head_dim]."""
        q = qkv.new_empty(len(qkv), block.heads, self._head_dim)
        tensors = qkv, block.head_gammas, rope, position, q, cache
        constants = self._epsilon, block.heads, block.kv_heads
        grid = len(qkv), block.heads + 2 * block.kv_heads
        self._launch(kernels.rotary_kernel, grid, *tensors, *constants, **self._sizes, num_warps=1)
        return q

    def _attend(self, block: _Block, q: Tensor, cache: Tensor, position: Tensor) -> Tensor:
        """Attend for one token. The KV cache is split into about four programs per SM."""
        splits = min(next_power_of_2(max(4 * processors(q.device) // block.heads, 2)), MOST_SPLITS)
        sums = q.new_empty(block.heads, splits, self._head_dim, dtype=torch.float32)
        weights, y = sums.new_empty(block.heads, splits, 2), torch.empty_like(q)
        sizes = self._sizes | {"SPLITS": splits}
        arguments = q, cache, position, sums, weights, block.window, block.heads, block.kv_heads
        grid, tile = (block.heads, splits), TILE // sizes["PADDED"]
        self._launch(kernels.attention_kernel, grid, *arguments, BLOCK=tile, **sizes)
        self._launch(kernels.merge_kernel, (block.heads,), sums, weights, y, **sizes)
        return y

    def _gate(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        grid = len(y), cdiv(y.shape[1], GATED)
        self._launch(kernels.gate_kernel, grid, x, y, y.shape[1], GATED)
        return y


def _attend_at_once(q: Tensor, cache: Tensor, window: int) -> Tensor:
    """Torch's attention for a prompt's queries [tokens, heads, head_dim] at the cache's end."""
    if window:
        cache = cache[-(len(q) + window - 1) :]
    mask = torch.ones(len(q), len(cache), dtype=torch.bool, device=q.device)
    past = len(cache) - len(q)
    mask = mask.tril(past).triu(past - window + 1 if window else -len(q))
    # KV heads stand as the batch: with a mask, `enable_gqa` would hold every score in memory.
    queries = q.unflatten(1, (cache.shape[2], -1)).permute(1, 2, 0, 3)
    keys, values = cache.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, queries.shape[1], -1, -1)
    # torch's efficient kernel gives a query that is alone in its tile of 32 or 64 the mask's first
    # row, if the heads' keys share memory (pytorch#191937).
    if len(q) % 32 == 1:
        keys, values = keys.contiguous(), values.contiguous()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN plans each length
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
    return attended.permute(2, 0, 1, 3).reshape(q.shape)
