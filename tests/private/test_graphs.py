import tensorflow as tf

from neurst_like import private


def test_the_cpu_is_asked_about_a_dtype():
    assert isinstance(private.cpu_computes_in(tf.bfloat16), bool)
    assert not private.cpu_computes_in(tf.complex64)
