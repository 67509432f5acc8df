"""Saves all that a run needs to go on, and brings it back on any backend."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import identity, layer_state, sharded
from neurst_like.checkpoints.best import Best, Ranking
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.names import LAYERS, MODEL, OPTIMIZERS
from neurst_like.checkpoints.state import SOLE_OPTIMIZER, TrainState
from neurst_like.checkpoints.store import Store
from neurst_like.cluster import memory
from neurst_like.errors import ConfigError
from neurst_like.step.transforms.patterns import listed

# Training waits for a larger state to be written, since an update would copy what is still held.
_MOST_BYTES_HELD_TWICE = 256 << 20


@dataclasses.dataclass(frozen=True)
class RunFacts:
    """What a resume is compared with.

    Attributes:
        identity: A difference here is refused.
        arithmetic: A difference here takes effect, and is named in a warning.
        conditions: A difference here changes exact mode's bits, and gets a warning in that mode.
        learning_rate: As configured, or None for a schedule. With several optimizers, by name.
        settings: What else shapes a run, such as its callbacks. These may change while it lasts.

    A run that has ended is refused if anything but its conditions differs.
    """

    identity: dict[str, Any]
    arithmetic: dict[str, Any]
    conditions: dict[str, Any]
    learning_rate: float | Mapping[str, float | None] | None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


class CheckpointManager:
    """Keeps `checkpoints/` and `best/` in `folder`, and touches nothing else there.

    Args:
        folder: Given on the chief alone. The other ranks need not be able to see it.
        keep: How many of the newest checkpoints stay.
        keep_best: Which of the validations that `offer` is told of go into `best/`.
        variables: What is saved, beside the facts and arrays that `save` is given.
        facts: What a checkpoint must agree with to be resumed.
        backend: Every rank makes a manager, and calls the methods that are collectives.
        observer: Gets the notices and warnings of a resume.
        folder_setting: What the user set `folder` with, for messages.

    Attributes:
        saves: Whether the chief has a folder. Making a manager is a collective.
    """

    def __init__(
        self,
        folder: Path | None,
        keep: int,
        keep_best: Ranking | None,
        variables: TrainState,
        facts: RunFacts,
        backend: Backend,
        observer: Observer,
        folder_setting: str = "--model_dir",
    ) -> None:
        self._store = Store(folder / "checkpoints", keep) if folder else None
        self._best = Best(folder / "best", keep_best.count) if folder and keep_best else None
        self._keep, self._keep_best = keep, keep_best
        self.variables = variables
        self._facts = facts
        rate = facts.learning_rate
        self._rates = dict(rate) if isinstance(rate, Mapping) else {SOLE_OPTIMIZER: rate}
        self._backend = backend
        self._observer = observer
        self._elsewhere = f"use another {folder_setting}"
        self._best_is_stale_after: int | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None
        self._optimizers = identity.with_held(variables.optimizers)
        self.saves = backend.peers.broadcast_object(folder is not None)

    def resume(self, last_step: int) -> Checkpoint | None:
        """A collective: loads the variables, and returns the rest of the newest checkpoint."""
        found = self._store.latest(self._observer.warn) if self._store else None
        stored = None
        if self._store and found:
            found = self._accepted(found, self._store.folder.parent, last_step)
            stored = found.stored
            self.variables.load(found.arrays)
            state = layer_state.from_arrays(found.arrays)
            layer_state.load(self.variables.model, state, f"checkpoint {found.step}")
            if found.has_ended(last_step):
                self._observer.warn(
                    f"No step was taken: this run had already ended, at step {found.step}, and "
                    f"the result is that of its earlier start. To train anew, {self._elsewhere}."
                )
            else:
                self._go_on(found)
            loaded = (MODEL, OPTIMIZERS, LAYERS)
            others = [name for name in found.arrays if not name.startswith(loaded)]
            found = dataclasses.replace(found, arrays={name: found.arrays[name] for name in others})
        self._best_is_stale_after = found.step if found else 0
        if self._store:
            self._store.go_on_from(self._best_is_stale_after)
        self.variables.broadcast()
        if self.variables.sharded:
            folder = self._store.folder if self._store else None
            sharded.load(stored, folder, self.variables.sharded, self._backend)
            memory.release_freed()  # Or the steps' buffers would come on top of the start's.
        return self._backend.peers.broadcast_object(found)

    def require_unchanged(self, found: Checkpoint) -> None:
        """For a run that has ended, whose result would pass for that of the present settings."""
        before = found.facts["learning_rate"]
        changes = [
            f"the {_rate_of(name)} is {before[name]:g} in the checkpoint and {rate:g} now"
            for name, rate in self._changed_rates(found).items()
            if before[name] is not None
        ]
        if (
            changes := changes
            + self._changes(found, "arithmetic")
            + self._changes(found, "settings")
        ):
            raise ConfigError(
                f"This folder's run has ended, at step {found.step}, with other settings: "
                f"{'; '.join(changes[:3])}. To train anew, {self._elsewhere}. To go on with the "
                "new settings, ask for more steps or epochs."
            )

    def set_configured_rates(self) -> None:
        """Gives the optimizers the rates that they were made with, in place of the saved ones."""
        for name, rate in self._rates.items():
            if rate is not None:
                self._optimizers[name].learning_rate = rate

    def save(self, step: int, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """A collective: saves the variables, with the caller's own `facts` and `arrays`.

        A thread writes them. This call waits for the save before, and for a large state. If some
        are sharded, all processes write, and it waits until the checkpoint is committed.
        """
        snapshot = self.variables.snapshot(step)
        self._drop_stale_best()
        if split := list(self.variables.sharded):
            self._write_together(self._store, step, facts, snapshot, arrays, split)
        elif self._store:
            self._write(self._store, step, facts, snapshot, arrays)

    def chiefs_store(self) -> Store | None:
        """A collective: where the chief saves, which `save_alone` needs."""
        folder = self._backend.peers.broadcast_object(self._store and self._store.folder.resolve())
        return Store(folder, self._keep) if folder else None

    def save_alone(
        self,
        store: Store,
        step: int,
        facts: dict[str, Any],
        values: dict[str, Any],
        arrays: dict[str, np.ndarray],
    ) -> None:
        """Saves this process's own `values` of the variables, when the job has lost another."""
        arrays = self.variables.to_arrays(step, values) | self._layer_arrays() | arrays
        store.save_unless_saved(Checkpoint(step, self._all_facts(facts), arrays))

    def offer(self, step: int, logs: dict[str, Any]) -> None:
        """A collective: keeps the weights that were just validated, if they are among the best."""
        if not self._keep_best:
            return
        merit, snapshot = self._keep_best.merit(logs), self.variables.snapshot(step)
        self.wait()
        self._drop_stale_best()
        best = self._best if self._best and self._best.admits(step, merit) else None
        weights = {name: value for name, value in snapshot.items() if name.startswith(MODEL)}
        snapshot.clear()
        if split := [name for name in self.variables.sharded if name.startswith(MODEL)]:
            self._write_together(best, step, {"merit": merit}, weights, {}, split)
        elif best:
            self._write(best, step, {"merit": merit}, weights, {})

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is committed, or raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self,
        store: Store,
        step: int,
        facts: dict[str, Any],
        snapshot: dict[str, Any],
        extra: dict[str, np.ndarray],
    ) -> None:
        """Empties `snapshot` as soon as it is written, so that updates need not copy it."""
        released = threading.Event()
        facts, extra = self._all_facts(facts), extra | self._layer_arrays()

        def write() -> None:
            def release() -> None:
                arrays.clear()
                released.set()

            arrays = self.variables.to_arrays(step, snapshot) | extra
            snapshot.clear()
            store.save(Checkpoint(step, facts, arrays), release)

        size = sum(value.shape.num_elements() * value.dtype.size for value in snapshot.values())
        self.wait()
        self._pending = self._thread.submit(write)
        if size > _MOST_BYTES_HELD_TWICE:
            self._pending.add_done_callback(lambda _: released.set())  # In case it fails.
            released.wait()

    def _write_together(
        self,
        store: Store | None,
        step: int,
        facts: dict[str, Any],
        snapshot: dict[str, Any],
        extra: dict[str, np.ndarray],
        split: list[str],
    ) -> None:
        """A collective: saves the arrays named in `split` too, if the chief gives a `store`."""

        def own_arrays() -> sharded.Arrays:
            whole = {}
            if store:
                whole = self.variables.to_arrays(step, snapshot) | self._layer_arrays() | extra
            return {**whole, **self.variables.own_parts(step, split)}

        self.wait()
        if self._backend.peers.broadcast_object(store is not None):
            sharded.save(store, step, self._all_facts(facts), own_arrays, self._backend)

    def _layer_arrays(self) -> dict[str, np.ndarray]:
        return layer_state.as_arrays(layer_state.saved(self.variables.model))

    def _all_facts(self, facts: dict[str, Any]) -> dict[str, Any]:
        return vars(self._facts) | {"learning_rate": self._rates} | facts | self.variables.facts()

    def _drop_stale_best(self) -> None:
        """Not done by `resume`, so that a start that is refused after it has removed nothing."""
        if self._best and self._best_is_stale_after is not None:
            self._best.go_on_from(self._best_is_stale_after)
            self._best_is_stale_after = None

    def _accepted(self, found: Checkpoint, folder: Path, last_step: int) -> Checkpoint:
        """`found` with its arrays under the variables' present names, unless it is refused."""
        found, renames = self.variables.under_present_names(found)
        unused = identity.BY_NAME if renames else identity.IN_ORDER
        compared = {k: value for k, value in found.facts["identity"].items() if unused not in k}
        found = dataclasses.replace(found, facts=found.facts | {"identity": compared})
        before, now = found.facts["arithmetic"], self._facts.arithmetic
        settings = (key for key in now if key.startswith(OPTIMIZERS))
        new_settings = any(before.get(key, now[key]) != now[key] for key in settings)
        if refused := self._changes(found, "identity") or self.variables.misfits(
            found, new_settings
        ):
            raise ConfigError(
                f"Can't resume the run in {folder}: {'; '.join(refused[:3])}. "
                f"Undo that, or {self._elsewhere}."
            )
        if found.step > last_step:
            raise ConfigError(
                f"The run in {folder} is at step {found.step}, past the {last_step} asked for. "
                f"Ask for more steps, or {self._elsewhere}."
            )
        if found.has_ended(last_step):
            self.require_unchanged(found)
        if renames:
            pairs = listed([f"{old} as {new}" for old, new in renames.items()])
            self._observer.warn(f"Weights have been renamed, and are matched by order: {pairs}.")
        return found

    def _changes(self, found: Checkpoint, group: str) -> list[str]:
        theirs, mine = found.facts[group], getattr(self._facts, group)
        return identity.differences(theirs, mine, "in the checkpoint", "now")

    def _changed_rates(self, found: Checkpoint) -> dict[str, float]:
        before = found.facts["learning_rate"]
        rates = ((name, rate) for name, rate in self._rates.items() if rate is not None)
        return {name: rate for name, rate in rates if rate != before.get(name, rate)}

    def _go_on(self, found: Checkpoint) -> None:
        changes = self._changes(found, "arithmetic")
        if self._facts.arithmetic.get("exact"):
            changes += self._changes(found, "conditions")
        for change in changes:
            self._observer.warn(f"The result will differ from an unbroken run's: {change}.")
        self._observer.notice(f"Resuming from step {found.step}.")
        if found.version < 3:
            self._observer.notice(
                "An earlier release wrote the checkpoint. This one draws other random numbers, "
                "rounds differently, and gives batch norm and the loss the whole batch by default."
            )
        graphs = {key for key in found.facts["identity"] if key.startswith(identity.GRAPHS)}
        if graphs - self._facts.identity.keys():
            self._observer.notice(
                "A version, the precision or the kind of device has changed, so the model and the "
                "loss are compared by their layers and settings, and not by their code."
            )
        # The saved rate may have decayed on a plateau, but a change to the config wins.
        for name, rate in self._changed_rates(found).items():
            self._optimizers[name].learning_rate = rate
            self._observer.notice(f"The configured {_rate_of(name)} has changed, to {rate:g}.")


def _rate_of(optimizer: str) -> str:
    return "learning rate" if optimizer == SOLE_OPTIMIZER else f"learning rate of the {optimizer}"
