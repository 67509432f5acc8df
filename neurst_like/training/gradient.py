"""What one micro-batch adds to a step, as one flat vector."""

from collections.abc import Sequence, Set

import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.training.feed import BatchSpec
from neurst_like.training.forward import Forward, trace
from neurst_like.training.layout import Layout, Segment


class Contribution:
    """Traces `(weights, batch, key, loss scale) -> vector` once, for every replica to call.

    Neither the backend nor the replica count is known here. So the same kernels run on the same
    numbers wherever a micro-batch lands, which is what exact mode rests on.

    Attributes:
        function: The traced function.
        layout: What the vector holds.
    """

    layout: Layout

    def __init__(self, forward: Forward, spec: BatchSpec, frozen: Set[int], scaled: bool) -> None:
        self._forward = forward
        self._spec = spec
        self._frozen = frozen
        self._scaled = scaled
        self.signature = (
            [tf.TensorSpec(weight.shape, weight.dtype) for weight in forward.model.weights],
            spec.leaves,
            tf.TensorSpec([2], tf.int64),
            tf.TensorSpec([], tf.float32),
        )
        self.function = trace(self._contribute, self.signature)

    def call(self, *arguments: object) -> tf.Tensor:
        return self.function(*arguments)

    def _contribute(
        self,
        values: Sequence[tf.Tensor],
        arrays: Sequence[tf.Tensor],
        key: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> tf.Tensor:
        model = self._forward.model
        trainable = {id(weight) for weight in model.trainable_weights}
        weights = model.weights
        thawed = [index for index in range(len(weights)) if index not in self._frozen]
        trained = [index for index in thawed if id(weights[index]) in trainable]

        with self._forward.scope(values, key) as scope:
            before = [scope.get_current_value(weight) for weight in weights]
            sources = [before[index] for index in trained]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                scored = self._forward.score(scope, self._spec.nest(arrays), training=True)
                target = scored.loss
                if self._scaled:  # In float16, a sum over many tokens would overflow by itself.
                    target = tf.math.divide_no_nan(target, scored.weight)
                    target *= tf.cast(loss_scale, target.dtype)
            gradients = tape.gradient(target, sources)
            after = [scope.get_current_value(weight) for weight in weights]

        parts = [
            (Segment("loss", "the loss"), scored.loss),
            (Segment("weight", "the loss's weight"), scored.weight),
            (Segment("count", "the count of micro-batches"), tf.ones(())),
        ]
        for variable, value in zip(
            self._forward.metric_variables, scored.metric_state, strict=True
        ):
            label = f"the metric state {variable.path}"
            parts.append((Segment("metric", label, tuple(variable.shape)), value))
        for index, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                dense = tf.convert_to_tensor(gradient)
                if self._scaled:
                    dense *= tf.cast(scored.weight, dense.dtype)
                label = f"the gradient of {weights[index].path}"
                parts.append(
                    (Segment("gradient", label, tuple(weights[index].shape), index), dense)
                )
        if parts[-1][0].kind != "gradient":
            raise ConfigError(
                "The loss depends on no weight that is trainable and not frozen, so there is "
                "nothing to train. Check the loss and freeze_variables."
            )
        for index in thawed:
            if after[index] is not before[index]:
                # As a change, so that the mean of large, equal statistics stays exact.
                change = tf.cast(after[index], tf.float64) - tf.cast(before[index], tf.float64)
                shape = tuple(weights[index].shape)
                parts.append((Segment("state", weights[index].path, shape, index), change))

        double = any(weight.dtype == "float64" for weight in weights)
        self.layout = Layout(tuple(part[0] for part in parts), tf.float64 if double else tf.float32)
        return self.layout.join([part[1] for part in parts])
