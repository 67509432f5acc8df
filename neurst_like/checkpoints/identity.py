"""What makes two ranks, or a run and its resumption, the same run.

A fact has a key such as `model/layers/3/config/units`, and only keys that both sides have are
compared. Checkpoints hold keys and values, so a value that is worked out in a new way needs a new
key, or every earlier checkpoint would be refused.
"""

import contextlib
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints.configs import config_of, flat, name_of
from neurst_like.checkpoints.state import Optimizers, by_name
from neurst_like.cluster import processor
from neurst_like.errors import ConfigError
from neurst_like.step.sharding.shards import whole_shape

Facts = Mapping[str, Any]

# A graph's hash is `graphs/<its conditions>/<how weights are matched>/<part>`.
GRAPHS, BY_NAME, IN_ORDER = "graphs/", "/by_name/", "/in_order/"

# How a message names a fact. The first pattern that fits its key is used.
_PHRASES = {
    r"micro_batch_size": "micro-batch size",
    r"sparse_updates": "value of sparse_updates (which shard_embeddings turns on)",
    r"lora_alpha": "alpha of LoRA",
    r"model/(weights|layers)": r"model's number of \1",
    r"model/outputs": "model's output",
    r"model/weights/(\d+)/(.+)": r"\2 of the model's weight \1",
    r"model/layers/(\d+)/(?:config/)?(.+)": r"\2 of the model's layer \1",
    r"optimizers/([^/]+)/type": r"\1",
    r"optimizers/([^/]+)/loss_scale": r"\1's use of a dynamic loss scale",
    r"optimizers/([^/]+)/(.+)": r"\1's \2",
    r"callbacks/([^/]+)\.\d+/(.+)": r"\2 of \1",
    r"metrics": "list of metrics",
    r"callbacks": "list of callbacks",
    r"loss/class_weight": "class_weight",
    r"loss/(.+)": r"loss's \1",
    rf"{GRAPHS}.*/model": "hash of the model's wiring and code",
    rf"{GRAPHS}.*/loss": "hash of the loss and the regularizers",
    rf"{GRAPHS}.*/train_step": "hash of what the model's train_step computes",
}
_SAMPLED_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000, 1_000_000)


def of_model(model: keras.Model) -> dict[str, Any]:
    """Shapes, dtypes, layers' settings and wiring. Not names, which Keras numbers as it goes."""
    facts: dict[str, Any] = {"model/weights": len(model.weights)}
    for index, weight in enumerate(model.weights):
        facts[f"model/weights/{index}/shape"] = f"{whole_shape(weight)} {weight.dtype}"
    layers = _listed_layers(model)
    facts["model/layers"] = len(layers)
    for index, layer in enumerate(layers):
        facts[f"model/layers/{index}/type"] = type(layer).__name__
        config = config_of(layer)
        # What `adapt` has found is state, which a resume restores.
        config.pop("vocabulary_size", None)
        if config.get("num_bins"):
            config.pop("bin_boundaries", None)
        facts |= flat({"activity_regularizer": None} | config, f"model/layers/{index}/config/")
    for index, weight in enumerate(model.weights):  # Those in a custom layer have no config.
        facts |= flat({"regularizer": weight.regularizer}, f"model/weights/{index}/")
    return facts | _wiring(model, layers)


def of_loss(loss: Any, loss_weights: Any = None) -> dict[str, Any]:
    """The names and settings of whatever `compile` takes as `loss` and `loss_weights`."""
    parts = [part for part in keras.tree.flatten(loss) if part is not None]
    if not parts:
        return {}
    weights = [weight for weight in keras.tree.flatten(loss_weights) if weight is not None]
    facts = {"loss": ", ".join(map(_name_of_loss, parts)), "loss/weights": repr(weights)}
    for index, part in enumerate(parts):
        config = {key: value for key, value in config_of(part).items() if key != "fn"}
        facts |= flat(config, f"loss/{index}." if index else "loss/")
    return facts


def of_optimizer(optimizers: Optimizers) -> dict[str, Any]:
    """The kind of each optimizer, which its saved state belongs to."""
    facts: dict[str, Any] = {}
    for name, optimizer in with_held(optimizers).items():
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        facts[f"optimizers/{name}/type"] = type(inner).__name__
        facts[f"optimizers/{name}/loss_scale"] = inner is not optimizer
    return facts


def optimizer_settings(optimizers: Optimizers) -> dict[str, Any]:
    """Each optimizer's settings and schedule. A constant rate is in `learning_rates` instead."""
    facts: dict[str, Any] = {}
    for name, optimizer in with_held(optimizers).items():
        if not private.held_by(optimizer):
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            config = config_of(inner) | {"learning_rate": _schedule(private.configured_rate(inner))}
            config["exclude_from_weight_decay"] = private.weight_decay_pattern(inner)
            facts |= flat(config, f"optimizers/{name}/")
    return facts


def with_held(optimizers: Optimizers) -> dict[str, keras.Optimizer]:
    """By name, with those that a `MultiOptimizer` holds as `optimizer_0` and so on."""
    found = dict(by_name(optimizers))
    for name, optimizer in by_name(optimizers).items():
        found |= {f"{name}_{i}": held for i, held in enumerate(private.held_by(optimizer))}
    return found


def learning_rates(optimizers: Optimizers) -> dict[str, float | None]:
    """Each optimizer's rate as it is now, or None where it follows a schedule."""
    rates = {name: getattr(o, "learning_rate", None) for name, o in with_held(optimizers).items()}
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
        "hardware": gpus[0] if gpus else processor.description(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "threads_per_op": threads or len(os.sched_getaffinity(0)),
        "xla": uses_xla,
        "TF_ENABLE_ONEDNN_OPTS": str(int(private.uses_onednn())),
    }


def differences(first: Facts, second: Facts, first_is: str, second_is: str) -> list[str]:
    """Compares the facts that both have: a later Keras may add settings to a layer."""
    return [
        f"the {_phrase(key, first)} is {_brief(first[key])} {first_is} and "
        f"{_brief(second[key])} {second_is}"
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


def _wiring(model: keras.Model, layers: list[keras.Layer]) -> dict[str, str]:
    """For functional models: which layers each layer is called on."""
    numbers = {id(layer): index for index, layer in enumerate(layers)}

    def text(calls: list[list[keras.Layer]]) -> str:
        sources = ([numbers.get(id(layer)) for layer in call] for call in calls)
        return " and ".join(sorted(f"from layers {each}" for each in sources))

    facts = {}
    for owner in (model, *layers):
        for layer, calls in private.wiring(owner):
            if layer is model:
                facts["model/outputs"] = text(calls)
            elif id(layer) in numbers:
                what = "output" if layer is owner else "input"
                facts[f"model/layers/{numbers[id(layer)]}/{what}"] = text(calls)
    return facts


def _name_of_loss(loss: Any) -> str:
    """That of the function which it names or wraps, so that "mse" is `MeanSquaredError()`."""
    if isinstance(loss, str) and loss.lower() not in ("crossentropy", "ce"):  # Those need shapes.
        loss = keras.losses.get(loss)
    wrapped = vars(loss).values() if isinstance(loss, keras.Loss) else ()
    return name_of(next(filter(inspect.isfunction, wrapped), loss))


def _schedule(rate: Any) -> Any:
    """As Keras would serialise it. A class of the user's own is also known by a few values."""
    if isinstance(rate, keras.Variable):
        return "a number"
    config = config_of(rate)
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    if is_schedule and type(rate).__module__.partition(".")[0] not in ("keras", "neurst_like"):
        with contextlib.suppress(IndexError, tf.errors.InvalidArgumentError):  # Past its end.
            values = (rate(tf.constant(step, tf.int64)) for step in _SAMPLED_STEPS)
            config["values"] = [float(f"{float(value):.4g}") for value in values]
    return {"class_name": name_of(rate), "config": config}


def _phrase(key: str, facts: Facts) -> str:
    if key.startswith("data/"):
        return key.removeprefix("data/").replace("_", " ")
    layer = re.match(r"model/layers/\d+/(?!type)", key)
    kind = f" ({facts[f'{layer[0]}type']})" if layer else ""
    for pattern, phrase in _PHRASES.items():
        if match := re.fullmatch(pattern, key):
            return match.expand(phrase) + kind
    return key


def _brief(value: Any) -> str:
    """Shortens a SHA-256."""
    text = str(value)
    return f"{text[:12]}..." if len(text) == 64 and text.isalnum() else text
