"""Meeting a `bpw` budget: measure what each bit-width costs each matrix, and choose the mix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from quant import solver
from quant.blockwise import InputsAndGradient, check_gradients, fisher_gradients
from quant.data.calibration import Calibration
from quant.errors import Refusal
from quant.memory import Budget, estimates
from quant.model import ModelSpec
from quant.pipeline import Disk, Phase, Run, Workload, duration
from quant.pipeline.schemes import Schemes
from quant.solver.solution import row_losses
from quant.solver.transformed import typical_errors
from quant.utils.cache import cached, tensor_digest

TOKENS_PER_INPUT, LEAST_TOKENS = 10, 16 * 1024  # of the calibration, for the measurement
UNMEASURED_COST = 1e6  # for each step below the widest bit-width: more than any that is measured
QUICK = solver.Method(solver.SearchGrid(3), order=solver.ActOrder(), rounding=solver.Sweep())


def _fitting(schemes: Schemes, source: ModelSpec, name: str) -> list[int]:
    """Each of the format's bit-widths, or where it does not fit the matrix, the next one up."""
    format_, bit_widths = schemes.format, schemes.format.bit_widths
    options = {bits: schemes.option(source, name, bits) for bits in bit_widths}
    fitting = [k for k, each in options.items() if not format_.obstacle(source, name, each)]
    fitting = fitting or list(bit_widths)
    return [next((each for each in fitting if each >= bits), fitting[-1]) for bits in bit_widths]


def _menu(schemes: Schemes, source: ModelSpec, name: str) -> list[solver.Scheme]:
    return [schemes.option(source, name, bits) for bits in _fitting(schemes, source, name)]


def _sets(model: ModelSpec, schemes: Schemes) -> list[list[str]]:
    """The free matrices, with those that the runtime fuses together."""
    sets = defaultdict(list)
    for name in schemes.free:
        sets[schemes.format.fused_name(model, name)].append(name)
    return list(sets.values())


def _sizes(schemes: Schemes, source: ModelSpec, bpw: float) -> tuple[np.ndarray, int]:
    """The bits [sets, bit-widths] of each option, and the bits that they may take in all."""
    shapes, by_name, format_ = source.shapes, schemes.by_name, schemes.format
    if len(format_.bit_widths) == 1:
        raise Refusal(f"target={format_.name} has one bit-width only. Leave bpw unset.")
    sets = _sets(source, schemes)
    sizes = np.zeros((len(sets), len(format_.bit_widths)), dtype=np.int64)
    for row, names in zip(sizes, sets, strict=True):
        for name in names:
            row += [format_.stored_bits(shapes[name], s) for s in _menu(schemes, source, name)]
    ruled = by_name.keys() - set(schemes.free)
    fixed = sum(format_.stored_bits(shapes[name], by_name[name]) for name in ruled)
    count = sum(shapes[name][0] * shapes[name][1] for name in by_name)
    least, most = (fixed + sizes[:, [0, -1]].sum(0)) / count
    if not least <= bpw <= most:
        raise Refusal(
            f"bpw={bpw:g} is out of reach. With scales and zeros, these settings give "
            f"{np.ceil(least * 1000) / 1000:.3f} to {np.floor(most * 1000) / 1000:.3f} bits per "
            f"weight. {_ways_down(schemes, source) if bpw < least else ''}".strip()
        )
    return sizes, max(int(bpw * count) - fixed, int(sizes[:, 0].sum()))


def _ways_down(schemes: Schemes, source: ModelSpec) -> str:
    """What holds the least size up, in sentences."""
    format_, ways = schemes.format, []
    narrowest = schemes.at_bits(format_.bit_widths[0])
    obstacles = (format_.obstacle(source, name, narrowest) for name in schemes.free)
    if obstacle := next(filter(None, obstacles), None):
        ways.append(f"Not every matrix can have {narrowest.bits} bits: {obstacle}")
    if format_.scheme(narrowest.bits, -1, narrowest.symmetric) != narrowest:
        ways.append("A larger groupsize lowers both.")
    if schemes.packs_embedding_or_head(source):
        ways.append("The embedding or the head counts too: see embedding_bits and head_bits.")
    return " ".join(ways)


def _with_bit_widths(schemes: Schemes, source: ModelSpec, bit_widths: dict[str, int]) -> Schemes:
    chosen = {name: schemes.option(source, name, bits) for name, bits in bit_widths.items()}
    every = {name: scheme.bits for name, scheme in schemes.by_name.items()} | bit_widths
    commonest = Counter(every.values()).most_common(1)[0][0]
    return replace(schemes, default=schemes.at_bits(commonest), by_name=schemes.by_name | chosen)


def _bit_widths(schemes: Schemes, source: ModelSpec, options: Iterable[int]) -> dict[str, int]:
    """Each free matrix's bit-width, given each set's option."""
    chosen = zip(_sets(source, schemes), options, strict=True)
    return {k: _fitting(schemes, source, k)[option] for names, option in chosen for k in names}


def provisional(schemes: Schemes, source: ModelSpec, bpw: float) -> Schemes:
    """Even bit-widths of about the right size, for planning. Refuses a budget out of reach."""
    sizes, budget = _sizes(schemes, source, bpw)
    spare, chosen = budget - sizes[:, 0].sum(), [0] * len(sizes)
    for option in range(1, sizes.shape[1]):
        for index, step in enumerate(sizes[:, option] - sizes[:, option - 1]):
            if chosen[index] == option - 1 and step <= spare:
                chosen[index], spare = option, spare - step
    return _with_bit_widths(schemes, source, _bit_widths(schemes, source, chosen))


def _measured_windows(model: ModelSpec, windows: Tensor) -> Tensor:
    widest = max(n for _, n in model.block_shapes.values())
    return windows[: -(-max(LEAST_TOKENS, TOKENS_PER_INPUT * widest) // windows.shape[1])]


class MixedPrecision(Phase):
    """Leaves in `run.schemes` the bit-widths that lose least within the budget.

    The journal keeps them, since other hardware would measure slightly other costs.
    """

    name, always_runs = "mixed_precision", True

    def applies(self, work: Workload) -> bool:
        return work.config.bpw is not None

    def memory(self, work: Workload, budget: Budget) -> None:
        """A backward pass, two Hessians for each input of a block, and a solution of each size."""
        shapes = work.source.matrices(0).values()
        hessians = sum(8 * n * n for _, n in shapes) * 3 // 4  # about that share are distinct
        needed = estimates.backward_bytes(work.source, work.rank_windows) + hessians
        budget.reserve(needed + 20 * max(m * n for m, n in shapes), "Measuring sensitivity")

    def disk(self, work: Workload) -> Disk:
        source, windows = work.source, _measured_windows(work.source, work.calibration.windows)
        inputs = len(source.block_names) * estimates.hidden_bytes(source, windows)
        return Disk(scratch=inputs + 2 * estimates.own_inputs_bytes(source, windows))

    def seconds(self, work: Workload) -> float:
        """About a sequential pass with the quick method, for each bit-width."""
        measured = Calibration.of("", _measured_windows(work.source, work.calibration.windows))
        quick = replace(work, method=QUICK, calibration=measured, world_size=1)
        passes = 1 if work.method.transform else len(work.schemes.format.bit_widths)
        return passes * duration.sequential_seconds(quick)

    def run(self, run: Run) -> None:
        schemes = run.schemes
        known: Any = Literal[schemes.format.bit_widths]
        chosen = run.journal.remembered("widths", partial(_choose, run), dict[str, known])
        if chosen.keys() != set(schemes.free):
            raise Refusal(
                f"{run.plan.out}/journal/widths.json is damaged: it names other matrices. "
                "Restore it, or choose another out."
            )
        run.schemes = _with_bit_widths(schemes, run.source, chosen)


def _choose(run: Run) -> dict[str, int]:
    source, schemes, bpw = run.source, run.schemes, run.plan.config.bpw
    assert bpw is not None
    windows = _measured_windows(source, run.calibration.windows)
    grids = [schemes.at_bits(bits) for bits in schemes.format.bit_widths]
    key: list[object] = [source.fingerprint, tensor_digest(windows), grids]
    menus = (_menu(schemes, source, name) for name in source.block_shapes)
    key += [each for each in dict.fromkeys(chain(*menus)) if each not in grids]  # fallbacks
    if run.plan.method.transform:  # see `_errors`
        key.append(
            [run.plan.identity["method"].get(slot) for slot in ("transform", "order", "damp")]
        )
    costs = cached("sensitivities", key, partial(_measure, run, windows), run.fallbacks)
    by_name = dict(zip(source.block_shapes, costs.tolist(), strict=True))
    sizes, budget = _sizes(schemes, source, bpw)
    summed = [np.sum([by_name[name] for name in names], 0) for names in _sets(source, schemes)]
    return _bit_widths(schemes, source, solver.allocate(sizes, np.array(summed), budget))


def _measure(run: Run, windows: Tensor) -> Tensor:
    """The KL divergence that each block matrix would add alone: float64 [matrices, options].

    To second order that is ½ Σ_t (g_tᵀ E x_t)², which is taken as ½ Σ_i s_i E_i H E_iᵀ, with tokens
    weighted by ‖g_t‖² in H and s_i the share of row i in Σ g². E comes from a quick solve.
    """
    source = run.source
    costs: dict[str, list[float]] = {}
    for index, batches in fisher_gradients(source, windows, run.journal.scratch, "Sensitivity"):
        costs |= _measure_block(run, index, batches)
    table = torch.tensor([costs[name] for name in source.block_shapes])
    return table.double() / (2 * windows.numel())


def _measure_block(
    run: Run, index: int, batches: Iterable[dict[str, InputsAndGradient]]
) -> dict[str, list[float]]:
    """Σ_i s_i E_i H E_iᵀ at each bit-width, for each of a block's matrices by full name."""
    source, device = run.source, run.source.runtime.device
    stages, shapes = run.plan.structures[index].stages, source.matrices(index)
    # Solving on the fully weighted H would fit its few heavy tokens, and flatter the result.
    solved_on = {stage: solver.Statistics(shapes[stage[0]][1], device) for stage in stages}
    judged_on = {stage: solver.Statistics(shapes[stage[0]][1], device) for stage in stages}
    squares = {name: torch.zeros(outputs, device=device) for name, (outputs, _) in shapes.items()}
    unmeasured = set(shapes).difference(*run.plan.structures[index].moe_layers)
    for batch in batches:
        for stage in stages:
            own = {name: batch[name].gradient.float().square() for name in stage if name in batch}
            if not own:
                continue
            norms = torch.stack([square.sum(1) for square in own.values()]).sum(0).sqrt()
            inputs = batch[next(iter(own))].inputs
            solved_on[stage].add(inputs, weights=norms.sqrt())
            judged_on[stage].add(inputs, weights=norms)
            for name, square in own.items():
                squares[name] += square.sum(0)
                unmeasured.discard(name)
    check_gradients(source, index, (each.hessian().diagonal() for each in judged_on.values()))

    block: Any = source.block(index)
    prefix, backend = source.block_names[index], source.runtime.backend.name
    costs: dict[str, list[float]] = defaultdict(list)
    for stage in stages:
        total = sum(float(squares[name].sum()) for name in stage) or 1.0
        menu = _menu(run.schemes, source, f"{prefix}.{stage[0]}")
        weights = [block.get_submodule(name).weight for name in stage]
        errors = _errors(weights, menu, solved_on.pop(stage), run.plan.method, backend)
        for (name, _), error in zip(product(stage, menu), errors, strict=True):
            losses = row_losses(error, judged_on[stage].hessian())
            costs[f"{prefix}.{name}"].append(float(squares[name] @ losses) / total)
    # The indexer of sparse attention has no gradient, yet picks the tokens: it gets bits first.
    for name in (f"{prefix}.{name}" for name in unmeasured):
        costs[name] = [UNMEASURED_COST * step for step in reversed(range(len(costs[name])))]
    return costs


def _errors(
    weights: list[Tensor],
    menu: list[solver.Scheme],
    statistics: solver.Statistics,
    method: solver.Method,
    backend: str,
) -> Iterator[Tensor]:
    """E = W − Q for each matrix in each scheme. A trellis's is known without its slow search."""
    if codebooks := [each.codebook for each in menu if isinstance(each.codebook, solver.Trellis)]:
        for weight in weights:
            yield from typical_errors(weight, codebooks, statistics.hessian(), method)
        return
    matrices = list(product(weights, menu))
    solutions = solver.solve(matrices, statistics, QUICK, backend=backend)
    for (weight, _), solution in zip(matrices, solutions, strict=True):
        yield weight - solution.weight()
