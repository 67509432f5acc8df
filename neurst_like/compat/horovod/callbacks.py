"""Horovod's Keras callbacks."""

import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives.replicated import layers
from neurst_like.compat import stock_fit
from neurst_like.compat.horovod import collectives, session
from neurst_like.errors import ConfigError, require_positive
from neurst_like.step.sharding import shards

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(private.CallbackForBoth):
    """Gives every rank `root_rank`'s weights and optimizer state, before the first update.

    Args:
        local_variables: Variables to leave as they are.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local = [] if local_variables is None else tf.nest.flatten(local_variables)

    def register_local_var(self, var: Any) -> None:
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.broadcast_done and session.size() > 1:
            stock_fit.once_built(self.model, session.backend().peers, self._broadcast)

    def _broadcast(self) -> None:
        variables = list(self.model.weights)
        if self.model.optimizer is not None:
            variables += stock_fit.same_optimizer_variables(self.model, session.backend().peers)
        for variable in self._local:
            layers.mark_local(variable)
        local = {id(variable) for variable in [*self._local, *filter(shards.of, variables)]}
        with tf.device(self.device):
            shared = [variable for variable in variables if id(variable) not in local]
            collectives.broadcast_variables(shared, self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(private.CallbackForBoth):
    """Averages each of an epoch's logs over the ranks that have it, and gives it to all.

    List it before the callbacks that read the logs.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        with tf.device(self.device):
            stock_fit.average_logs({} if logs is None else logs, session.backend().peers)


class LearningRateScheduleCallback(private.CallbackForBoth):
    """From `start_epoch` until `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    Args:
        multiplier: A function of the epoch, or a number by which the rate decays each epoch.
        staircase: If False, the rate is set at every batch, and the epoch is a fraction.
        momentum_correction: Whether the velocity of SGD or RMSprop changes with the rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ConfigError("initial_lr is required.")
        require_positive(True, steps_per_epoch=steps_per_epoch)
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch or 0
        self.current_epoch = 0
        self._scale = tf.function(_scale_all, autograph=False)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps") or 0
        if not self.staircase and not self.steps_per_epoch:
            raise ConfigError(
                f"{type(self).__name__} can't tell the length of an epoch. Give steps_per_epoch "
                "to it or to fit()."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self.steps_per_epoch)
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def _set_rate(self, epoch: float) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        old, new = self._rate(), float(self.initial_lr * self.multiplier(epoch))
        optimizer.learning_rate = new
        # Horovod scales the momentum for one batch, but Keras has compiled that number into
        # the step. Scaling the velocity that it multiplies comes to the same.
        if self.momentum_correction and old and (velocities := self._velocities(optimizer)):
            self._scale(velocities, tf.constant(new / old, tf.float64))

    def _velocities(self, optimizer: Any) -> list[tf.Variable]:
        """Only in SGD and RMSprop does the velocity hold the learning rate."""
        holds_rate = {"SGD", "RMSprop"} & {kind.__name__ for kind in type(optimizer).__mro__}
        if not (holds_rate and optimizer.momentum):
            return []
        if isinstance(optimizer, keras.Optimizer):
            slots = [v for v in optimizer.variables if v.name.endswith("_momentum")]
            split = [part for each in filter(None, map(shards.of, slots)) for part in each.local]
            return [*split, *(slot.value for slot in slots if not shards.of(slot))]
        return private.tf_keras_velocities(optimizer)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a line from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self.steps_per_epoch) / warmup_epochs
            return (1 + done * (session.size() - 1)) / session.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and session.rank() == 0:
            print(f"\nEpoch {epoch + 1}: warm-up has ended at a learning rate of {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint, private.CallbackForBoth):
    """A `ModelCheckpoint` that keeps the best model. Give `filepath` here, or set it later."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Keras checks the path's ending here, before a script has had the chance to set it.
        unnamed = ".weights.h5" if save_weights_only else ".keras"
        super().__init__(
            filepath or unnamed, monitor, verbose, True, save_weights_only, mode, save_freq
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ConfigError("BestModelCheckpoint has nowhere to save. Set its filepath.")
        self.filepath = os.fspath(self.filepath)


def _scale_all(variables: list[tf.Variable], factor: tf.Tensor) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))
