"""Logging a run to wandb. Whatever goes wrong there is noted, and the run goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quant import team
from quant.config import RunConfig
from quant.console import Fallbacks
from quant.errors import first_line


class Tracker:
    def __init__(self, config: RunConfig, out: Path, fallbacks: Fallbacks) -> None:
        self._fallbacks = fallbacks
        self._run: Any = None
        if config.wandb.mode != "disabled" and team.rank() == 0:
            with self._guarded() as wandb:
                self._run = wandb.init(
                    **config.wandb.model_dump(),
                    name=out.name,
                    dir=out,
                    config=config.model_dump(by_alias=True),
                    reinit="create_new",
                    settings=wandb.Settings(console="off", init_timeout=30),
                )

    @contextmanager
    def _guarded(self) -> Iterator[Any]:
        import wandb

        try:
            yield wandb
        except (wandb.Error, OSError, ValueError) as error:
            self._run = None
            self._fallbacks.add("wandb", f"wandb failed, and is off: {first_line(error)}.")

    def block(self, record: dict[str, Any]) -> None:
        if self._run:
            with self._guarded():
                for layer in record["layers"]:
                    self._run.log({f"layer/{key}": value for key, value in layer.items()})

    def results(self, results: dict[str, Any]) -> None:
        if self._run:
            with self._guarded() as wandb:
                rows = [[sample["prompt"], sample["text"]] for sample in results["samples"]]
                self._run.log({"samples": wandb.Table(["prompt", "text"], rows)})
                figures = ("eval", "bits_per_weight", "peak_memory_bytes", "seconds")
                self._run.summary.update({key: results[key] for key in figures})

    def close(self) -> None:
        if self._run:
            with self._guarded():
                self._run.finish()
