"""Horovod's all-reduce and reduce-scatter, with its operations, its scaling and its rounding."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives import ops
from neurst_like.compat.horovod import drift, process_sets
from neurst_like.compat.horovod.communicator import Communicator, scaled
from neurst_like.compat.horovod.errors import NotOfferedError
from neurst_like.errors import ConfigError


class Op(enum.IntEnum):
    """Numbered as in Horovod."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = Op

_TRANSPORT_OPS = {Average: "sum", Sum: "sum", Min: "min", Max: "max", Product: "product"}

Tensors = list[tf.Tensor]


class Compressor:
    """Shrinks a tensor for its journey. This one leaves it as it is."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Returns the tensor to send, and what `decompress` needs to know."""
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tensor


class NoneCompressor(Compressor):
    """Sends tensors as they are."""


class FP16Compressor(Compressor):
    """Sends floats as float16."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class Compression:
    """What `compression` takes, besides any object with their `compress` and `decompress`."""

    none = NoneCompressor
    fp16 = FP16Compressor


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Reduces a list of tensors and `tf.IndexedSlices`, the dense ones in few buffers.

    Attributes:
        by_hand: Whether the script called it, and not a wrapped tape or optimizer.
    """

    op: int = Average
    compression: Any = Compression.none
    prescale: float = 1.0
    postscale: float = 1.0
    device_dense: str = ""
    device_sparse: str = ""
    process_set: Any = process_sets.global_process_set
    name: str | None = None
    by_hand: bool = True

    def __post_init__(self) -> None:
        if self.op != Adasum and self.op not in _TRANSPORT_OPS:
            names = ", ".join(op.name for op in Op)
            raise ConfigError(f"op must be one of hvd's {names}, not {self.op!r}.")
        if not (hasattr(self.compression, "compress") and hasattr(self.compression, "decompress")):
            raise ConfigError(
                f"compression must be hvd.Compression.none or .fp16, not {self.compression!r}."
            )

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        dense = [as_tensor(value) for value in values if not isinstance(value, tf.IndexedSlices)]
        reduced = iter(self._compressed(self._all_reduce, self._all_reduce, dense))
        return [
            self._sparse(value) if isinstance(value, tf.IndexedSlices) else next(reduced)
            for value in values
        ]

    def scatter(self, values: Sequence[Any]) -> Tensors:
        """This rank's rows of each reduced tensor."""
        if self.op not in (Average, Sum):
            raise NotOfferedError("a reducescatter by this op", "Use op=hvd.Average or hvd.Sum.")
        group, name, (before, after) = self._group(), self.name or "", self._factors()

        def forward(tensors: Tensors) -> Tensors:
            self._note(tensors)
            totals = [group.reduce_scatter(_scaled(tensor, before), name) for tensor in tensors]
            return [_scaled(total, after) for total in totals]

        def backward(upstream: Tensors) -> Tensors:
            # Horovod's own rule, which is `size` times the derivative.
            return [group.gather(_scaled(g, before * after * group.size), name) for g in upstream]

        return self._compressed(forward, backward, [as_tensor(value) for value in values])

    def _compressed(
        self, forward: Callable[..., Tensors], backward: Callable[..., Tensors], tensors: Tensors
    ) -> Tensors:
        if self.device_dense:
            with tf.device(self.device_dense):
                anywhere = dataclasses.replace(self, device_dense="")
                return anywhere._compressed(forward, backward, tensors)
        packed = [self.compression.compress(tensor) for tensor in tensors]
        totals = differentiable(forward, backward, [tensor for tensor, _ in packed])
        return [self.compression.decompress(t, p[1]) for t, p in zip(totals, packed, strict=True)]

    def _all_reduce(self, tensors: Tensors) -> Tensors:
        group, name, (before, after) = self._group(), self.name or "", self._factors()
        self._note(tensors)
        if self.op == Adasum:
            return [_scaled(_adasum(group, _scaled(t, before), name), after) for t in tensors]
        return group.reduce(tensors, _TRANSPORT_OPS[Op(self.op)], before, after, name)

    def _sparse(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        if self.op not in (Average, Sum) or (self.prescale, self.postscale) != (1, 1):
            raise NotOfferedError(
                "scale factors, Adasum, Min, Max or Product for tf.IndexedSlices",
                "Make them dense, as sparse_as_dense=True does.",
            )
        group, name = self._group(), self.name or ""
        self._note([slices])
        with tf.device(self.device_sparse):
            values = gathered(group, as_tensor(slices.values), name)
            indices = group.gather(as_tensor(slices.indices), name)
        if self.op == Average:
            values = values / tf.cast(group.size, values.dtype)
        return tf.IndexedSlices(values, indices, slices.dense_shape)

    def _note(self, values: Sequence[Any]) -> None:
        drift.note_reduced(values if self.by_hand else ())

    def _group(self) -> Communicator:
        return process_sets.communicator(self.process_set)

    def _factors(self) -> tuple[float, float]:
        """Horovod keeps its factors as float32, and averages by multiplying."""
        before, after = float(np.float32(self.prescale)), float(np.float32(self.postscale))
        return before, after / self._group().size if self.op == Average else after


def as_tensor(value: Any) -> tf.Tensor:
    return value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value)


def differentiable(
    forward: Callable[[Tensors], Tensors], backward: Callable[[Tensors], Tensors], tensors: Tensors
) -> Tensors:
    """Returns `forward(tensors)`, whose gradients are `backward` of those of the results."""
    if not tensors:
        return []
    if not private.may_be_differentiated():
        return forward(tensors)

    @tf.custom_gradient
    def call(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        results = forward([tf.stop_gradient(tensor) for tensor in inputs])

        def gradient(*upstream: Any) -> Tensors:
            pairs = zip(upstream, results, strict=True)
            return backward([tf.zeros_like(r) if g is None else as_tensor(g) for g, r in pairs])

        return results, gradient

    return call(*tensors)


def mean(group: Communicator, tensors: Tensors, name: str) -> Tensors:
    return group.reduce(tensors, "sum", 1, 1 / group.size, name)


def gathered(group: Communicator, tensor: tf.Tensor, name: str) -> tf.Tensor:
    """An all-gather whose gradient is, as in Horovod, this rank's rows of the mean gradient."""

    def backward(upstream: Tensors) -> Tensors:
        rows = group.gather(tf.shape(tensor, tf.int64)[:1], name)
        start = tf.reduce_sum(rows[: group.rank])
        mine = mean(group, upstream, name)[0][start : start + rows[group.rank]]
        return [ops.ensured(mine, tensor.shape)]

    return differentiable(lambda given: [group.gather(given[0], name)], backward, [tensor])[0]


def _scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    return tensor if factor == 1 else scaled(tensor, factor)


def _adasum(group: Communicator, tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Merges neighbours, then neighbouring pairs, and so on.

    Two tensors that are orthogonal give their sum, and two that are parallel give their mean.
    """
    if group.size & (group.size - 1):
        raise NotOfferedError(f"Adasum on {group.size} ranks", "It needs a power of two.")
    if not tensor.dtype.is_floating:
        raise NotOfferedError(f"Adasum of {tensor.dtype.name}", "It needs floats.")
    rows = tf.cast(group.gather(tf.reshape(tensor, [1, -1]), name), tf.float64)
    for _ in range(group.size.bit_length() - 1):
        pair = rows[0::2], rows[1::2]
        dot = tf.reduce_sum(pair[0] * pair[1], 1, keepdims=True)
        norms = [tf.reduce_sum(side * side, 1, keepdims=True) for side in pair]
        shares = [1 - tf.math.divide_no_nan(dot, 2 * norm) for norm in norms]
        rows = shares[0] * pair[0] + shares[1] * pair[1]
    merged = tf.reshape(tf.cast(rows, tensor.dtype), tf.shape(tensor))
    return ops.ensured(merged, tensor.shape)
