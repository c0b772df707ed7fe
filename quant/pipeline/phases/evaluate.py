"""Loading the saved checkpoint again, measuring it, and writing results.json and the model card."""

import time

from quant.errors import Refusal
from quant.evaluation.generation import samples
from quant.evaluation.health import assess
from quant.evaluation.scoring import score_all
from quant.evaluation.tasks import task_scores
from quant.formats import open_model
from quant.formats.card import write_card
from quant.formats.destinations import destinations
from quant.memory import Budget, estimates, peak_resident_bytes
from quant.pipeline import Phase, Run, Workload, duration
from quant.pipeline.results import quantized_results, save_results
from quant.results import RunResults
from quant.utils.console import command
from quant.utils.devices import dtype_name


class Evaluate(Phase):
    """Leaves `run.results`."""

    name, always_runs = "evaluate", True

    def memory(self, work: Workload, budget: Budget) -> None:
        source, before = work.source, budget.on_device
        if windows := [each.windows for each in work.test_sets.values()]:
            budget.reserve(max(estimates.scoring_bytes(source, w) for w in windows), "Scoring")
            for _ in range(2):  # the activations of both models
                budget.place(max(estimates.hidden_bytes(source, w) for w in windows))
        if work.config.eval.prompts:  # generation is faster with the whole packed model in memory
            loaded = estimates.ends_bytes(source) + estimates.float_block_bytes(source)
            loaded += work.schemes.stored_bits(source) // 4
            budget.reserve_if_it_fits(loaded, instead_of=before - budget.on_device)

    def seconds(self, work: Workload) -> float:
        source, sets = work.source, work.test_sets.values()
        return 2 * sum(duration.forward_seconds(source, s.windows, with_head=True) for s in sets)

    def run(self, run: Run) -> None:
        run.results = RunResults(**run.group.on_rank_zero(lambda: _evaluate(run).as_dict()))


def _evaluate(run: Run) -> RunResults:
    start = time.perf_counter()
    plan, config, fallbacks = run.plan, run.plan.config, run.fallbacks
    source = plan.source.original
    results, checkpoint = quantized_results(run), run.journal.checkpoint
    save_results(run, results)  # so that a failed evaluation loses nothing

    dtype = dtype_name(source.runtime.dtype)
    packed = open_model(str(checkpoint), config.device, dtype, config.backend)
    packed = packed.simulating(config.abits, config.kv_bits)
    results.eval |= score_all(packed, source, plan.test_sets, config, plan.out, fallbacks)
    results.samples = samples(packed, source, config.eval, config, fallbacks) or results.samples
    results.tasks |= task_scores(packed, source, config.eval, config, fallbacks)
    results.health = assess(packed, results.eval)
    results.seconds["evaluate"] = time.perf_counter() - start
    results.peak_memory_bytes = peak_resident_bytes()
    results.runtimes = destinations(packed, run.schemes.format.shards)
    write_card(checkpoint, run.schemes.format, results, source.can_chat, fallbacks)
    save_results(run, results)
    run.tracker.results(results)
    save_results(run, results)  # with wandb's failure, if it failed
    if results.health.verdict == "broken":
        raise Refusal(
            f"{results.health.detail} The checkpoint is kept. Find the cause with "
            f"{command('doctor', checkpoint=plan.out, reference=config.pinned(config.model))}."
        )
    return results
