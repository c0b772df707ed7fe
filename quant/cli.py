"""What the commands share: arguments, help, output and exit codes."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, Generic

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from quant.config import CommonConfig, S
from quant.console import is_follower, say
from quant.errors import Refusal, first_line
from quant.files import to_json
from quant.overrides import CONFIGS, explain, protect, to_settings
from quant.sweeps import in_sweep

Results = dict[str, Any]


@dataclass(frozen=True)
class Command(Generic[S]):
    name: str  # also the name of its root config
    usage: str
    schema: type[S]
    work: Callable[[S], Results]
    describe: Callable[[Results], str]
    has_passed: Callable[[Results], bool] = lambda _: True  # or else the exit code is 1

    def job(self, config: DictConfig) -> bool:
        """Whether one job has passed. A refusal stays an exception: an exit would end a sweep."""
        settings = to_settings(self.schema, config)
        assert isinstance(settings, CommonConfig)
        with redirect_stdout(sys.stderr if settings.as_json else sys.stdout):
            results = self.work(settings)
        if not is_follower():
            print(
                to_json(results).rstrip() if settings.as_json else self.describe(results),
                flush=True,
            )
        return self.has_passed(results)

    def main(self, arguments: list[str] | None = None) -> int:
        """Run the command, and return its exit code."""
        arguments = sys.argv[1:] if arguments is None else arguments
        if {"-h", "--help"} & set(arguments):
            print(self.usage.strip())
            return 0
        try:
            return 0 if self._launch(arguments) else 1
        except HydraException as error:
            say(f"error: {explain(self.name, error)}")
        except Refusal as refusal:
            say(f"error: {refusal}", always=True)
        except OSError as error:
            say(f"error: {first_line(error)}. Mend that, and run again.", always=True)
        except KeyboardInterrupt:
            say("Interrupted.")
            return 130
        return 1

    def _launch(self, arguments: list[str]) -> bool:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # a console need not hold all of Unicode
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
        sweep_flags = [word for word in arguments if word in ("-m", "--multirun")]
        sweep = bool(sweep_flags) or "hydra.mode=MULTIRUN" in arguments
        rest = [protect(word, sweep) for word in arguments if word not in sweep_flags]

        refusals: list[Refusal] = []
        passed: list[bool] = []

        def task(config: DictConfig) -> None:
            try:
                passed.append(self.job(config))
            except Refusal as refusal:
                if in_sweep():  # its job may be in another process, so only Hydra can pass it on
                    say(f"job {HydraConfig.get().job.num} failed: {refusal}")
                    raise
                refusals.append(refusal)  # or Hydra would add a message of its own

        original, sys.argv = sys.argv, [f"quant.{self.name}", *sweep_flags, *rest]
        try:
            hydra.main(CONFIGS, self.name, version_base="1.3")(task)()
        finally:
            sys.argv = original
        if refusals:
            raise refusals[0]
        return all(passed)
