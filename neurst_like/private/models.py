"""Private names of Keras's variables, losses and metrics."""

import contextlib
import functools
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import masking, stateless_scope
from keras.src.layers.convolutional import base_conv
from keras.src.saving import saving_lib
from keras.src.trainers import compile_utils
from tensorflow.python.framework import config, random_seed
from tensorflow.python.ops import (
    array_grad,
    cond_v2,
    gen_candidate_sampling_ops,
    gen_image_ops,
    gen_random_ops,
    gen_stateless_random_ops,
    gen_stateless_random_ops_v2,
    while_v2,
)
from tensorflow.python.util import _pywrap_util_port


def keras_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    """The mask that a layer or a loss attached to its output."""
    return masking.get_keras_mask(tensor)


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether `variable` is the state of a `keras.random.SeedGenerator`."""
    return bool(variable.name == "seed_generator_state")


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and every layer inside it, those that a custom layer holds included."""
    return list(layer._flatten_layers())


def add_state(layer: keras.Layer, variable: keras.Variable) -> None:
    """Makes `variable` a weight of `layer` that is not trained, though the layer may be built."""
    layer._non_trainable_variables.append(variable)


def wiring(model: keras.Layer) -> list[tuple[keras.Layer, list[list[keras.Layer]]]]:
    """For each layer of a functional model, and each call of it, the layers that feed that call.

    Plain operations between layers are looked through. The model itself stands for its outputs.
    """
    if not isinstance(model, keras.Function):
        return []
    sources: dict[int, list[keras.Layer]] = {}  # By the id of a tensor.
    calls: dict[keras.Layer, list[list[keras.Layer]]] = {}

    def feeding(tensors: Sequence[Any]) -> list[keras.Layer]:
        return list(dict.fromkeys(x for tensor in tensors for x in sources.get(id(tensor), ())))

    for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            found = feeding(node.input_tensors)
            if isinstance(node.operation, keras.Layer):
                calls.setdefault(node.operation, []).append(found)
                found = [node.operation]
            sources.update(dict.fromkeys(map(id, node.outputs), found))
    return [*calls.items(), (model, [feeding(model.outputs)])]


def given_loss(loss: keras.Loss) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` that a compiled loss was made from. Any other is itself."""
    if isinstance(loss, compile_utils.CompileLoss):
        return loss._user_loss, loss._user_loss_weights
    return loss, None


def saves_more(layer: keras.Layer) -> bool:
    """Whether Keras's saving and loading do more for `layer` than copy its weights."""
    return hasattr(layer, "save_assets") or _has_own_store(layer.__class__)


@functools.cache
def _has_own_store(kind: type) -> bool:
    # These override the methods only for LoRA and quantization, which are all in the weights.
    stock = [keras.Layer, base_conv.BaseConv]
    stock += [keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding]
    methods = ("save_own_variables", "load_own_variables")
    owners = [next(c for c in kind.__mro__ if name in vars(c)) for name in methods]
    return any(owner not in stock for owner in owners)


def load_assets(model: keras.Model, path: os.PathLike[str]) -> None:
    """Loads a `.keras` file's assets, such as vocabularies, which `load_weights` leaves out."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        if assets := [name for name in archive.namelist() if name.startswith("assets/")]:
            archive.extractall(folder, assets)
            store = saving_lib.DiskIOStore(os.path.join(folder, "assets"), mode="r")
            saving_lib._load_state(model, None, store, "", visited_saveables=set())


def layer_metrics(model: keras.Model, compiled_too: bool = False) -> list[keras.Metric]:
    """The metrics that a model and its layers keep, and perhaps those that `compile` made."""
    layers = all_layers(model)
    names = ("_loss_tracker", "_compile_metrics")
    compiled = [m for layer in layers for name in names if (m := getattr(layer, name, None))]
    compiled += [
        m for layer in layers for m in getattr(getattr(layer, "_compile_loss", None), "metrics", ())
    ]
    own = [m for layer in layers for m in layer._metrics if not any(m is c for c in compiled)]
    return list({id(metric): metric for metric in own + compiled * compiled_too}.values())


def with_mask_of(source: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, with any mask that `source` has."""
    masking.set_keras_mask(tensor, masking.get_keras_mask(source))
    return tensor


def watches_all_variables(tape: tf.GradientTape) -> bool:
    return bool(tape._watch_accessed_variables)


def is_recording(tape: tf.GradientTape) -> bool:
    return bool(tape._recording)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Makes an op of a graph that is still being traced read `tensor` as its input `index`."""
    op._update_input(index, tensor)


def current_scope() -> keras.StatelessScope | None:
    """The stateless scope that this thread is in."""
    return stateless_scope.get_stateless_scope()


def tensorflow_function(name: str) -> tuple[Any, str]:
    """The module and the name through which TensorFlow makes a branch, a draw or the like."""
    places = {"cond": (cond_v2, "cond_v2"), "while_loop": (while_v2, "while_loop")}
    modules = [random_seed, array_grad, gen_stateless_random_ops_v2, gen_stateless_random_ops]
    modules += [gen_candidate_sampling_ops, gen_image_ops]
    owner = next((module for module in modules if hasattr(module, name)), gen_random_ops)
    return places.get(name, (owner, name))


def ops_are_deterministic() -> bool:
    """Whether `enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def mark_higher_is_better(metric: keras.Metric) -> None:
    """Tells callbacks with `mode='auto'` which way `metric` improves."""
    metric._direction = "up"


def storage(variable: keras.Variable) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable._value


@contextlib.contextmanager
def stored_in(variables: Sequence[keras.Variable], copies: Sequence[tf.Variable]) -> Iterator[None]:
    """Makes Keras variables read and write one replica's copies."""
    originals = [variable._value for variable in variables]
    try:
        for variable, copy in zip(variables, copies, strict=True):
            variable._value = copy
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable._value = original


def uses_onednn() -> bool:
    """Whether oneDNN's CPU kernels are on, by TF_ENABLE_ONEDNN_OPTS or by default."""
    return bool(_pywrap_util_port.IsMklEnabled())


def compiled_metrics(metrics: Any, weighted: Any, output_names: Any) -> keras.Metric:
    """One metric that matches `compile`'s metrics to a model's outputs, and names them."""
    return compile_utils.CompileMetrics(metrics, weighted, output_names=output_names)


def compiled_loss(loss: Any, loss_weights: Any, output_names: Any) -> keras.Loss:
    """One loss that matches `compile`'s losses to a model's outputs, and adds them up."""
    return compile_utils.CompileLoss(loss, loss_weights, output_names=output_names)


def has_own_moments(layer: keras.Layer) -> bool:
    """Whether a subclass of batch norm computes its statistics in another way."""
    return type(layer)._moments is not keras.layers.BatchNormalization._moments


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block."""
    own = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:  # It was its class's.
            delattr(owner, name)
