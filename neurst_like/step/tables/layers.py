"""Makes the stock `keras.layers.Embedding` work on rows, with no change to a model's code."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Alone, Backend
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.tables import storage
from neurst_like.step.tracing.lookups import first_cause
from neurst_like.step.tracing.scope import KeyedScope

Embedding: TypeAlias = keras.layers.Embedding


@contextlib.contextmanager
def sharded_embeddings(backend: Backend | None = None) -> Iterator[None]:
    """Splits each `keras.layers.Embedding` that is built or loaded in the block over the replicas.

    So no process ever holds a whole table. Train the model with `shard_embeddings=True`. Every
    rank must build the same layers.

    Args:
        backend: By default, the one that `get_backend` started.
    """
    job = backend or Backend.current or Alone()

    def splitting(stock: Any) -> Any:
        def add_weight(layer: Embedding, *args: Any, **kwargs: Any) -> keras.Variable:
            if kwargs.get("name") != "embeddings" or layer.quantization_mode:
                return stock(layer, *args, **kwargs)
            return storage.made_split(
                lambda initializer: stock(layer, *args, **kwargs | {"initializer": initializer}),
                kwargs["initializer"],
                job,
            )

        return add_weight

    if job.size == 1 or Embedding.add_weight is not keras.Layer.add_weight:  # Or within a block.
        yield
        return
    install()
    with patches.EMBEDDING_ADD_WEIGHT.during(splitting), private.weights_left_on_disk():
        try:
            yield
        except ConfigError as error:
            raise first_cause(error) from None


@functools.cache
def install() -> None:
    """Changes the class, so that subclasses follow. Other tables than ours behave as before."""
    patches.EMBEDDING_CALL.install(_calling_by_rows)
    patches.EMBEDDING_SAVE.install(functools.partial(_by_blocks, storage.save))
    patches.EMBEDDING_LOAD.install(functools.partial(_by_blocks, storage.load))


def _calling_by_rows(stock: Any) -> Any:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(stock)
    def call(layer: Embedding, inputs: Any) -> Any:
        table, scope = private.table_of(layer), private.current_scope()
        look_up: Callable[[tf.Tensor], tf.Tensor]
        if isinstance(scope, KeyedScope) and scope.is_table(table):
            look_up = functools.partial(scope.look_up, table)
        elif split := storage.of(table):
            look_up = lambda ids: split.rows(checked(table, ids))  # noqa: E731
        else:
            return stock(layer, inputs)
        is_ragged = isinstance(inputs, tf.RaggedTensor)
        rows = look_up(tf.cast(inputs.flat_values if is_ragged else inputs, tf.int64))
        rows = keras.ops.cast(rows, layer.compute_dtype)
        return inputs.with_flat_values(rows) if is_ragged else rows

    return call


def _by_blocks(ours: Any, stock: Any) -> Any:
    def method(layer: Embedding, store: Any) -> None:
        table = private.table_of(layer)
        # Only the stock method knows where a subclass's other weights go.
        by_rows = storage.of(table) and len(layer.weights) == 1
        return ours(table, store, "0") if by_rows else stock(layer, store)

    return method


def tables_of(model: keras.Model, left_out: Container[int]) -> list[keras.Variable]:
    """The tables of the Embedding layers that are built, but for those `left_out`, by id."""
    found = set()
    for layer in private.all_layers(model):
        table = private.table_of(layer) if isinstance(layer, keras.layers.Embedding) else None
        if table is not None and id(table) not in left_out:
            whole = {
                "an embeddings_regularizer": table.regularizer,
                "an embeddings_constraint": table.constraint,
                "LoRA": layer.lora_enabled or None,
                "quantised weights": layer.quantization_mode,
            }
            if (what := next((k for k, v in whole.items() if v is not None), None)) is not None:
                raise ConfigError(
                    f"The layer {layer.name} has {what}, which works on the whole table. With "
                    "sparse_updates or shard_embeddings, only the rows that are looked up are at "
                    "hand. Do without it, or turn the option off. An activity_regularizer and an "
                    "optimizer's weight_decay do work on rows."
                )
            found.add(id(table))
    return [weight for weight in model.weights if id(weight) in found]


def in_range(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    return (ids >= 0) & (ids < table.shape[0])


def out_of_range(table: keras.Variable, ids: np.ndarray) -> str | None:
    """What to tell the user, if some id is not a row of the table."""
    wrong = ids[(ids < 0) | (ids >= table.shape[0])]
    return f"The id {wrong[0]} {_is_wrong_for(table)}" if wrong.size else None


def checked(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    """`ids`, unless some are out of range."""
    if tf.executing_eagerly():
        if fault := out_of_range(table, ids.numpy()):
            raise ConfigError(fault)
        return ids
    wrong = tf.boolean_mask(tf.reshape(ids, [-1]), ~tf.reshape(in_range(table, ids), [-1]))
    check = tf.debugging.Assert(tf.size(wrong) == 0, ["The id", wrong[:1], _is_wrong_for(table)])
    with tf.control_dependencies([check]):
        return tf.identity(ids)


def _is_wrong_for(table: keras.Variable) -> str:
    return (
        f"is out of range for {table.path}, whose ids go from 0 to {table.shape[0] - 1}. "
        "Correct the data, or raise the layer's input_dim."
    )
