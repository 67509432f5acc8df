"""A KerasHub task trains on raw data as it does in plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import GradAccumModel, KerasTask, SupervisedTask, Trainer, from_preset
from neurst_like.api.backend import Alone
from neurst_like.data.cut import Cut
from neurst_like.data.datasets import as_data, one_pass
from neurst_like.data.reading.epochs import Epochs
from support.presets import labelled, preset, write_table
from support.problems import assert_close

pytestmark = pytest.mark.pretrained

TEXTS, TOPICS = labelled(6)
X, Y = np.array(TEXTS, object), np.unique(TOPICS, return_inverse=True)[1]


def classifier():
    folder = preset("bert")
    keras.utils.set_random_seed(0)
    model = from_preset("TextClassifier", folder, num_classes=2)
    model.preprocessor.sequence_length = 12
    for layer in model._flatten_layers():  # Or the result would follow the random numbers.
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        elif isinstance(layer, keras.layers.MultiHeadAttention):
            layer._dropout = 0.0
    model.compile(keras.optimizers.SGD(0.5), jit_compile=False)
    return model


@pytest.fixture(scope="module")
def plain():
    """After one step on all the texts."""
    model = classifier()
    model.fit(X, Y, verbose=0)
    return model


def test_fit_and_evaluate_take_raw_strings(plain):
    model = GradAccumModel(inner := classifier(), micro_batch_size=3)
    model.fit(X, Y, verbose=0)
    assert_close(inner.get_weights(), plain.get_weights())
    assert_close(model.evaluate(TEXTS, Y, verbose=0), plain.evaluate(X, Y, verbose=0))


@pytest.mark.cluster
def test_the_trainer_takes_raw_strings_for_training_and_for_predictions(plain, tmp_path):
    task = KerasTask(classifier, (X, Y))
    model = Trainer(task, global_batch_size=6, micro_batch_size=3, train_steps=1).train().model
    assert_close(model.get_weights(), plain.get_weights())
    new = as_data(task.inputs(str(write_table(tmp_path / "new.csv", text=TEXTS))), "input", model)
    found = task.predict(model, new.read(np.arange(6)))["prediction"]
    assert_close(found, plain(plain.preprocessor(X)))


def test_the_text_to_predict_on_keeps_its_case(plain, tmp_path):
    table = write_table(tmp_path / "new.csv", text=["Lost  CARD"])
    for task in (KerasTask(lambda: plain, (X, Y)), SupervisedTask(lambda: plain, "mse", (X, Y))):
        assert task.inputs(str(table)).read(np.arange(1))[0].tolist() == ["Lost  CARD"]


def test_texts_are_padded_to_the_longest_of_their_batch(plain):
    source = as_data((X, Y), "train", plain)
    assert source.lengths.tolist() == [len(text.split()) + 2 for text in TEXTS]
    x, _, _ = source.read(np.array([0]))
    assert x["token_ids"].shape == (1, source.lengths[0])


@pytest.mark.parametrize(
    "form",
    [
        lambda tokens: tf.data.Dataset.from_tensor_slices((X, Y)),
        lambda tokens: tf.data.Dataset.from_tensor_slices((X, Y)).batch(4),
        lambda tokens: (batch for batch in [(X, Y)]),
        lambda tokens: (tokens, Y),
    ],
    ids=["dataset", "batched", "generator", "tokenised already"],
)
def test_every_form_of_data_gives_the_preprocessors_tokens(plain, form):
    tokens = keras.tree.map_structure(np.array, plain.preprocessor(X))
    x, y = next(one_pass(as_data(form(tokens), "train", plain), 6))
    np.testing.assert_equal((x, y), (tokens, Y))


def test_images_go_through_their_preprocessor_as_they_are_read():
    import keras_hub

    converter = keras_hub.layers.ImageConverter(image_size=(4, 4), scale=0.5)
    preprocessor = keras_hub.models.ImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.VGGBackbone([1], [2], image_shape=(4, 4, 3))
    model = keras_hub.models.ImageClassifier(backbone, 2, preprocessor)
    x, y = as_data((np.full((6, 8, 8, 3), 10, np.uint8), Y), "train", model).read(np.arange(2))
    np.testing.assert_equal((x, y), (np.full((2, 4, 4, 3), 5.0), Y[:2]))


@pytest.mark.cluster
@pytest.mark.parametrize("form", [tuple, tf.data.Dataset.from_tensor_slices])
def test_a_masked_models_masks_are_drawn_anew_in_each_epoch_and_follow_the_seed(form):
    model = from_preset("MaskedLM", preset("bert"))
    model.preprocessor.sequence_length, model.preprocessor.mask_selection_rate = 12, 0.5

    def masks(steps):
        batches = as_data(form((X,)), "train", model).batches(Cut((6,)), 1, Alone())
        inputs = [batches.pieces(step)[0][0] for step in range(steps)]
        return [sorted(x["token_ids"].tolist()) for x in inputs]

    first, second = masks(2)
    assert first != second
    assert masks(1) == [first]


def test_fit_masks_a_list_of_texts_anew_in_each_epoch():
    model = from_preset("MaskedLM", preset("bert"))
    model.preprocessor.sequence_length, model.preprocessor.mask_selection_rate = 12, 0.5
    epochs = Epochs.of(model, TEXTS)
    first, second, again = (x["token_ids"] for n in (0, 1, 0) for x, *_ in epochs.read(n))
    assert first.tolist() == again.tolist() != second.tolist()
