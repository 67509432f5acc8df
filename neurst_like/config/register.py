"""Gives gin its names. Every name here is public."""

import functools
import inspect
from types import ModuleType

import gin
import keras

from neurst_like.tasks.digits import digits_data, digits_model
from neurst_like.tasks.supervised import SupervisedTask
from neurst_like.training.trainer import Trainer

_OURS = (Trainer, SupervisedTask, digits_data, digits_model)
_KERAS = {
    "keras.callbacks": keras.callbacks,
    "keras.losses": keras.losses,
    "keras.metrics": keras.metrics,
    "keras.optimizers": keras.optimizers,
    "keras.optimizers.schedules": keras.optimizers.schedules,
}


@functools.cache
def register() -> None:
    for target in _OURS:
        gin.external_configurable(target, module="neurst_like")
    for path, module in _KERAS.items():
        for name, target in _classes(module):
            gin.external_configurable(target, name, module=path)


def _classes(module: ModuleType) -> list[tuple[str, type]]:
    return [(name, item) for name, item in vars(module).items() if inspect.isclass(item)]
