import keras
import numpy as np
import tensorflow as tf

from neurst_like import private


def test_host_tensor():
    for array, dtype in (
        (np.arange(6).reshape(2, 3).T, tf.int64),
        (np.array(["a"], "O"), tf.string),
    ):
        tensor = private.host_tensor(array, dtype)
        assert tensor.device.endswith("CPU:0")
        assert tf.reduce_all(tensor == tf.constant(array))


def test_call_flat():
    scale = tf.Variable(2.0)
    function = tf.function(lambda pair: {"sum": scale * pair[0] + pair[1]})
    traced = function.get_concrete_function([tf.TensorSpec([])] * 2)
    assert private.call_flat(traced, [tf.constant(3.0), tf.constant(1.0)])["sum"] == 7


def test_assign():
    variable, value = keras.Variable(np.zeros(2, "float32")), np.ones(2, "float32")
    private.assign(variable, value)
    value += 1
    assert variable.numpy().tolist() == [1, 1]


def test_run_op():
    with tf.Graph().as_default():
        op = tf.cast(tf.constant(1), tf.float64).op
    result = private.run_op(op, [tf.constant([2, 3])])
    assert (result.dtype, result.numpy().tolist()) == (tf.float64, [2, 3])
