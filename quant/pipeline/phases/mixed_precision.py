"""Meeting a `bpw` budget: measure what each width costs in each matrix, and choose the best mix."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, create_model
from torch import Tensor

from quant import solver
from quant.blockwise.backward import InputsAndGradient, check_gradients, fisher_flows
from quant.errors import Refusal
from quant.model.spec import ModelSpec
from quant.pipeline.plan import Plan
from quant.pipeline.schemes import Choice
from quant.solver.nearest import row_losses
from quant.utils.cache import cached, tensor_digest
from quant.utils.console import Fallbacks

TOKENS_PER_INPUT, LEAST_TOKENS = 10, 16 * 1024  # of the calibration, for the measurement
QUICK = solver.Method(solver.SearchGrid(3), order=solver.ActOrder(), rounding=solver.Sweep())


def _menu(choice: Choice, source: ModelSpec, name: str) -> list[solver.Scheme]:
    """A scheme for each of the target's widths. One that the matrix cannot take is the next up."""
    target = choice.target
    schemes = [choice.at_width(bits) for bits in target.bit_widths]
    fitting = [each for each in schemes if not target.obstacle(source, name, each)] or schemes
    return [next((s for s in fitting if s.bits >= bits), fitting[-1]) for bits in target.bit_widths]


def _sets(choice: Choice) -> list[list[str]]:
    """The free matrices, with those that the runtime fuses together."""
    sets = defaultdict(list)
    for name in choice.free:
        sets[choice.target.fused_name(name)].append(name)
    return list(sets.values())


def _sizes(choice: Choice, source: ModelSpec, bpw: float) -> tuple[np.ndarray, int]:
    """The bits [sets, widths] of each option, and the bits that they may take in all."""
    shapes, schemes, target = source.shapes, choice.schemes, choice.target
    if len(target.bit_widths) == 1:
        raise Refusal(f"target={target.name} has one width only. Leave bpw unset.")
    sets = _sets(choice)
    sizes = np.zeros((len(sets), len(target.bit_widths)), dtype=np.int64)
    for row, names in zip(sizes, sets, strict=True):
        for name in names:
            row += [target.stored_bits(shapes[name], each) for each in _menu(choice, source, name)]
    ruled = schemes.keys() - set(choice.free)
    fixed = sum(target.stored_bits(shapes[name], schemes[name]) for name in ruled)
    count = sum(shapes[name][0] * shapes[name][1] for name in schemes)
    least, most = (fixed + sizes[:, [0, -1]].sum(0)) / count
    if not least <= bpw <= most:
        raise Refusal(
            f"bpw={bpw:g} is out of reach. With scales and zeros, these settings give "
            f"{np.ceil(least * 1000) / 1000:.3f} to {np.floor(most * 1000) / 1000:.3f} bits a "
            f"weight. {_ways_down(choice, source) if bpw < least else ''}".strip()
        )
    return sizes, max(int(bpw * count) - fixed, int(sizes[:, 0].sum()))


def _ways_down(choice: Choice, source: ModelSpec) -> str:
    """What holds the least size up, in sentences."""
    target, ways = choice.target, []
    narrowest = choice.at_width(target.bit_widths[0])
    obstacles = (target.obstacle(source, name, narrowest) for name in choice.free)
    if obstacle := next(filter(None, obstacles), None):
        ways.append(f"Not every matrix can have {narrowest.bits} bits: {obstacle}")
    if target.scheme(narrowest.bits, -1, narrowest.symmetric) != narrowest:
        ways.append("A larger groupsize lowers both.")
    if choice.packs_tables(source):
        ways.append("The embedding or the head counts too: see embedding_bits and head_bits.")
    return " ".join(ways)


def with_widths(choice: Choice, widths: dict[str, int]) -> Choice:
    schemes = choice.schemes | {name: choice.at_width(bits) for name, bits in widths.items()}
    commonest = Counter(scheme.bits for scheme in schemes.values()).most_common(1)[0][0]
    return replace(choice, default=choice.at_width(commonest), schemes=schemes)


def _widths(choice: Choice, source: ModelSpec, options: Iterable[int]) -> dict[str, int]:
    """Each free matrix's width, given each set's option."""
    chosen = zip(_sets(choice), options, strict=True)
    return {k: _menu(choice, source, k)[option].bits for names, option in chosen for k in names}


def provisional(choice: Choice, source: ModelSpec, bpw: float) -> Choice:
    """Even widths of about the right size, for planning. Refuses a budget that is out of reach."""
    sizes, budget = _sizes(choice, source, bpw)
    spare, chosen = budget - sizes[:, 0].sum(), [0] * len(sizes)
    for option in range(1, sizes.shape[1]):
        for index, step in enumerate(sizes[:, option] - sizes[:, option - 1]):
            if chosen[index] == option - 1 and step <= spare:
                chosen[index], spare = option, spare - step
    return with_widths(choice, _widths(choice, source, chosen))


def measured_windows(model: ModelSpec, windows: Tensor) -> Tensor:
    widest = max(n for _, n in model.block_shapes.values())
    return windows[: -(-max(LEAST_TOKENS, TOKENS_PER_INPUT * widest) // windows.shape[1])]


def allocated(plan: Plan, fallbacks: Fallbacks) -> Plan:
    """The plan with the widths that lose least within its budget. The journal keeps them."""
    bpw, choice, source = plan.config.bpw, plan.choice, plan.source
    if bpw is None:
        return plan

    def choose() -> dict[str, Any]:
        windows = measured_windows(source, plan.calibration.windows)
        grids = [choice.at_width(bits) for bits in choice.target.bit_widths]
        key = [source.fingerprint, tensor_digest(windows), grids]
        costs = cached("sensitivities", key, lambda: _measure(plan, windows), fallbacks)
        by_name = dict(zip(source.block_shapes, costs.tolist(), strict=True))
        sizes, budget = _sizes(choice, source, bpw)
        summed = [np.sum([by_name[name] for name in names], 0) for names in _sets(choice)]
        return _widths(choice, source, solver.allocate(sizes, np.array(summed), budget))

    known: Any = Literal[choice.target.bit_widths]
    fields: Any = {str(k): (known, Field(alias=name)) for k, name in enumerate(choice.free)}
    shape = create_model("Widths", __config__={"extra": "forbid"}, **fields)
    chosen = plan.journal.remembered("widths", choose, shape)
    return replace(plan, choice=with_widths(choice, chosen))


def _measure(plan: Plan, windows: Tensor) -> Tensor:
    """The KL divergence that each block matrix would add alone: float64 [matrices, widths].

    To second order that is ½ Σ_t (g_tᵀ E x_t)², which is taken as ½ Σ_i s_i E_i H E_iᵀ, with tokens
    weighted by ‖g_t‖² in H and s_i the share of row i in Σ g². E comes from a quick solve.
    """
    source = plan.source
    costs: dict[str, list[float]] = {}
    for index, batches in fisher_flows(source, windows, plan.journal.scratch, "Sensitivity"):
        costs |= _measure_block(plan, index, batches)
    table = torch.tensor([costs[name] for name in source.block_shapes])
    return table.double() / (2 * windows.numel())


def _measure_block(
    plan: Plan, index: int, batches: Iterable[dict[str, InputsAndGradient]]
) -> dict[str, list[float]]:
    """Σ_i s_i E_i H E_iᵀ at each width, for each of a block's matrices by full name."""
    source, device = plan.source, plan.source.runtime.device
    stages, shapes = plan.blocks[index].stages, source.matrices(index)
    # Solving on the fully weighted H would fit its few heavy tokens, and flatter the result.
    solved_on = {stage: solver.Statistics(shapes[stage[0]][1], device) for stage in stages}
    judged_on = {stage: solver.Statistics(shapes[stage[0]][1], device) for stage in stages}
    squares = {name: torch.zeros(outputs, device=device) for name, (outputs, _) in shapes.items()}
    for flows in batches:
        for stage in (stage for stage in stages if stage[0] in flows):
            own = {name: flows[name].gradient.float().square() for name in stage}
            norms = torch.stack([square.sum(1) for square in own.values()]).sum(0).sqrt()
            solved_on[stage].add(flows[stage[0]].inputs, weights=norms.sqrt())
            judged_on[stage].add(flows[stage[0]].inputs, weights=norms)
            for name in stage:
                squares[name] += own[name].sum(0)
    check_gradients(source, index, (sums.hessian().diagonal() for sums in judged_on.values()))

    block: Any = source.block(index)
    prefix, backend = source.block_names[index], source.runtime.backend.name
    costs: dict[str, list[float]] = defaultdict(list)
    for stage in stages:
        total = sum(float(squares[name].sum()) for name in stage) or 1.0
        options = list(product(stage, _menu(plan.choice, source, f"{prefix}.{stage[0]}")))
        matrices = [(block.get_submodule(name).weight, scheme) for name, scheme in options]
        solutions = solver.solve(matrices, solved_on.pop(stage), QUICK, backend=backend)
        for (name, _), solution in zip(options, solutions, strict=True):
            error = block.get_submodule(name).weight - solution.weight()
            losses = row_losses(error, judged_on[stage].hessian())
            costs[f"{prefix}.{name}"].append(float(squares[name] @ losses) / total)
    return costs
