"""Loading a preset."""

import concurrent.futures
import time

import keras
import numpy as np
import pytest

from neurst_like import ConfigError, from_preset
from support.chat_models import llama


def test_of_those_who_ask_at_once_one_downloads():
    downloads = []

    class Hub:
        def from_preset(name):
            if not downloads:
                time.sleep(0.2)
                downloads.append(name)
            return name

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(from_preset, [Hub] * 3, ["a_model"] * 3)) == ["a_model"] * 3
    assert downloads == ["a_model"]


def test_a_llama_with_tied_embeddings_can_be_saved_and_opened(tmp_path):
    model = from_preset("Backbone", llama(tmp_path / "model"))
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(opened.get_weights(), model.get_weights())
    assert opened.layer_norm_epsilon == 1e-5


def test_a_kind_that_keras_hub_lacks_is_named():
    with pytest.raises(ConfigError, match=r"has no Clasifier\. Did you mean"):
        from_preset("Clasifier", "anything")
