"""Facts that change when the code of a model or of its loss does, for a resume to compare.

The forward pass and the loss are traced by themselves, on a batch of one fixed size and with the
weights as arguments. So the graph is the same for every backend and replica count.
"""

import contextlib
import hashlib
import importlib.metadata
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.task import Objective
from neurst_like.checkpoints import identity, layer_state, names
from neurst_like.checkpoints.graphs import GraphHasher
from neurst_like.data.feed import BatchSpec
from neurst_like.step.graphs import xla
from neurst_like.step.learner import Learner

_ROWS = 7
_PACKAGES = ("neurst-like", "tensorflow", "keras", "keras-hub")

_Parts = dict[str, list[tf.Tensor]]


def graph_facts(learner: Learner, objective: Objective | None, spec: BatchSpec) -> dict[str, str]:
    """Hashes of the `model` and the `loss`, or with no `objective`, of the model's `train_step`.

    Their keys name all else that a graph follows, such as versions, so that only like are compared.
    A model that can't be traced, as under `run_eagerly`, has none.
    """
    if learner.options.run_eagerly or tf.config.functions_run_eagerly():
        return {}
    model = learner.model
    parts: _Parts = {}
    batch = [tf.TensorSpec([_ROWS, *leaf.shape[1:]], leaf.dtype) for leaf in spec.leaves]
    seed = keras.random.SeedGenerator(0)

    def compute(weights: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor]) -> None:
        mapping = list(zip(model.weights, weights, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as scope, _whole_tables(learner):
            if objective is None:
                parts.update(_of_own_step(learner, spec.nest(arrays)))
            else:
                parts.update(_of_objective(model, objective, spec.nest(arrays), seed, scope))

    weights = [tf.TensorSpec(weight.shape, weight.dtype) for weight in model.weights]
    if (function := _traced(compute, weights, batch)) is None:
        return {}
    adapted = [layer.name for layer in _adapted_layers(model)]
    prefix, facts = f"{identity.GRAPHS}{_conditions(learner, batch)}", {}
    # A resume matches weights by name, or in order if they have been renamed.
    weight_names = names.of_weights([weight.path for weight in model.weights], model)
    for matching, labels in ((identity.BY_NAME, weight_names), (identity.IN_ORDER, [])):
        hasher = GraphHasher(function, labels, adapted)
        for name, tensors in parts.items():
            given = parts["model"] if name == "loss" else []
            facts[f"{prefix}{matching}{name}"] = hasher.of(tensors, given)
    return facts


def _of_objective(
    model: keras.Model, objective: Objective, batch: Any, seed: Any, scope: keras.StatelessScope
) -> _Parts:
    x, y, weight = objective.prepare(batch, seed, True)
    prediction = model(x, training=True)
    penalties = [w.regularizer(w.value) for w in model.trainable_weights if w.regularizer]
    loss = [objective.loss(y, prediction, weight), *scope.losses, *penalties]
    return {"model": _tensors(prediction), "loss": _tensors(loss)}


def _of_own_step(learner: Learner, batch: Any) -> _Parts:
    """What the step gives its optimizers. Their own arithmetic may change, so it is left out."""
    applied = []

    def gradient(tape: tf.GradientTape, target: Any, sources: Any, *_: Any, **__: Any) -> Any:
        # It only has to depend on what is differentiated, and with respect to what.
        total = sum(tf.reduce_sum(tf.cast(part, tf.float32)) for part in _tensors(target))
        return tf.nest.map_structure(lambda x: x * tf.cast(total, x.dtype), sources)

    def apply(gradients: Any, trainable_variables: Any = None) -> None:
        applied.append(list(gradients))

    with contextlib.ExitStack() as stack:
        stack.enter_context(private.replaced(tf.GradientTape, "gradient", gradient))
        for optimizer in learner.optimizers.values():
            stack.enter_context(private.replaced(optimizer, "apply", apply))
            stack.enter_context(private.replaced(optimizer, "scale_loss", lambda loss: loss))
        learner.model.train_step(batch)
    return {"train_step": _tensors(applied)}


def _traced(function: Callable[..., None], *signature: Any) -> Any:
    """None if it can't be traced. The user's own `tf.function`s are inlined, and cache nothing."""
    quiet = warnings.catch_warnings(action="ignore")
    with private.outside_strategy(), quiet, xla.inlining_functions():
        for autograph in (False, True):  # AutoGraph is slow, and few models need it.
            # The step has accepted this code, so no error here should end the run.
            with contextlib.suppress(Exception):
                return tf.function(function, autograph=autograph).get_concrete_function(*signature)
    return None


@contextlib.contextmanager
def _whole_tables(learner: Learner) -> Iterator[None]:
    """Under `sparse_updates`, looks rows up as if no table were split over the replicas."""
    with contextlib.ExitStack() as stack:
        for layer in private.all_layers(learner.model) if learner.options.sparse_updates else ():
            if isinstance(layer, keras.layers.Embedding):

                def call(inputs: Any, layer: Any = layer) -> Any:
                    rows = tf.gather(layer.weights[0].value, tf.cast(inputs, tf.int64))
                    return tf.cast(rows, layer.compute_dtype)

                stack.enter_context(private.replaced(layer, "call", call))
        yield


def _adapted_layers(model: keras.Model) -> list[keras.Layer]:
    """Those with state of their own. One that only has weights and no constants doesn't count."""
    return [
        layer
        for layer in layer_state.holders(model).values()
        if not layer.trainable_weights or layer_state.entries_of(layer)
    ]


def _tensors(value: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(value, expand_composites=True)
    return [tf.convert_to_tensor(leaf) for leaf in leaves if leaf is not None]


def _conditions(learner: Learner, batch: Sequence[tf.TensorSpec]) -> str:
    versions = [tf.__version__, keras.__version__, sys.version_info[:2]]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    policies = sorted({layer.dtype_policy.name for layer in private.all_layers(learner.model)})
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    shapes = [(spec.shape.as_list(), spec.dtype.name) for spec in batch]
    return hashlib.sha256(repr((versions, policies, has_gpu, shapes)).encode()).hexdigest()[:12]
