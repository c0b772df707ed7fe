"""Logging a run to wandb. Whatever goes wrong there is noted, and the run goes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quant.config import RunConfig
from quant.errors import first_line
from quant.memory import resident_bytes
from quant.pipeline.journal import EntryRecord, Journal
from quant.results import RunResults
from quant.utils.console import Fallbacks
from quant.utils.files import digest, flatten

_SAMPLE_KEYS = ("prompt", "text", "repetition", "first_difference", "stops")
_FIGURES = ("eval", "tasks", "health", "bits_per_weight", "peak_memory_bytes", "seconds")


class Tracker:
    """Does nothing unless `wandb.mode` is set."""

    def __init__(self, config: RunConfig, fallbacks: Fallbacks, is_logging: bool = True) -> None:
        self._config, self._fallbacks = config, fallbacks
        self._is_wanted = is_logging and config.wandb.mode != "disabled"
        self._layers_seen = self._blocks_seen = 0
        self._has_failed = False
        self._run: Any = None

    @contextmanager
    def started(self, journal: Journal, group: str | None) -> Iterator[None]:
        """wandb's run ends as failed if ours does: a multirun's later jobs share this process."""
        if self._is_wanted:
            with self._guarded():
                self._start(journal, group)
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            if self._run is not None:
                with self._guarded():
                    self._run.finish(exit_code=exit_code)

    def block(self, record: EntryRecord, is_resumed: bool) -> None:
        """Log a finished block. One that an earlier process finished is only counted."""
        if self._is_on and not is_resumed and record.layers:
            with self._guarded():
                for index, layer in enumerate(record.layers, self._layers_seen):
                    self._log("layer", layer.as_dict() | {"index": index})
                cost = {"seconds": record.seconds, "memory_bytes": resident_bytes()}
                self._log("block", cost | {"index": self._blocks_seen})
        self._layers_seen += len(record.layers)
        self._blocks_seen += 1

    def results(self, results: RunResults) -> None:
        """Log the final figures, and the samples as a table."""
        if not self._is_on:
            return
        with self._guarded():
            import wandb

            values = results.as_dict()
            figures = flatten({key: values[key] for key in _FIGURES}, separator="/")
            scalars = {key: value for key, value in figures if not isinstance(value, list | dict)}
            rows = [[sample.get(key) for key in _SAMPLE_KEYS] for sample in values["samples"]]
            self._run.log(scalars | {"samples": wandb.Table(list(_SAMPLE_KEYS), rows)})

    @property
    def _is_on(self) -> bool:
        return self._run is not None and not self._has_failed

    def _start(self, journal: Journal, group: str | None) -> None:
        import wandb

        config = self._config
        # The same folder has the same id, so that a resumed run goes on. An agent gives its own.
        own_id = digest(journal.identity, journal.out.resolve())[:16]
        self._run = wandb.init(
            mode=config.wandb.mode,
            project=config.wandb.project,
            entity=config.wandb.entity,
            group=config.wandb.group or group,
            id=os.environ.get("WANDB_RUN_ID") or own_id,
            resume="allow" if config.wandb.mode == "online" else None,
            name=journal.out.name,
            dir=journal.out,
            config=config.model_dump(by_alias=True),
            reinit="create_new",
            settings=wandb.Settings(console="off", init_timeout=30),
        )
        for section in ("layer", "block"):
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/index")

    def _log(self, section: str, values: dict[str, Any]) -> None:
        self._run.log({f"{section}/{key}": value for key, value in values.items()})

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (no fault of the logger's may cost a run)
            self._has_failed = True
            self._fallbacks.add("wandb", f"wandb failed, and is off: {first_line(error)}.")
