"""Task accuracy through lm-evaluation-harness, which is an optional extra."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


class UnknownTask(Exception):
    """The harness has no task of this name, and it is no file."""


def load_tasks(names: Sequence[str], find_data: Callable[[str], str]) -> list[Any]:
    """Tasks by name or by YAML file, with their data. `find_data` may redirect a dataset's id."""
    # The harness has no public way to read a task's settings without downloading its data.
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    files = [name for name in names if Path(name).is_file()]
    manager = TaskManager(include_defaults=len(files) < len(names))  # indexing those is slow
    tasks = []
    for name in names:
        if name in files:
            entry = TaskIndex.entry_from_path(Path(name))
        elif name in manager.task_index:
            entry = manager.task_index[name]
        else:
            raise UnknownTask(name)
        spec = load_yaml(entry.yaml_path, resolve_func=True) if entry and entry.yaml_path else {}
        is_one_task = isinstance(spec.get("task"), str) and "dataset_path" in spec
        if is_one_task:
            loaded = manager.load([spec | {"dataset_path": find_data(spec["dataset_path"])}])
        else:  # a group or a tag, whose tasks find their own data
            loaded = manager.load([name])
        tasks += loaded["tasks"].values()
    return tasks


def score_tasks(
    model: Any, tokenizer: Any, tasks: list[Any], limit: int | None
) -> dict[str, dict[str, Any]]:
    """Each task's metrics with their standard errors, on its first `limit` examples."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    found = simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=4),
        tasks=tasks,
        limit=limit,
        bootstrap_iters=1000,
        log_samples=False,
        task_manager=TaskManager(include_defaults=False),
    )
    scores = {}
    for name, metrics in found["results"].items():
        # A metric's key is "name,filter", and the usual filter is "none".
        own = {key.removesuffix(",none"): value for key, value in metrics.items() if "," in key}
        scores[name] = own | {"examples": found["n-samples"][name]["effective"]}
    return scores
