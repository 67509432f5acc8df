"""Gives gin its names. Every name here is public."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import keras

from neurst_like import readers, tracking
from neurst_like.data.service import DataService
from neurst_like.errors import ConfigError, require_positive
from neurst_like.run_folder.weights import WarmStart
from neurst_like.step.reducers.compression import PowerSGD, SixteenBits
from neurst_like.step.reducers.local_steps import LocalSteps
from neurst_like.step.transforms.lora import LoRA
from neurst_like.step.transforms.pruning import Pruning
from neurst_like.tasks import catalogue
from neurst_like.tasks.digits import digits_data, digits_model
from neurst_like.tasks.keras_task import KerasTask
from neurst_like.tasks.supervised import SupervisedTask
from neurst_like.training.monitors import KeepBest, StopAtTarget
from neurst_like.training.schedules import InverseSquareRoot, WarmUp
from neurst_like.training.trainer import Trainer


def scaled_rate(rate: float, per_examples: int) -> float:
    """`rate` for a global batch of `per_examples`, scaled linearly to the configured one."""
    require_positive(False, rate=rate, per_examples=per_examples)
    bound = gin.get_bindings("neurst_like.Trainer", resolve_references=False)
    # Gin evaluates a macro when it is copied.
    if copy.deepcopy(bound.get("micro_batch_tokens")):
        raise ConfigError("scaled_rate needs a batch of examples, not Trainer.micro_batch_tokens.")
    batch = copy.deepcopy(bound.get("global_batch_size", Trainer.global_batch_size))
    return float(rate * batch / per_examples)


_OURS: tuple[Callable[..., Any], ...] = (
    *(Trainer, SupervisedTask, KerasTask, DataService, digits_data, digits_model),
    *(WarmUp, InverseSquareRoot, scaled_rate, StopAtTarget, KeepBest, WarmStart, Pruning),
    *(SixteenBits, PowerSGD, LocalSteps, LoRA),
    *catalogue.GIN_NAMES,
    *tracking.GIN_NAMES,
    *(item for name in readers.__all__ if inspect.isfunction(item := getattr(readers, name))),
)
_KERAS = {
    "keras.callbacks": keras.callbacks,
    "keras.losses": keras.losses,
    "keras.metrics": keras.metrics,
    "keras.optimizers": keras.optimizers,
    "keras.optimizers.schedules": keras.optimizers.schedules,
}


def names() -> dict[str, Callable[..., Any]]:
    """Ours by their short names, and Keras's by their full ones."""
    found: dict[str, Callable[..., Any]] = {target.__name__: target for target in _OURS}
    for path, module in _KERAS.items():
        found |= {f"{path}.{n}": item for n, item in vars(module).items() if inspect.isclass(item)}
    return found


@functools.cache
def register() -> None:
    for full_name, target in names().items():
        module, _, name = full_name.rpartition(".")
        gin.external_configurable(target, name, module=module or "neurst_like")
