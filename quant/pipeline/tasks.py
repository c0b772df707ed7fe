"""`eval.tasks`: checked before the work, and scored on the packed model and on the float one."""

import importlib.util
from typing import Any

from quant import hub
from quant.config import CommonConfig, EvalConfig
from quant.console import Fallbacks
from quant.data.named import in_mirror
from quant.errors import Refusal, first_line
from quant.pipeline import needs
from quant.pipeline.memory import Budget, release
from quant.source.model import Source
from quant_eval import tasks


def prepare_tasks(settings: EvalConfig) -> list[Any]:
    if not settings.tasks:
        return []
    if importlib.util.find_spec("lm_eval") is None:
        raise Refusal(
            "eval.tasks needs lm-evaluation-harness. Install it with `pip install lm-eval`."
        )
    from datasets.exceptions import DatasetsError

    try:
        return tasks.load_tasks(settings.tasks, _find_data)
    except KeyError as error:
        raise Refusal(f"There is no task {error}. `lm-eval ls tasks` lists them.") from None
    except (DatasetsError, ValueError, RuntimeError, *hub.HUB_ERRORS) as error:
        raise Refusal(
            f"Cannot get the data of {', '.join(settings.tasks)} ({first_line(error)}). "
            "Put it under "
            "$QUANT_DATA_DIR, or leave eval.tasks unset."
        ) from error


def _find_data(name: str) -> str:
    if folder := in_mirror(name):
        return str(folder)
    if name.count("/") == 1 and not name.startswith((".", "/")):
        hub.probe_dataset(name)
    return name


def task_scores(
    model: Source,
    reference: Source | None,
    settings: EvalConfig,
    config: CommonConfig,
    fallbacks: Fallbacks,
) -> dict[str, dict[str, Any]]:
    """The reference's metrics have `float_` in front."""
    prepared, scores = prepare_tasks(settings), dict[str, dict[str, Any]]()
    for prefix, source in {"": model, "float_": reference}.items() if prepared else ():
        release()
        if source and not Budget.measure(config, source.runtime).hold(needs.whole(source), 1):
            fallbacks.add(
                "tasks", f"Tasks need a whole model in memory, so {source.folder} has none."
            )
        elif source:
            found = tasks.score_tasks(
                source.whole(), source.tokenizer, prepared, settings.task_limit
            )
            for name, metrics in found.items():
                scores.setdefault(name, {}).update({prefix + k: v for k, v in metrics.items()})
    return scores
