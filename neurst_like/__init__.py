"""Train one Keras 3 model on any backend, with the same result.

Only the names in `__all__` are public. Each is imported on first use, so that the launcher and
`--help` start without TensorFlow.
"""

import importlib
from typing import Any

_HOMES = {
    "Backend": "api.backend",
    "ConfigError": "errors",
    "DataService": "data.service",
    "Engine": "api.engine",
    "GradAccumModel": "compat.keras_fit.model",
    "InverseSquareRoot": "training.schedules",
    "KeepBest": "training.monitors",
    "KerasTask": "tasks.keras_task",
    "LoRA": "step.transforms.lora",
    "LocalSteps": "step.reducers.local_steps",
    "PowerSGD": "step.reducers.compression",
    "Pruning": "step.transforms.pruning",
    "Result": "run_folder.outputs",
    "Service": "api.engine",
    "SixteenBits": "step.reducers.compression",
    "Source": "api.source",
    "StopAtTarget": "training.monitors",
    "SupervisedTask": "tasks.supervised",
    "Task": "api.task",
    "Topology": "cluster.topology",
    "Trainer": "training.trainer",
    "TrainingError": "errors",
    "WarmStart": "run_folder.weights",
    "WarmUp": "training.schedules",
    "from_preset": "tasks.pretrained.presets",
    "get_backend": "backends.registry",
    "load_adapter": "run_folder.weights",
    "save_adapter": "run_folder.adapter",
    "sharded_embeddings": "step.tables.layers",
    "spawn": "launch.spawn.caller",
    "train_on": "launch.pools.commands",
}

__all__ = [
    "Backend",
    "ConfigError",
    "DataService",
    "Engine",
    "GradAccumModel",
    "InverseSquareRoot",
    "KeepBest",
    "KerasTask",
    "LoRA",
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
    "from_preset",
    "get_backend",
    "load_adapter",
    "save_adapter",
    "sharded_embeddings",
    "spawn",
    "train_on",
]


def __dir__() -> list[str]:
    """What tab completion offers."""
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("neurst-like")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
