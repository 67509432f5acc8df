"""Private names that let an embedding table be read, updated and saved by rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.saving import saving_lib
from tensorflow.python.saved_model import save_context

from neurst_like.private import patches


def table_of(layer: keras.layers.Embedding) -> keras.Variable | None:
    """The layer's own variable, before LoRA or quantisation. None if it has not been built."""
    return getattr(layer, "_embeddings", None)


def replace_storage(variable: keras.Variable, storage: Any) -> None:
    """Puts an object in the place of the TensorFlow variable behind a Keras one."""
    storage._unique_id = variable._value._unique_id  # By which an optimizer knows the variable.
    variable._value = storage


def renew_storage(variable: keras.Variable, value: Any) -> None:
    """Undoes `replace_storage`, with a new TensorFlow variable that holds `value`."""
    variable._initialize(value)


def pass_as(storage: Any, variable: keras.Variable, optimizer: keras.Optimizer) -> None:
    """Makes `optimizer` know `variable` while `storage` is behind it, on any replica."""
    storage._unique_id = optimizer._var_key(variable)


def step_count(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable from which `iterations` and a scheduled learning rate are worked out."""
    return optimizer._iterations


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether a built optimizer applies weight decay to `variable`."""
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable))


@contextlib.contextmanager
def outside_stateless_scope() -> Iterator[None]:
    """Keras builds some layers in a stateless scope, where a new variable gets no storage yet."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def storage_of_any_shape() -> contextlib.AbstractContextManager[None]:
    """In the block, an initializer may give another shape than its variable's.

    Keras 3.16 passes the variable's shape on to TensorFlow, which would refuse that.
    """

    def without_shape(stock: Any) -> Any:
        def initialize(variable: keras.Variable, value: Any) -> None:
            value = value() if callable(value) else value
            shape, variable._shape = variable._shape, None
            try:
                stock(variable, value)
            finally:
                variable._shape = shape

        return initialize

    return patches.VARIABLE_INITIALIZE.during(without_shape)


def is_exporting() -> bool:
    """Whether a SavedModel is being written."""
    return bool(save_context.in_save_context())


def weights_left_on_disk() -> contextlib.AbstractContextManager[None]:
    """In the block, `load_model` doesn't read all of a `.keras` file into memory first."""
    return patches.FITS_IN_MEMORY.during(lambda _: lambda model: False)


def array_on_disk(store: Any, key: str) -> Any:
    """`store[key]` of `load_own_variables`. From an HDF5 file, it is read only as it is sliced."""
    if type(store) is saving_lib.H5IOStore:
        dataset = saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)
        if "dtype" not in dataset.attrs:  # Keras marks bfloat16 so, which HDF5 lacks.
            return dataset
    return store[key]


def new_array_on_disk(store: Any, key: str, shape: tuple[int, ...], dtype: str) -> Any:
    """An empty `store[key]` of `save_own_variables`, to fill by slices. None if it has no such."""
    if type(store) is not saving_lib.H5IOStore or dtype == "bfloat16":
        return None
    store[key] = keras.ops.zeros(())  # This makes the group.
    del store[key]
    return store._h5_entry_group.create_dataset(key, shape, dtype)
