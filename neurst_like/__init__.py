"""Train one Keras 3 model on any backend, with the same result.

Only the names in `__all__` are public. Each is imported on first use, so that the launcher and
`--help` start without TensorFlow.
"""

import importlib
from typing import Any

_HOMES = {
    "Backend": "contracts.backend",
    "ConfigError": "errors",
    "DataService": "training.data_service",
    "Engine": "contracts.engine",
    "GradAccumModel": "training.model",
    "InverseSquareRoot": "training.schedules",
    "KeepBest": "training.monitors",
    "LocalSteps": "training.local_steps",
    "PowerSGD": "training.compression",
    "Pruning": "training.pruning",
    "Result": "training.outputs",
    "Service": "contracts.engine",
    "SixteenBits": "training.compression",
    "Source": "data.source",
    "StopAtTarget": "training.monitors",
    "SupervisedTask": "tasks.supervised",
    "Task": "contracts.task",
    "Topology": "cluster.topology",
    "Trainer": "training.trainer",
    "TrainingError": "errors",
    "WarmStart": "training.weights",
    "WarmUp": "training.schedules",
    "get_backend": "backends.registry",
    "train_on": "pools.commands",
}

__all__ = [
    "Backend",
    "ConfigError",
    "DataService",
    "Engine",
    "GradAccumModel",
    "InverseSquareRoot",
    "KeepBest",
    "LocalSteps",
    "PowerSGD",
    "Pruning",
    "Result",
    "Service",
    "SixteenBits",
    "Source",
    "StopAtTarget",
    "SupervisedTask",
    "Task",
    "Topology",
    "Trainer",
    "TrainingError",
    "WarmStart",
    "WarmUp",
    "get_backend",
    "train_on",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
