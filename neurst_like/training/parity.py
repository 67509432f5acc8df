"""The workers' side of `parity`: a user's run, changed in one way, whose values are noted."""

import dataclasses
import functools
import pickle
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.step.options import StepOptions
from neurst_like.training import settings
from neurst_like.training.callbacks import runner
from neurst_like.training.model import WrappedModel
from neurst_like.training.trainer import Trainer

_SAMPLE = 4096  # Of each weight's values, so that a large model's steps fit in memory.
_PROBE = "output_probe"
_TRAIN = Trainer.train  # In a script, the method itself is replaced.


@dataclasses.dataclass(frozen=True)
class Variant:
    """How one of `parity`'s runs departs from what the user wrote.

    Attributes:
        output: The file for what `Recorder` notes.
        options: Replacements for the step's options.
        exact_cycle: If set, the run is exact, on this many micro-batches unless it fixes its own.
        plain: Whether Keras's own step runs eagerly on the whole batch, with our random numbers.
        nudged: Whether the first weights are moved a little, to see how far rounding can lead.
        probed: Whether each layer's output is noted too.
        checkpoints: A folder to go on from, in which the run keeps its last two checkpoints.
    """

    output: str
    steps: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    exact_cycle: int | None = None
    plain: bool = False
    nudged: bool = False
    probed: bool = False
    checkpoints: str | None = None
    checkpoint_steps: int = 1000

    def changes(self, given: StepOptions | Trainer, observer: Observer) -> dict[str, Any]:
        """The options to replace in `given`."""
        if self.plain:
            return {"run_eagerly": True, "recompute": False}
        changes = {"run_eagerly": False, **self.options}
        if self.exact_cycle:
            changes["exact"] = True
            if not (given.micro_batch_size or given.update_cycle):
                changes["update_cycle"] = self.exact_cycle
                observer.warn(
                    "Equal bits need a fixed micro-batch, and neither micro_batch_size nor "
                    f"update_cycle is set. The exact runs use update_cycle = {self.exact_cycle}."
                )
        return changes

    def prepared(self, model: keras.Model, backend: Backend) -> keras.Model:
        """`model`, changed before any step is traced."""
        if self.plain:  # A compiled model with any method of its own trains by its `train_step`.
            vars(model)["test_step"] = functools.partial(model.test_step)
        if self.probed:
            with backend.scope():
                for layer in _layers(model):
                    _add_probe(layer)
        return model

    def train(self, trainer: Trainer, backend: Backend, observer: Observer) -> None:
        task, trainer = settings.checked_task(trainer), silenced(trainer)
        trainer = dataclasses.replace(
            trainer,
            train_steps=self.steps,
            train_epochs=None,
            checkpoint_steps=self.checkpoint_steps,
            keep_checkpoints=2,
            callbacks=[*trainer.callbacks, Recorder(self, _other_cycle(trainer))],
            **self.changes(trainer, observer),
        )
        build = task.build_model
        with private.replaced(task, "build_model", lambda: self.prepared(build(), backend)):
            _TRAIN(trainer, self.checkpoints, backend, _observer=observer)


def silenced(trainer: Trainer) -> Trainer:
    """Drops the settings that write files or report to trackers, which a trial must not do."""
    kept = [c for c in runner.check(trainer.callbacks) if not runner.writes_files(c)]
    return dataclasses.replace(trainer, callbacks=kept, trackers=(), trace_steps=None)


class Recorder(keras.callbacks.Callback):
    """Notes the values after each step, in the order in which the step computes them.

    A value is a sample of its numbers and, for a weight, the checksum of them all.
    `other_cycle` is the number of micro-batches to propose for another run, if any would do.
    """

    model: WrappedModel
    not_saved = ("_variant", "_steps")

    def __init__(self, variant: Variant, other_cycle: int | None) -> None:
        super().__init__()
        self.step = 0  # A resume restores it, as any callback's state.
        self._variant = variant
        self._other_cycle = other_cycle
        self._steps: dict[int, dict[str, tuple[np.ndarray, int | None]]] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        if self._variant.nudged:
            _nudge(self.model)
        self._note({"number of steps in an epoch": self.params["steps"] or 0})

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step += 1
        self._note(logs)
        if self.step == self._variant.steps:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = {name: value for name, value in logs.items() if name.startswith("val_")}
        self._steps.setdefault(self.step, {}).update(_logged(scores))

    def on_train_end(self, logs: Any = None) -> None:
        if self.model.backend.is_chief:
            found = {"steps": self._steps, "other_cut": self._other_cut()}
            Path(self._variant.output).write_bytes(pickle.dumps(found))

    def _note(self, logs: dict[str, Any]) -> None:
        outputs: dict[str, Any] = {}
        weights: dict[str, Any] = {}
        for weight, array in zip(self.model.weights, self.model.get_weights(), strict=True):
            flat = np.asarray(array).reshape(-1)
            sample = flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLE), dtype=int)]
            if weight.name.endswith(_PROBE):
                outputs[f"the output of {weight.name.removesuffix(_PROBE)}"] = sample, None
            else:
                name = weight.path + f" #{len(weights)}" * (weight.path in weights)
                weights[name] = sample.astype(np.float64), zlib.crc32(flat.tobytes())
        rates = {v.name: v.numpy() for v in self.model.optimizer.variables if "_rate" in v.name}
        self._steps[self.step] = outputs | _logged(logs) | _logged(rates) | weights

    def _other_cut(self) -> dict[str, Any] | None:
        """Options for other micro-batches, or None if those are part of what the run computes."""
        options, layers = self.model.options, private.all_layers(self.model)
        has_norm = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
        if not self._other_cycle or (has_norm and options.batch_norm_size is None):
            return None
        return {"micro_batch_size": None, "update_cycle": self._other_cycle}


def _other_cycle(trainer: Trainer) -> int | None:
    """A number of micro-batches that divides the batch, and is not the user's."""
    rows = trainer.global_batch_size
    own = trainer.update_cycle or rows // (trainer.micro_batch_size or rows)
    divisors = (n for n in (*range(3, rows + 1), 2, 1) if rows % n == 0 and n != own)
    return None if trainer.micro_batch_tokens else next(divisors, None)


def _logged(logs: dict[str, Any]) -> dict[str, tuple[np.ndarray, None]]:
    return {f"the {name}": (np.array(value, np.float64), None) for name, value in logs.items()}


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        yield from _layers(layer) if isinstance(layer, keras.Model) else [layer]


def _add_probe(layer: keras.Layer) -> None:
    """Gives `layer` a weight in which each step leaves the mean and the size of its output."""
    probe = keras.Variable(np.zeros(2, "float32"), trainable=False, name=layer.name + _PROBE)
    private.add_state(layer, probe)
    own = layer.call

    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = own(*args, **kwargs)
        first = next(iter(keras.tree.flatten(outputs)), None)
        if private.current_scope() and isinstance(first, tf.Tensor) and first.dtype.is_numeric:
            values = tf.cast(first, tf.float32)
            probe.assign(tf.stack([tf.reduce_mean(values), tf.reduce_mean(tf.abs(values))]))
        return outputs

    vars(layer)["call"] = call


def _nudge(model: keras.Model) -> None:
    """Moves each weight by somewhat more than the model's precision rounds it."""
    halves = any("16" in layer.compute_dtype for layer in private.all_layers(model))
    draws = np.random.default_rng(0)
    for weight in model.trainable_weights:
        factors = 1 + draws.choice([-1, 1], weight.shape) * (2**-9 if halves else 2**-18)
        weight.assign(weight.numpy() * factors)
