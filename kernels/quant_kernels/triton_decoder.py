"""The blocks of a Llama-family model on a GPU: ten kernels each, and one CUDA graph for a step.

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
from quant_kernels.decoder import BlockWeights, Step
from quant_kernels.graphs import captured
from quant_kernels.layer import PackedLinear
from quant_kernels.packing import PackedWeight
from quant_kernels.triton_launch import launch, processors

TOKENS_AT_ONCE = 1024  # of a prompt, which bounds its activations
TILE = 4096  # numbers of the cache that a program of attention reads at a time
GATED = 512  # outputs of one program of the gate
MOST_SPLITS = 32


def norm_warps(padded: int) -> int:
    return min(max(padded // 256, 1), 16)


class _Fused:
    """Matrices with one input, as one. Neighbours are joined if bit-widths and groups agree."""

    def __init__(
        self, matrices: Sequence[PackedWeight], biases: Sequence[Tensor | None], like: Tensor
    ) -> None:
        runs: list[list[PackedWeight]] = []
        for matrix in (each.to(like.device) for each in matrices):
            last = runs[-1][-1] if runs else None
            if last and last.bits == matrix.bits and torch.equal(last.g_idx, matrix.g_idx):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self._products = [
            PackedLinear(PackedWeight.join(r), None, "triton").prepare() for r in runs
        ]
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
    def __init__(self, weights: BlockWeights, head_width: int, like: Tensor) -> None:
        self.qkv, self.o, self.gate_up, self.down = (
            _Fused(weights.matrices[span], weights.biases[span], like)
            for span in (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))
        )
        gains = [each.to(like.device, torch.float32) for each in weights.gains if each is not None]
        self.attention_gains, self.mlp_gains = gains[:2]
        self.head_gains = torch.stack(gains[2:]) if gains[2:] else None
        self.heads, self.shared = (each.outputs // head_width for each in weights.matrices[:2])
        self.window = weights.window or 0


class TritonDecoder:
    """What `Decoder` is to a CPU. Activations and cache are in `dtype`, residuals in float32."""

    def __init__(
        self,
        blocks: Iterable[BlockWeights],
        final_gains: Tensor,
        head_width: int,
        epsilon: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`blocks` are taken one at a time, so only one is ever held in two layouts."""
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._blocks = [_Block(block, head_width, self._like) for block in blocks]
        self._final_gains = final_gains.to(device, torch.float32)
        self._head_width, self._epsilon = head_width, epsilon
        self._sizes = {"WIDTH": head_width, "PADDED": next_power_of_2(head_width)}

    @torch.no_grad()
    def start(self, cosines: Tensor, sines: Tensor, embed: Step, head: Step) -> Step:
        """As `Decoder.start`. `embed` and `head` join the graph, so they must not wait for it."""
        like = self._like
        turns = torch.stack([cosines, sines], dim=1).to(like.device, torch.float32)
        caches = [like.new_empty(len(turns), 2, b.shared, self._head_width) for b in self._blocks]
        position, used = like.new_zeros(1, dtype=torch.int32), 0

        def forward(tokens: Tensor) -> Tensor:
            stream, update = embed(tokens).float().contiguous(), None
            for block, cache in zip(self._blocks, caches, strict=True):
                qkv = block.qkv(self._norm(stream, update, block.attention_gains))
                q = self._turn(block, qkv, turns, position, cache)
                if len(tokens) == 1:
                    seen = self._attend(block, q, cache, position)
                else:
                    seen = _attend_at_once(q, cache[: used + len(tokens)], block.window)
                x = self._norm(stream, block.o(seen.flatten(1)), block.mlp_gains)
                update = block.down(self._gate(block.gate_up(x)))
            position.add_(len(tokens))
            return head(self._norm(stream, update, self._final_gains)[-1:]).float()

        one_token = captured(forward, like.new_zeros(1, dtype=torch.int64))
        position.zero_()

        @torch.no_grad()
        def step(tokens: Tensor) -> Tensor:
            nonlocal used
            if not 0 < len(tokens) <= len(turns) - used:
                raise ValueError(f"There is room for 1 to {len(turns) - used} tokens.")
            for part in tokens.to(like.device).split(TOKENS_AT_ONCE):
                logits = one_token(part) if len(part) == 1 else forward(part)
                used += len(part)
            return logits

        return step

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        launch(kernel, grid, self._like.device, *args, **options)

    def _norm(self, stream: Tensor, update: Tensor | None, gains: Tensor) -> Tensor:
        """Add `update` to `stream` [tokens, width], and give its RMSNorm."""
        y, padded = self._like.new_empty(stream.shape), next_power_of_2(len(gains))
        arguments = stream, update, gains, y, self._epsilon, len(gains), padded
        self._launch(kernels.norm_kernel, (len(y),), *arguments, num_warps=norm_warps(padded))
        return y

    def _turn(
        self, block: _Block, qkv: Tensor, turns: Tensor, position: Tensor, cache: Tensor
    ) -> Tensor:
        """Cache the keys and values, and give the queries [tokens, heads, head width]."""
        q = qkv.new_empty(len(qkv), block.heads, self._head_width)
        tensors = qkv, block.head_gains, turns, position, q, cache
        constants = self._epsilon, block.heads, block.shared
        grid = len(qkv), block.heads + 2 * block.shared
        self._launch(kernels.rotary_kernel, grid, *tensors, *constants, **self._sizes, num_warps=1)
        return q

    def _attend(self, block: _Block, q: Tensor, cache: Tensor, position: Tensor) -> Tensor:
        """For one token. The cache is split, for about four programs on each multiprocessor."""
        splits = min(next_power_of_2(max(4 * processors(q.device) // block.heads, 2)), MOST_SPLITS)
        sums = q.new_empty(block.heads, splits, self._head_width, dtype=torch.float32)
        weights, y = sums.new_empty(block.heads, splits, 2), torch.empty_like(q)
        sizes = self._sizes | {"SPLITS": splits}
        self._launch(
            kernels.attention_kernel,
            (block.heads, splits),
            *(q, cache, position, sums, weights, block.window, block.heads, block.shared),
            BLOCK=TILE // sizes["PADDED"],
            **sizes,
        )
        self._launch(kernels.merge_kernel, (block.heads,), sums, weights, y, **sizes)
        return y

    def _gate(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        self._launch(
            kernels.gate_kernel, (len(y), cdiv(y.shape[1], GATED)), x, y, y.shape[1], GATED
        )
        return y


def _attend_at_once(q: Tensor, cache: Tensor, window: int) -> Tensor:
    """For the queries [tokens, heads, head width] of the cache's last positions, by torch."""
    if window:
        cache = cache[-(len(q) + window - 1) :]
    sees = torch.ones(len(q), len(cache), dtype=torch.bool, device=q.device)
    past = len(cache) - len(q)
    sees = sees.tril(past).triu(past - window + 1 if window else -len(q))
    # Shared heads stand as the batch: with a mask, `enable_gqa` would hold every score in memory.
    queries = q.unflatten(1, (cache.shape[2], -1)).permute(1, 2, 0, 3)
    keys, values = cache.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, queries.shape[1], -1, -1)
    # torch's efficient kernel gives a query that is alone in its tile of 32 or 64 the mask's first
    # row, if the heads' keys share memory (pytorch#191937).
    if len(q) % 32 == 1:
        keys, values = keys.contiguous(), values.contiguous()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN plans each length
        seen = F.scaled_dot_product_attention(queries, keys, values, sees)
    return seen.permute(2, 0, 1, 3).reshape(q.shape)
