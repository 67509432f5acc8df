"""`parity`: checks on a user's task or script that only the speed follows how it is run."""

import dataclasses
import itertools
import pickle
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.backends import registry
from neurst_like.cli import options, trials
from neurst_like.cli.differences import (
    Difference,
    Steps,
    bitwise,
    first_difference,
    first_output,
    largest,
)
from neurst_like.console import table
from neurst_like.errors import EXIT_FAILED, ConfigError, Interrupted, TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.supervisor import launch

ARGUMENTS = "[SCRIPT [its own arguments]]"
PASSES_FLAGS_ON = True


@dataclasses.dataclass(frozen=True)
class Run:
    """One job. `variant` has fields of `training.parity.Variant`."""

    name: str
    variant: dict[str, Any]
    backend: str = registry.REFERENCE
    replicas: int = 1


def define(values: flags.FlagValues) -> None:
    options.define_gin(values)
    flags.DEFINE_integer("steps", 20, "Steps to compare.", 1, 1_000_000, values)
    trials.define(values)


@shared_fork_server()
def run(values: flags.FlagValues, arguments: list[str]) -> int:
    target, program = _program(values, arguments)
    engines = trials.backends(values.backend, values.replicas)
    print(f"Comparing up to {values.steps} steps.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        check = Check(target, program, values.steps, Path(folder))
        able = check.equal_bits(engines, values.replicas, must_run=bool(values.backend))
        check.against_keras(*(able[-1], values.replicas) if able else ())
    success = "All are equal, bit for bit. Keras's step agrees, up to rounding."
    print(table(check.rows), *check.notes, *check.faults or [success], sep="\n")
    return EXIT_FAILED if check.faults else 0


def _program(values: flags.FlagValues, arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """The workers' target, and its arguments."""
    if not arguments:
        options.read_config(values)
        config = {"files": values.gin_file, "params": values.gin_param}
        return "neurst_like.config.trials:compared", config
    path, *own = arguments
    if values.gin_file or values.gin_param:
        raise ConfigError(f"Give parity a config or a script such as '{path}', not both.")
    if not Path(path).is_file():
        raise ConfigError(f"There is no script at '{path}'. Flags have the form --name=value.")
    return "neurst_like.compat.parity:compared", {"path": path, "arguments": own}


class Check:
    """Launches the runs, and collects the table's `rows`, the `faults`, and `notes` of gaps."""

    def __init__(self, target: str, program: dict[str, Any], steps: int, folder: Path) -> None:
        self.rows = [["run", "replicas", "compared with", "largest difference", "result"]]
        self.faults: list[str] = []
        self.notes: list[str] = []
        self._target, self._program, self._steps, self._folder = target, program, steps, folder
        self._observer, self._numbers = trials.Warnings(), itertools.count()
        self._other_cut: dict[str, Any] | None = None

    @property
    def _half_way(self) -> int:
        return self._steps // 2 + 1

    def equal_bits(self, engines: list[str], replicas: int, must_run: bool) -> list[str]:
        """Holds each engine, and a resumed run, to one replica. Returns the engines that ran."""
        exact, saved = {"exact_cycle": replicas}, self._folder / "saved"
        single = Run(registry.REFERENCE, exact)
        saves = {"checkpoints": str(saved), "checkpoint_steps": self._half_way}
        resumed = Run("a resumed run", exact | saves)
        try:
            expected = self._launch(resumed)  # Its first start is the unbroken run.
        except ConfigError as refusal:
            expected = self._launch(single)  # This raises unless only checkpoints were refused.
            self.notes.append(f"A resume was not checked: {refusal}")
        else:
            if 2 < max(expected) <= self._half_way:  # It ended before its first checkpoint.
                shutil.rmtree(saved)
                self._steps = max(expected)
                return self.equal_bits(engines, replicas, must_run)
            if max(expected) > self._half_way:
                shutil.rmtree(max(saved.glob("checkpoints/*"), key=lambda path: int(path.name)))
                self._compare(resumed, single, expected, bitwise)
            else:
                self.notes.append("A resume was not checked, since that takes three steps.")
        runs = [Run(name, exact, name, replicas) for name in engines]
        able = [r.name for r in runs if self._compare(r, single, expected, bitwise, must_run)]
        if engines and not (able or self.faults):
            self.faults.append("No backend could run it.")
        return able

    def against_keras(self, engine: str = registry.REFERENCE, replicas: int = 1) -> None:
        """Holds a run in the default arithmetic, on other micro-batches, to Keras's own step."""
        plain = Run("Keras", {"plain": True})
        try:
            expected = self._launch(plain)
        except Interrupted:
            raise
        except TrainingError as error:
            self.faults.append(f"Keras's own step failed on the whole batch: {error}")
            return

        def beyond_rounding(found: Steps, expected: Steps) -> Difference | None:
            if first_difference(found, expected):
                return first_difference(found, expected, self._launch(plain, nudged=True))
            return None

        name = f"{engine} on other micro-batches" if self._other_cut else f"{engine}, not exact"
        if not self._other_cut:
            self.notes.append(
                "Other micro-batches were not tried, since they change what is computed under "
                "micro_batch_tokens, and for batch norm with no batch_norm_size."
            )
        variant = {"options": {"exact": False, **(self._other_cut or {})}}
        self._compare(Run(name, variant, engine, replicas), plain, expected, beyond_rounding)

    def _compare(
        self,
        run: Run,
        reference: Run,
        expected: Steps,
        differ: Callable[[Steps, Steps], Difference | None],
        must_run: bool = True,
    ) -> bool:
        """Adds the row of `run`, and says whether it ran."""
        row = [run.name, str(run.replicas), reference.name]
        try:
            found = self._launch(run)
        except Interrupted:
            raise
        except TrainingError as error:
            is_refused = isinstance(error, ConfigError) and not must_run
            self.rows.append([*row, "", "refused" if is_refused else "failed"])
            (self.notes if is_refused else self.faults).append(f"{run.name} failed: {error}")
            return False
        if "checkpoints" in run.variant:  # It has only the steps after its checkpoint.
            found |= {step: expected[step] for step in range(self._half_way + 1)}
        difference = differ(found, expected)
        agreement = "equal bits" if differ is bitwise else "agrees"
        self.rows.append([*row, largest(found, expected), "differs" if difference else agreement])
        if difference:
            step, value = difference
            if step and "checkpoints" not in run.variant:
                value = self._layer_at_fault(run, reference, step) or value
            place = f"at step {step}" if step else "before step 1"
            self.faults.append(
                f"{run.name} first differs from {reference.name} {place}, in {value}."
            )
        return True

    def _layer_at_fault(self, run: Run, reference: Run, step: int) -> str | None:
        """Runs both again up to `step`, to find the first layer whose output differs there."""
        try:
            found, expected = (self._launch(r, probed=True, steps=step) for r in (run, reference))
        except Interrupted:
            raise
        except TrainingError:
            return None
        return first_output(found, expected, step)

    def _launch(self, run: Run, **changes: Any) -> Steps:
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        variant = {"output": str(folder / "values"), "steps": self._steps, **run.variant, **changes}
        arguments = self._program | {"variant": variant}
        job = Job(run.backend, run.replicas, self._target, folder, arguments, threads_per_op=1)
        launch(job, self._observer)
        found = pickle.loads((folder / "values").read_bytes())  # Our own worker wrote it.
        self._other_cut = found["other_cut"]
        return found["steps"]
