"""Lengths of axes as products, such as `2 * batch * tokens`, that can be compared and divided."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf


class Symbol:
    """An integer that is known only at run time. `compute` adds its ops if it is ever needed."""

    def __init__(self, compute: Callable[[], tf.Tensor], positive: bool = False) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self.positive = positive
        self._compute = compute

    @functools.cached_property
    def tensor(self) -> tf.Tensor:
        with self.graph.as_default():
            return self._compute()


class Product:
    """Integers and at least one symbol, multiplied. Their order is kept, but not compared."""

    def __init__(self, *factors: int | Symbol) -> None:
        self.factors = factors

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Product) and _parts(self) == _parts(other)

    def __hash__(self) -> int:
        return hash(frozenset(symbols_in(self)))


Length: TypeAlias = int | Product


def unknown(compute: Callable[[], tf.Tensor], positive: bool = False) -> Product:
    return Product(Symbol(compute, positive))


def symbols_in(length: Length) -> list[Symbol]:
    return [factor for factor in _factors(length) if isinstance(factor, Symbol)]


def times(*lengths: Length) -> Length:
    factors = [factor for length in lengths for factor in _factors(length) if factor != 1]
    if 0 in factors or all(isinstance(factor, int) for factor in factors):
        return math.prod(factor for factor in factors if isinstance(factor, int))
    return Product(*factors)


def quotient(dividend: Length, divisor: Length) -> Length | None:
    """None unless it is a whole number whatever the symbols are."""
    (top, above), (bottom, below) = _parts(dividend), _parts(divisor)
    if not bottom or top % bottom or below - above:
        return None
    return times(top // bottom, *map(Product, (above - below).elements()))


def before(length: Length, symbol: Length) -> Length:
    """The product of the factors that precede `symbol`: 2 for a batch joined to another."""
    factors = _factors(length)
    place = next((i for i, each in enumerate(factors) if each in symbols_in(symbol)), 0)
    return times(*(each if isinstance(each, int) else Product(each) for each in factors[:place]))


def plus(first: Length, second: Length) -> Length:
    (one, its), (other, theirs) = _parts(first), _parts(second)
    if its == theirs:
        return times(one + other, *map(Product, symbols_in(first)))
    if 0 in (first, second):
        return second if first == 0 else first
    return computed(tf.add, first, second)


def floor_divided(dividend: Length, divisor: Length) -> Length:
    found = quotient(dividend, divisor)
    return computed(tf.math.floordiv, dividend, divisor) if found is None else found


def larger(first: Length, second: Length) -> Length:
    for one, other in ((first, second), (second, first)):
        is_positive = _parts(one)[0] > 0 and all(each.positive for each in symbols_in(one))
        if one == other or (is_positive and isinstance(other, int) and other <= 1):
            return one
    return computed(tf.maximum, first, second)


def broadcast(first: Length, second: Length) -> Length:
    """The length of an axis in which the two meet, where either may be 1."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    for length in (first, second):
        if is_never_broadcast(length):
            return length
    return computed(lambda one, other: tf.where(one == 1, other, one), first, second)


def is_never_broadcast(length: Length) -> bool:
    """Whether it is a fixed length other than 1, or a multiple of the batch's size."""
    if isinstance(length, int):
        return length != 1
    return any(symbol.positive for symbol in symbols_in(length))


def computed(function: Callable[..., tf.Tensor], *lengths: Length) -> Length:
    """`function` of some lengths: a number if they all are, or else a new symbol."""
    if all(isinstance(length, int) for length in lengths):
        with tf.init_scope():
            return int(function(*(tf.constant(length, tf.int64) for length in lengths)))
    return unknown(lambda: function(*(tensor_of(length, tf.int64) for length in lengths)))


def tensor_of(lengths: Any, dtype: tf.DType = tf.int32) -> tf.Tensor:
    """In a graph: a length, or an array of them."""
    array = as_array(lengths)
    if not any(isinstance(each, Product) for each in array.flat):
        return tf.constant(array.astype(dtype.as_numpy_dtype), dtype)
    if array.ndim:
        return tf.stack([tensor_of(each, dtype) for each in array])
    number, symbols = _parts(array.item())[0], symbols_in(array.item())
    product = functools.reduce(tf.multiply, (tf.cast(each.tensor, dtype) for each in symbols))
    return product if number == 1 else product * number


def as_array(lengths: Any) -> np.ndarray:
    return np.array(lengths, object)


def are_numbers(lengths: Iterable[Any]) -> bool:
    return not any(isinstance(length, Product) for length in lengths)


def _factors(length: Length) -> tuple[int | Symbol, ...]:
    return length.factors if isinstance(length, Product) else (int(length),)


def _parts(length: Length) -> tuple[int, collections.Counter[Symbol]]:
    number = math.prod(factor for factor in _factors(length) if isinstance(factor, int))
    return number, collections.Counter(symbols_in(length))
