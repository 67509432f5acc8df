"""The private names by which Keras names custom code in a file."""

import threading

import keras
import numpy as np
import tensorflow as tf

from neurst_like.private import archives


def test_unregistered_code_is_given_back_by_names_that_do_not_last(tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    layers = [Twice(), keras.layers.Lambda(lambda x: x + np.pi), keras.layers.Lambda(keras.ops.sin)]
    model = keras.Sequential([keras.Input([1]), *layers])
    before, checked, elsewhere = dict(keras.saving.get_custom_objects()), [], []

    def check(part, config):
        checked.append(part)
        other = threading.Thread(
            target=lambda: elsewhere.append(keras.saving.serialize_keras_object(part))
        )
        other.start()
        other.join()

    code = archives.save(model, tmp_path / "a.keras", check)
    loaded = archives.load(tmp_path / "a.keras", code, prepare=lambda model: None)
    np.testing.assert_allclose(loaded(np.ones((1, 1))), [[np.sin(2 + np.pi)]], rtol=1e-5)
    assert set(checked) == {layers[0]}
    assert {config["registered_name"] for config in elsewhere} == {"Twice"}
    assert keras.saving.get_custom_objects() == before


def test_a_tf_function_is_made_anew_with_its_options():
    options = {"jit_compile": True, "input_signature": [tf.TensorSpec([])]}
    (traced := tf.function(lambda x: x + 1, **options))(1.0)
    fresh = archives.untraced(traced)()
    assert fresh.experimental_get_tracing_count() == 0
    assert fresh.get_concrete_function().function_def.attr["_XlaMustCompile"].b
