"""LoRA's factors as two matrices, for an `EinsumDense` whose output has several axes.

Keras factors a kernel at its last axis. Attention's kernel is `(inputs, heads, size)`, so each head
gets a first factor of its own, and the update's rank is `heads` times the one asked for. Here the
factors are `(inputs, rank)` and `(rank, heads * size)`. They keep Keras's names, and Keras still
merges them into the kernel as it saves, so the file opens without this package.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from neurst_like.private import patches


def kernel_shape(layer: keras.Layer) -> tuple[int, ...]:
    """That of an `EinsumDense`'s kernel, as it is before any packing into four bits."""
    if hasattr(layer, "kernel_shape"):  # From Keras 3.16.
        return tuple(layer.kernel_shape)
    packed = layer.quantization_mode == "int4"
    return tuple(layer.original_kernel_shape if packed else layer._kernel.shape)


def kernel_axes(layer: keras.Layer) -> tuple[list[int], list[int]]:
    """The axes of an `EinsumDense`'s kernel that its input has too, and the others."""
    given, kernel = layer.equation.replace(" ", "").partition("->")[0].split(",")
    inputs = [axis for axis, letter in enumerate(kernel) if letter in given]
    return inputs, [axis for axis in range(len(kernel)) if axis not in inputs]


def has_matrix_factors(layer: keras.Layer) -> bool:
    """Whether `layer` has factors in this module's form, which have fewer axes than Keras's."""
    is_adapted = isinstance(layer, keras.layers.EinsumDense) and layer.lora_enabled
    return is_adapted and len(layer.lora_kernel_a.shape) < len(kernel_shape(layer))


def use_matrix_factors(layer: keras.Layer, initializer: keras.Initializer) -> None:
    """Replaces the factors that `enable_lora` has made, where those exceed their rank."""
    if not isinstance(layer, keras.layers.EinsumDense):
        return
    shape, (inputs, outputs) = kernel_shape(layer), kernel_axes(layer)
    if len(shape) > 2 and outputs not in ([], [len(shape) - 1]):
        _patch_einsum_dense()
        rows, columns = (math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs))
        _replace_factors(layer, (rows,), columns, initializer)


def use_per_head_factors(layer: keras.Layer) -> None:
    """Gives `layer` new factors as `enable_lora` makes them."""
    *rows, columns = kernel_shape(layer)
    _replace_factors(layer, tuple(rows), columns, "he_uniform")


def _replace_factors(layer: keras.Layer, rows: tuple[int, ...], columns: int, first: Any) -> None:
    rank = layer.lora_rank
    factors = {"lora_kernel_a": ((*rows, rank), first), "lora_kernel_b": ((rank, columns), "zeros")}
    layer._tracker.unlock()
    for name, (shape, initializer) in factors.items():
        layer._untrack_variable(old := getattr(layer, name))
        new = layer.add_weight(
            shape, initializer, old.dtype, regularizer=old.regularizer, name=name
        )
        setattr(layer, name, new)
        new.trainable = old.trainable
    layer._tracker.lock()


def _product(layer: keras.Layer) -> Any:
    """The factors' product, in the shape of the kernel."""
    shape, (inputs, outputs) = kernel_shape(layer), kernel_axes(layer)
    matrix = ops.matmul(layer.lora_kernel_a, layer.lora_kernel_b)
    product = ops.reshape(matrix, [shape[axis] for axis in inputs + outputs])
    order = np.argsort(inputs + outputs).tolist()
    return product if order == sorted(order) else ops.transpose(product, order)


@contextlib.contextmanager
def _readable_if_quantized(layer: keras.Layer) -> Iterator[None]:
    """Keras's quantised code multiplies the factors itself. It gets their product and identity."""
    own = {}
    if layer.quantization_mode and has_matrix_factors(layer):
        own = {name: getattr(layer, name) for name in ("lora_kernel_a", "lora_kernel_b")}
        product = _product(layer)
        identity = ops.eye(product.shape[-1], dtype=product.dtype)
        vars(layer).update(lora_kernel_a=product, lora_kernel_b=identity)
    try:
        yield
    finally:
        vars(layer).update(own)


@functools.cache
def _patch_einsum_dense() -> None:
    """A layer without matrix factors does what it did."""

    def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            with _readable_if_quantized(layer):
                return original(layer, *args, **kwargs)

        return method

    def wrap_kernel(original: Any) -> property:
        stock = wrap_method(original.fget)

        def kernel(layer: keras.Layer) -> Any:
            if layer.quantization_mode or not has_matrix_factors(layer):
                return stock(layer)
            update = layer.lora_alpha / layer.lora_rank * _product(layer)
            return ops.cast(ops.add(layer._kernel, update), layer.compute_dtype)

        return property(kernel)

    patches.EINSUM_KERNEL.install(wrap_kernel)
    patches.EINSUM_QUANTIZED_CALL.install(wrap_method)
    patches.EINSUM_SAVE.install(wrap_method)
