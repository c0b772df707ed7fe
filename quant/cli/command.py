"""What the commands share: arguments, help, output and exit codes.

Hydra is imported only once there is work to do, so that `--help` answers at once.
"""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from quant.cli import multirun
from quant.config import CommonConfig, RunConfig, S
from quant.errors import Refusal, first_line
from quant.results import Record
from quant.utils.console import is_rank_zero, printable, say
from quant.utils.files import to_json

R = TypeVar("R")  # a command's results: a `Record`, or plain JSON values


@dataclass(frozen=True)
class Command(Generic[S, R]):
    name: str  # also the name of its root config
    usage: str
    schema: type[S]
    work: Callable[[S], R]
    describe: Callable[[R], str]
    has_passed: Callable[[R], bool] = lambda _: True  # or else the exit code is 1

    def main(self, arguments: list[str] | None = None) -> int:
        """Run the command, and return its exit code."""
        arguments = sys.argv[1:] if arguments is None else arguments
        if "-h" in arguments or "--help" in arguments:
            print(self.usage.strip())
            return 0
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # a console need not hold all of Unicode
        try:
            return 0 if self._launch(arguments) else 1
        except Refusal as refusal:
            say(f"error: {refusal}", always=True)
        except OSError as error:
            say(f"error: {first_line(error)}. Fix that, and run again.", always=True)
        except KeyboardInterrupt:
            say("Interrupted.")
            return 130
        return 1

    def _launch(self, arguments: list[str]) -> bool:
        """Have Hydra run the job, or each job of a multirun. Returns whether all have passed."""
        import hydra
        from hydra.core.hydra_config import HydraConfig

        from quant.cli.overrides import (
            CONFIGS,
            explained,
            offer_formats,
            split_arguments,
            to_settings,
        )

        overrides, options = split_arguments(self.schema, arguments)
        refusals: list[Refusal] = []
        passed: list[bool] = []

        def task(config: Any) -> None:
            try:
                settings: Any = to_settings(self.schema, config, HydraConfig.get())
                if isinstance(settings, RunConfig):
                    settings = multirun.separate_by_eval(settings, overrides)
                passed.append(self._job(settings))
            except Exception as error:
                if multirun.in_multirun():  # Hydra goes on, and later raises only the first error
                    say(f"job {multirun.job_number()} failed: {error}")
                elif isinstance(error, Refusal):  # raised here, it would get a message of Hydra's
                    refusals.append(error)
                    return
                raise

        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
        original = sys.argv
        sys.argv = [f"quant.{self.name}", *overrides, *options]
        try:
            with explained(self.schema, overrides):
                offer_formats(overrides)
                hydra.main(CONFIGS, self.name, version_base="1.3")(task)()
        finally:
            sys.argv = original
        if refusals:
            raise refusals[0]
        return all(passed)

    def _job(self, settings: S) -> bool:
        """Do one job and print its results. Returns whether it has passed."""
        from quant.utils.devices import is_oom, within_cpu_quota

        assert isinstance(settings, CommonConfig)
        with redirect_stdout(sys.stderr if settings.as_json else sys.stdout), within_cpu_quota():
            try:
                results = self.work(settings)
            except (MemoryError, RuntimeError) as error:
                if not is_oom(error):
                    raise
                raise Refusal(
                    f"quant {self.name} ran out of memory ({first_line(error)}). Free some, or on "
                    "a GPU use device=cpu."
                ) from error
        if is_rank_zero():
            plain = results.as_dict() if isinstance(results, Record) else results
            text = to_json(plain).rstrip() if settings.as_json else self.describe(results)
            print(printable(text), flush=True)
        return self.has_passed(results)
