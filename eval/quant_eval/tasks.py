"""Task accuracy through lm-evaluation-harness, which is an optional extra."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def load_tasks(names: Sequence[str], find_data: Callable[[str], str]) -> list[Any]:
    """Tasks by name or by YAML file, with their data. `find_data` may redirect a dataset's id.

    Raises KeyError for a name that the harness does not know.
    """
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    tasks = []
    for name in names:
        entry = (
            TaskIndex.entry_from_path(Path(name))
            if Path(name).is_file()
            else manager.task_index[name]
        )
        spec = load_yaml(entry.yaml_path, resolve_func=True) if entry and entry.yaml_path else {}
        if isinstance(spec.get("task"), str) and "dataset_path" in spec:
            loaded = manager.load([spec | {"dataset_path": find_data(spec["dataset_path"])}])
        else:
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
    return {
        name: {key.removesuffix(",none"): value for key, value in metrics.items() if "," in key}
        | {"examples": found["n-samples"][name]["effective"]}
        for name, metrics in found["results"].items()
    }
