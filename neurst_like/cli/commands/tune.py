"""`tune`: times a task on each backend, and searches for the fastest settings."""

import bisect
import dataclasses
import shlex
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.backends import registry
from neurst_like.cli import options, trials
from neurst_like.cluster import memory
from neurst_like.errors import ConfigError, Crash, TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.supervisor import launch

_ROW = "{:<23}{:>9}{:>12}{:>9}  {}"
_CLEAR_GAIN = 1.05


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    replicas: int
    bindings: tuple[str, ...] = ()

    def plus(self, *bindings: str) -> "Choice":
        return dataclasses.replace(self, bindings=(*self.bindings, *bindings))


def define(values: flags.FlagValues) -> None:
    options.define_gin(values)
    trials.define(values)
    flags.DEFINE_float("seconds", 5, "How long to time each trial.", 0.1, 24 * 3600, values)
    about = "Also find the micro-batch and the sharding with which a replica stays under this."
    flags.DEFINE_integer("memory_megabytes", None, about, 1, 1 << 30, values)


@shared_fork_server()
def run(values: flags.FlagValues, arguments: list[str]) -> int:
    config = options.read_config(values)
    switches = {"exact", *(name for names in memory.SAVINGS for name in names)}
    tuner = _Tuner(values, {name for name in switches if config.value(f"Trainer.{name}") is True})
    choices = [
        Choice(name, values.replicas) for name in trials.backends(values.backend, values.replicas)
    ]
    if not values.backend or registry.REFERENCE in values.backend:
        choices.append(Choice(registry.REFERENCE, 1))
    print(_ROW.format("backend", "replicas", "examples/s", "peak MB", "bindings"), flush=True)
    if values.memory_megabytes:
        fitted = tuner.within_budget(choices[0])
        choices = [choice.plus(*fitted) for choice in choices]
    best = max(choices, key=tuner.speed)
    if not tuner.speed(best):
        raise TrainingError(f"No trial ran within the limits. {tuner.last_failure}".strip())
    switched = best.plus(f"Trainer.jit_compile = {not tuner.measured[best]['xla']}")
    try:
        if tuner.speed(switched) > _CLEAR_GAIN * tuner.speed(best):
            best = switched
    except ConfigError as error:  # XLA can't compile the model.
        print(error)
    words = [f"--backend={best.backend}", f"--replicas={best.replicas}"]
    words += [f"--gin_param={shlex.quote(binding)}" for binding in best.bindings]
    print("\nFastest:", *words)
    if best.bindings:
        print("In a gin file:", *best.bindings, sep="\n  ")
    if tuner.changes_result(best.bindings):
        print("Nothing fits without sparse updates, which change the result.")
    return 0


class _Tuner:
    def __init__(self, values: flags.FlagValues, switched_on: set[str]) -> None:
        self.measured: dict[Choice, dict[str, Any]] = {}
        self.last_failure = ""
        self._values = values
        self._on = switched_on | (
            {"sparse_updates"} if "shard_embeddings" in switched_on else set()
        )
        self._observer = trials.Warnings()

    def speed(self, choice: Choice) -> float:
        """Zero if the trial died, or went over the memory budget."""
        if choice not in self.measured:
            self.measured[choice] = self._try(choice)
        found, budget = self.measured[choice], self._values.memory_megabytes
        return found["rate"] if found and not (budget and found["megabytes"] > budget) else 0.0

    def within_budget(self, choice: Choice) -> tuple[str, ...]:
        """The fastest bindings that fit. They change the result only if no others fit."""
        savings: dict[tuple[str, ...], None] = {(): None}
        for names in memory.SAVINGS:
            if choice.replicas > 1 or names == ("sparse_updates",):
                savings[tuple(_switch(name) for name in names if name not in self._on)] = None
        fitted: list[Choice] = []
        for saving in sorted(savings, key=self.changes_result):
            if fitted and self.changes_result(saving) > self.changes_result(fitted[0].bindings):
                break
            try:
                fits, is_largest = self._largest_micro_batch(choice.plus(*saving))
            except ConfigError as error:  # Such as an optimizer that has no sparse update.
                if not saving:
                    raise
                print(error)
                continue
            fitted += [fits] if fits else []
            if is_largest:
                break
        if not fitted:
            raise ConfigError(
                f"Not even a micro-batch of 1 fits in {self._values.memory_megabytes} MB, sharded "
                f"or not. Raise --memory_megabytes or --replicas. {self.last_failure}".strip()
            )
        return max(fitted, key=self.speed).bindings

    def changes_result(self, bindings: tuple[str, ...]) -> bool:
        sparse = {_switch("sparse_updates"), _switch("shard_embeddings")}
        return "sparse_updates" not in self._on and not sparse.isdisjoint(bindings)

    def _largest_micro_batch(self, choice: Choice) -> tuple[Choice | None, bool]:
        """Searches the sizes that divide the global batch and keep every replica busy.

        Returns `choice` with the largest that fits, if any does, and whether all do.
        """

        def sized(size: int) -> Choice:
            return choice.plus(f"Trainer.micro_batch_size = {size}", "Trainer.update_cycle = None")

        if not self.speed(sized(1)):
            return None, False
        batch = self.measured[sized(1)]["batch"]
        largest = max(1, batch // choice.replicas)
        sizes = [size for size in range(1, largest + 1) if batch % size == 0]
        over = bisect.bisect(sizes, False, 1, key=lambda size: not self.speed(sized(size)))
        return sized(sizes[over - 1]), over == len(sizes)

    def _try(self, choice: Choice) -> dict[str, Any]:
        values, shown = self._values, "; ".join(choice.bindings)
        params = [*values.gin_param, *choice.bindings]
        arguments = {"files": values.gin_file, "params": params, "seconds": values.seconds}
        with tempfile.TemporaryDirectory() as logs:
            target, threads = "neurst_like.config.trials:timed", 1 if "exact" in self._on else None
            job = Job(choice.backend, choice.replicas, target, Path(logs), arguments, {}, threads)
            try:
                results = launch(job, self._observer)
            except (Crash, ConfigError) as error:
                if isinstance(error, ConfigError) and memory.CANNOT_FIT not in str(error):
                    raise
                self.last_failure = str(error).splitlines()[0]
                print(_ROW.format(choice.backend, choice.replicas, "failed", "", self.last_failure))
                return {}
        found = results[0] | {"megabytes": max(result["megabytes"] for result in results)}
        figures = f"{found['rate']:,.0f}", f"{found['megabytes']:,.0f}"
        print(_ROW.format(choice.backend, choice.replicas, *figures, shown).rstrip(), flush=True)
        return found


def _switch(name: str) -> str:
    return f"Trainer.{name} = True"
