"""What makes two ranks, or a run and its resumption, the same run.

A fact's key is the phrase that a refusal shows. Checkpoints hold these keys and values, so a
change to how a value is worked out would refuse every earlier checkpoint.
"""

import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints.state import SOLE_OPTIMIZER, Optimizers, by_name
from neurst_like.errors import ConfigError
from neurst_like.redaction import holds_secret
from neurst_like.step.sharding.shards import whole_shape

Facts = Mapping[str, Any]

SPARSE_UPDATES = "value of sparse_updates (which shard_embeddings turns on)"
IMPLIED: Facts = {SPARSE_UPDATES: False}
"""What holds for a checkpoint that was written before these facts were recorded."""

# The last two are an inner model's, and hold the names of layers.
_NOT_ARCHITECTURE = ("name", "seed", "dtype", "input_layers", "output_layers")
_VECTOR_UNITS = ("avx", "fma", "amx", "f16c", "asimd", "sve", "bf16", "i8mm")


def of_model(model: keras.Model) -> dict[str, Any]:
    """Shapes, dtypes and plain layer settings. Not names, which Keras numbers as it goes."""
    facts: dict[str, Any] = {"model's number of weights": len(model.weights)}
    for index, weight in enumerate(model.weights):
        facts[f"shape of the model's weight {index}"] = f"{whole_shape(weight)} {weight.dtype}"
    layers = _listed_layers(model)
    facts["model's number of layers"] = len(layers)
    for index, layer in enumerate(layers):
        kind = type(layer).__name__
        facts[f"type of the model's layer {index}"] = kind
        try:
            config = layer.get_config()
        except NotImplementedError:
            continue
        adapted = ("vocabulary_size", "bin_boundaries" if config.get("num_bins") else "")
        for key, value in config.items():
            if holds_secret(value, key):  # It is not stored, and a new password is no new model.
                continue
            if key not in (*_NOT_ARCHITECTURE, *adapted) and _is_plain(value):
                text = repr(list(value) if isinstance(value, list | tuple) else value)
                facts[f"{key} of the model's layer {index} ({kind})"] = text
    return facts


def of_optimizer(optimizers: Optimizers) -> dict[str, Any]:
    """The kind of each optimizer, and the size of its state."""
    facts: dict[str, Any] = {}
    for name, optimizer in by_name(optimizers).items():
        inner, slots = getattr(optimizer, "inner_optimizer", optimizer), optimizer.variables
        values = sum(math.prod(whole_shape(slot)) for slot in slots)
        whose = "" if name == SOLE_OPTIMIZER else f" by the {name}"
        facts |= {
            name: type(inner).__name__,
            f"use of a dynamic loss scale{whose}": inner is not optimizer,
            f"size of the {name}'s state (a schedule, momentum or a frozen weight changes it)": (
                f"{len(slots)} variables of {values} values"
            ),
        }
    return facts


def learning_rates(optimizers: Optimizers) -> dict[str, float | None]:
    """Each optimizer's rate as it is now, or None where it follows a schedule."""
    rates = {name: getattr(o, "learning_rate", None) for name, o in by_name(optimizers).items()}
    return {
        name: float(rate.numpy()) if isinstance(rate, keras.Variable) else None
        for name, rate in rates.items()
    }


def conditions(uses_xla: bool) -> dict[str, Any]:
    """What must stay the same for exact mode to give the same bits."""
    gpus = [
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    return {
        "hardware": gpus[0] if gpus else _processor(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "threads_per_op": threads or len(os.sched_getaffinity(0)),
        "xla": uses_xla,
        "TF_ENABLE_ONEDNN_OPTS": str(int(private.uses_onednn())),
    }


def differences(first: Facts, second: Facts, first_is: str, second_is: str) -> list[str]:
    """Compares the facts that both have: a later Keras may add settings to a layer."""
    return [
        f"the {key} is {_brief(first[key])} {first_is} and {_brief(second[key])} {second_is}"
        for key in first
        if key in second and first[key] != second[key]
    ]


def between_ranks(backend: Backend, facts: Facts) -> list[str]:
    """A collective: how the first rank that differs from the chief does so."""
    chief, *others = backend.peers.all_gather_object(facts)
    for rank, theirs in enumerate(others, 1):
        keys = dict.fromkeys([*chief, *theirs], "not set")
        if found := differences(keys | chief, keys | theirs, "on rank 0", f"on rank {rank}"):
            return found
    return []


def require_same_on_all_ranks(backend: Backend, facts: Facts) -> None:
    if found := between_ranks(backend, facts):
        raise ConfigError(
            f"The ranks were not given the same run: {'; '.join(found[:3])}. Give every rank the "
            "same config, code and data, and seed whatever is random in them."
        )


def _listed_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layers of `model` and of the models in it. Not those inside a custom layer."""
    children = getattr(model, "layers", ())
    return [layer for child in children for layer in (child, *_listed_layers(child))]


def _is_plain(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return len(parts) <= 8 and all(type(p) in (bool, int, float, str, type(None)) for p in parts)


def _brief(value: Any) -> str:
    """Shortens a SHA-256."""
    text = str(value)
    return f"{text[:12]}..." if len(text) == 64 and text.isalnum() else text


def _processor() -> str:
    """The maker and the vector instructions, which are what picks TensorFlow's kernels."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    units = sorted(flag for flag in flags if flag.startswith(_VECTOR_UNITS))
    maker = fields.get("vendor_id", fields.get("CPU implementer", ""))
    return " ".join([platform.machine(), maker, *units])
