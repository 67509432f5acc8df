"""A front end turns one way of saying what a step computes into phases, and does nothing else."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import StepPlan
from neurst_like.step.merging.probe import RuleChooser
from neurst_like.step.options import StepOptions
from neurst_like.step.sharding import capacity
from neurst_like.step.sharding.optimizer import sharding_of


class FrontEnd(abc.ABC):
    """There are two: for an `Objective`, and for a model's own `train_step`.

    Attributes:
        optimizers: By name. The only one of a usual model is called "optimizer".
    """

    optimizers: dict[str, keras.Optimizer]

    @property
    @abc.abstractmethod
    def metrics(self) -> Sequence[keras.Metric]:
        """The metrics that it updates."""

    @abc.abstractmethod
    def build(self, examples: Batch, for_training: bool, chooser: RuleChooser) -> None:
        """A collective: runs eagerly on a few examples, to build whatever waits for shapes."""

    @abc.abstractmethod
    def training(self, spec: BatchSpec, sample: Batch, chooser: RuleChooser) -> StepPlan:
        """A collective: one training step on micro-batches like `sample`."""

    @abc.abstractmethod
    def evaluation(self, spec: BatchSpec) -> StepPlan:
        """The scoring of one batch."""

    @abc.abstractmethod
    def replay(self, batch: Batch, key: tf.Tensor) -> list[Any]:
        """Eagerly, changing nothing: the training losses of `batch`, and then its gradients."""

    @abc.abstractmethod
    def logged_names(self, training: bool) -> list[str]:
        """The keys of the logs."""


def build_optimizer(
    optimizer: keras.Optimizer,
    trained: Sequence[keras.Variable],
    parameters: Parameters,
    options: StepOptions,
) -> None:
    """A collective: refuses an optimizer that can't serve, and has `parameters` build any other."""
    if getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps:
        raise ConfigError(
            "An optimizer's gradient_accumulation_steps would average means of unequal "
            "weight. Raise the global batch and set micro_batch_size or update_cycle instead."
        )
    for updater in private.held_by(optimizer) or [optimizer]:
        with private.outside_strategy():
            rate = tf.convert_to_tensor(updater.learning_rate).numpy()
        if not (np.isfinite(rate) & (rate >= 0)).all():
            raise ConfigError(f"The learning rate must be finite and not negative, not {rate}.")
    if sharding_of(optimizer) and not (options.shard_optimizer and parameters.backend.size > 1):
        raise ConfigError(
            "This optimizer's state is split over the replicas, so it needs "
            "shard_optimizer=True. Set that, or compile the model with a new optimizer."
        )
    capacity.require_room(parameters.model, optimizer, trained, parameters.backend, options)
    parameters.build(optimizer, trained)
