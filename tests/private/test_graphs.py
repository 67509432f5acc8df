import tensorflow as tf

from neurst_like import private


def test_the_cpu_is_asked_about_a_dtype():
    assert isinstance(private.cpu_computes_in(tf.bfloat16), bool)
    assert not private.cpu_computes_in(tf.complex64)


def test_a_functions_ops_are_copied_with_their_variables_and_custom_gradients():
    @tf.custom_gradient
    def halves_backward(x):
        return tf.identity(x), lambda gradient: gradient / 2

    scale = tf.Variable(3.0)
    function = tf.function(lambda: {"y": halves_backward(scale * 1)}).get_concrete_function()
    (op,) = (op for op in function.graph.get_operations() if op.type == "IdentityN")

    @tf.function
    def copy():
        private.note_variables_used(function)
        x = tf.constant(1.0)
        made = private.copy_op(op, [x, x], differentiable=True)
        return tf.gradients(made.outputs[0], x)

    assert copy.get_concrete_function().variables == (scale,)
    assert private.as_results_of(function, copy()) == {"y": 0.5}
