from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from neurst_like import private
from neurst_like.step.graphs.traced import Traced
from support.problems import random


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16])
@pytest.mark.parametrize("convolve", [tf.nn.conv2d, tf.nn.depthwise_conv2d])
def test_an_emulated_convolution_is_that_of_float32_rounded(dtype, convolve):
    def with_gradients(x, kernel):
        y = convolve(x, kernel, [1, 1, 1, 1], "SAME")
        return [y, *tf.gradients(y, [x, kernel], tf.ones_like(y))]

    def copied(*values):
        return traced.compute(traced.graph.outputs, traced.arguments(values))

    values = [tf.cast(random(*shape), dtype) for shape in [(2, 5, 5, 3), (3, 3, 3, 4)]]
    traced = Traced(tf.function(with_gradients).get_concrete_function(*values))
    with mock.patch.object(private, "cpu_computes_in", return_value=False):
        function = tf.function(copied).get_concrete_function(*values)
    convolutions = [op for op in function.graph.get_operations() if "Conv" in op.type]
    assert [op.outputs[0].dtype for op in convolutions] == [tf.float32] * 3
    expected = tf.function(with_gradients)(*(tf.cast(value, tf.float32) for value in values))
    for ours, theirs in zip(function(*values), expected, strict=True):
        np.testing.assert_array_equal(ours, tf.cast(theirs, dtype))
