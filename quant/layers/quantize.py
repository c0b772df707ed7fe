"""Quantizing one linear layer, with the solver and the kernels that a whole run uses."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.formats import format_for
from quant.layers.settings import Request
from quant.layers.statistics import Inputs, is_hessian, of_hessian, of_inputs, weight_and_bias
from quant.model.lazy import linear_layer
from quant.pipeline.block.solving import StageSolver, Task
from quant.solver import AwqScaling, Method, SmoothScaling, Solution, Statistics
from quant.solver.solution import relative_error, row_losses
from quant.solver.strips import row_spans
from quant.utils.console import Fallbacks, say
from quant.utils.devices import choose_runtime, within_cpu_quota
from quant.utils.distributed import ProcessGroup
from quant_kernels import QuantizedLinear
from quant_kernels.precision import float32_products

_say_once = cache(say)  # a loop over layers would repeat the same notes


class QuantizedLayer(nn.Module):
    """A packed layer to call in the place of a float one, and the record of its quantization.

    A method with `scaling` divides the inputs by `factors` [in_features]. A whole run folds those
    into the norm or matrix before the layer. Here they are a buffer, which `bits_per_weight` omits.
    """

    factors: Tensor | None

    def __init__(
        self,
        linear: QuantizedLinear,
        solution: Solution,
        bits_per_weight: float,
        notes: list[str],
    ) -> None:
        super().__init__()
        self.linear = linear
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_buffer("factors", solution.factors)
        self.error = solution.error  # ‖(W − Q) Xᵀ‖² / ‖W Xᵀ‖² on the calibration inputs X
        self.damping = solution.damping  # a share of the mean diagonal; None without a Hessian
        self.bits_per_weight = bits_per_weight
        self.notes = notes  # the parts that were left out, and any fallbacks

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    def forward(self, x: Tensor) -> Tensor:
        """x [..., in_features] to [..., out_features], in x's dtype."""
        if self.factors is not None and x.shape[-1] == self.in_features:  # else `linear` raises
            x = (x / self.factors).to(x.dtype)
        return self.linear(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast leaves the factors as they are: rounding them would change the weight."""
        factors = self.factors
        super()._apply(fn, recurse)
        if factors is not None and self.factors is not None:
            self.factors = factors.to(self.factors.device)
        return self

    def dequantize(self) -> Tensor:
        """Q in float32 [out_features, in_features]: the weight that this layer stands for."""
        weight = torch.cat([*self.linear.dequantized_runs()])
        return weight if self.factors is None else weight / self.factors

    @torch.no_grad()
    @float32_products()
    def error_on(
        self,
        original: nn.Module | Tensor,
        inputs: Inputs | None = None,
        *,
        hessian: Tensor | None = None,
    ) -> float:
        """`error` on other inputs, such as held-out ones, against the `original` float layer."""
        rounded = self.dequantize()
        weight = weight_and_bias(original)[0].to(rounded.device)
        if weight.shape != rounded.shape:
            shapes = f"{list(weight.shape)}, and this one {list(rounded.shape)}"
            raise Refusal(f"The original layer is {shapes}. Pass the one that was quantized.")
        statistics = _statistics(weight, inputs, hessian, None)
        return _error(weight, rounded, statistics.hessian() if statistics else None)

    def extra_repr(self) -> str:
        damping = "None" if self.damping is None else f"{self.damping:g}"
        return f"bits_per_weight={self.bits_per_weight:.3g}, error={self.error:.3g}, {damping=!s}"


@within_cpu_quota()
@torch.no_grad()
@float32_products()
def quantize_layer(
    layer: nn.Module | Tensor,
    inputs: Inputs | None = None,
    *,
    hessian: Tensor | None = None,
    tokens: int | None = None,
    **settings: Any,
) -> QuantizedLayer:
    """Quantize an `nn.Linear`, a `Conv1D` or a weight [out_features, in_features], on its device.

    `inputs` are a tensor [..., in_features], or an iterable of such batches. Or else give their
    `hessian`, XᵀX at any scale, with the number of `tokens` behind it. `method="rtn"` needs
    neither, and its error is then that of the weights. No argument is changed.

    `settings` are the command's keys, as in `wbits=3, method="gptq", target="trellis"`. A part
    goes by its slot's name, as settings or as an object: `refinement={"rounds": 8}`, `gain=None`,
    `rounding=MyRounding()`. `method` may also be a whole `solver.Method`.
    """
    weight, bias = weight_and_bias(layer)
    request, fallbacks = Request.of(settings), Fallbacks(quiet=True)
    config, shape = request.config, (weight.shape[0], weight.shape[1])
    format_, method = format_for(config.target, weight.dtype), request.method(fallbacks)
    scheme = request.scheme(format_, shape, method, fallbacks)
    runtime = choose_runtime(str(weight.device), "float32", config.backend, weight.dtype)

    statistics = _statistics(weight, inputs, hessian, tokens)
    method = _for_statistics(method, statistics, fallbacks)
    undamped = statistics.hessian().clone() if statistics else None  # the solver overwrites its own
    task = Task({"the layer": (weight, scheme)}, statistics, ties=torch.arange(shape[1]))
    [solution] = StageSolver(method, runtime, ProcessGroup(), fallbacks).solve(task).values()
    solution = replace(solution, error=_error(weight, solution.weight(), undamped))

    notes = [record["message"] for record in fallbacks.records]
    for note in notes:
        _say_once(f"note: {note}")
    backend = runtime.backend.for_codebooks(scheme.codebook).name
    linear = linear_layer(solution.quantized.pack(scheme.bits), bias, backend)
    bits_per_weight = format_.stored_bits(shape, scheme) / weight.numel()
    return QuantizedLayer(linear, solution, bits_per_weight, notes)


def _statistics(
    weight: Tensor, inputs: Any, hessian: Tensor | None, tokens: int | None
) -> Statistics | None:
    if inputs is not None and hessian is not None:
        raise Refusal("Both the inputs and a Hessian are given. Pass one of them.")
    if is_hessian(inputs):
        hessian = inputs
    if hessian is not None:
        return of_hessian(hessian, tokens, weight.shape[1], weight.device)
    if tokens is not None:
        raise Refusal("`tokens` goes with a Hessian; inputs are counted. Leave it out.")
    return None if inputs is None else of_inputs(inputs, weight.shape[1], weight.device)


def _for_statistics(method: Method, statistics: Statistics | None, fallbacks: Fallbacks) -> Method:
    """The method, as far as what is known of the inputs allows it."""
    if statistics is None:
        if method.rounding:
            raise Refusal('Pass the layer\'s inputs or their Hessian, or use method="rtn".')
        return method
    if isinstance(method.scaling, AwqScaling | SmoothScaling) and "peaks" not in statistics.sums:
        raise Refusal(
            f"{type(method.scaling).__name__} needs the inputs' magnitudes, which a Hessian does "
            "not hold. Pass the inputs."
        )
    if method.shrinkage and not statistics.tokens:
        note = "method.shrinkage is not applied: pass `tokens=`, the number behind the Hessian."
        fallbacks.add("setting", note)
        return replace(method, shrinkage=None)
    return method


def _error(weight: Tensor, rounded: Tensor, hessian: Tensor | None) -> float:
    """The exact relative error, where the solver's own comes from a sketch."""
    energies = []
    for span in row_spans(weight):
        rows = weight[span].float()
        energies.append([float(row_losses(x, hessian).sum()) for x in (rows - rounded[span], rows)])
    return relative_error(energies)
