"""Logging a run to wandb. Whatever goes wrong there is noted, and the run goes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quant import team
from quant.config import RunConfig
from quant.console import Fallbacks
from quant.errors import first_line
from quant.files import digest
from quant.overrides import flatten
from quant.pipeline.journal import Journal
from quant.pipeline.memory import resident_bytes
from quant.sweeps import sweep_name

_SAMPLE_KEYS = ("prompt", "text", "repetition", "first_difference", "stops")
_FIGURES = ("eval", "tasks", "health", "bits_per_weight", "peak_memory_bytes", "seconds")


class Tracker:
    def __init__(self, config: RunConfig, journal: Journal, fallbacks: Fallbacks) -> None:
        self._fallbacks, self._layers, self._blocks = fallbacks, 0, 0
        self._run: Any = None
        if config.wandb.mode == "disabled" or team.rank() != 0:
            return
        # The same folder has the same id, so that a resumed run goes on. An agent gives its own.
        own_id = (
            os.environ.get("WANDB_RUN_ID") or digest(journal.identity, journal.out.resolve())[:16]
        )
        with self._guarded() as wandb:
            self._run = wandb.init(
                **config.wandb.model_dump() | {"group": config.wandb.group or sweep_name()},
                id=own_id,
                resume="allow" if config.wandb.mode == "online" else None,
                name=journal.out.name,
                dir=journal.out,
                config=config.model_dump(by_alias=True),
                reinit="create_new",
                settings=wandb.Settings(console="off", init_timeout=30),
            )
            for kind in ("layer", "block"):
                self._run.define_metric(f"{kind}/*", step_metric=f"{kind}/index")

    @contextmanager
    def _guarded(self) -> Iterator[Any]:
        try:
            import wandb

            yield wandb
        except Exception as error:  # noqa: BLE001 (no fault of the logger's may cost a run)
            self._run = None
            self._fallbacks.add("wandb", f"wandb failed, and is off: {first_line(error)}.")

    def block(self, record: dict[str, Any], was_done: bool) -> None:
        """A block that `was_done` before a resume has been logged, and only counts."""
        if self._run and not was_done and record["layers"]:
            with self._guarded():
                for index, layer in enumerate(record["layers"], self._layers):
                    self._run.log({f"layer/{k}": v for k, v in (layer | {"index": index}).items()})
                cost = {
                    "index": self._blocks,
                    "seconds": record["seconds"],
                    "memory_bytes": resident_bytes(),
                }
                self._run.log({f"block/{key}": value for key, value in cost.items()})
        self._layers, self._blocks = self._layers + len(record["layers"]), self._blocks + 1

    def results(self, results: dict[str, Any]) -> None:
        if self._run:
            with self._guarded() as wandb:
                rows = [[sample.get(key) for key in _SAMPLE_KEYS] for sample in results["samples"]]
                figures = flatten({key: results[key] for key in _FIGURES}, separator="/")
                plain = {key: value for key, value in figures if not isinstance(value, list | dict)}
                self._run.log(plain | {"samples": wandb.Table(list(_SAMPLE_KEYS), rows)})

    def close(self) -> None:
        if self._run:
            with self._guarded():
                self._run.finish()
