"""Load `eval.tasks` before the run, and score the packed and the float model on them."""

import importlib.util
from functools import lru_cache
from typing import Any

from quant.config import CommonConfig, EvalConfig
from quant.data.named import in_mirror
from quant.errors import Refusal, first_line
from quant.memory import Budget, estimates, release
from quant.model import LazyModel
from quant.model.download import HUB_ERRORS
from quant.utils.console import Fallbacks
from quant_eval import tasks


def prepare_tasks(settings: EvalConfig) -> None:
    """Load the tasks and their data, or refuse. `task_scores` then uses what was loaded."""
    _loaded.cache_clear()  # a task's file or data may have changed since an earlier run
    if settings.tasks:
        _loaded(tuple(settings.tasks))


def task_scores(
    model: LazyModel,
    reference: LazyModel | None,
    settings: EvalConfig,
    config: CommonConfig,
    fallbacks: Fallbacks,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics, by its name. The reference's have `float_` in front."""
    if not settings.tasks:
        return {}
    loaded = _loaded(tuple(settings.tasks))
    scores: dict[str, dict[str, Any]] = {}
    for prefix, each in (("", model), ("float_", reference)):
        if each is None:
            continue
        release()
        budget = Budget.measure(config, each.runtime)
        if not budget.has_room_for_weights(estimates.model_bytes(each)):
            note = f"Tasks need a whole model in memory, so {each.folder} has no task scores."
            fallbacks.add("tasks", note)
            continue
        found = tasks.score_tasks(each.whole(), each.tokenizer, loaded, settings.task_limit)
        for name, metrics in found.items():
            scores.setdefault(name, {}).update({prefix + key: metrics[key] for key in metrics})
    return scores


@lru_cache(maxsize=1)
def _loaded(names: tuple[str, ...]) -> list[Any]:
    if importlib.util.find_spec("lm_eval") is None:
        raise Refusal("eval.tasks needs lm-evaluation-harness. Run `pip install lm-eval`.")
    from datasets.exceptions import DatasetsError

    try:
        return tasks.load_tasks(names, lambda name: str(in_mirror(name) or name))
    except tasks.UnknownTask as error:
        raise Refusal(f"There is no task {error}. `lm-eval ls tasks` lists them.") from None
    except (DatasetsError, KeyError, ValueError, RuntimeError, *HUB_ERRORS) as error:
        raise Refusal(
            f"Cannot get the data of {', '.join(names)} ({first_line(error)}). "
            "Put it under $QUANT_DATA_DIR, or leave eval.tasks unset."
        ) from error
