"""Other libraries' datasets of single examples, as sources."""

import random

import datasets
import grain
import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neurst_like import ConfigError, GradAccumModel, Source, SupervisedTask, Trainer
from neurst_like.data.batches import SourceBatches
from neurst_like.data.cut import Cut
from neurst_like.data.datasets import Stream, as_data
from support.cases import Records

X = np.random.default_rng(0).random((24, 3), np.float32)
Y = np.arange(24) % 2


def network():
    start = keras.initializers.GlorotUniform(0)
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer=start)])


def everything(data, model=None):
    source = as_data(data, "train", model or network())
    return source.read(np.arange(len(source)))


def hugging_face(**columns):
    return datasets.Dataset.from_dict(columns or {"features": X, "label": Y})


def saved(folder):
    hugging_face().save_to_disk(folder / "saved")
    return str(folder / "saved")


def pairs():
    return grain.MapDataset.source(list(zip(X, Y, strict=True)))


def noisy(draw):
    return pairs().map(lambda pair: (pair[0] + np.float32(draw()), pair[1]))


KINDS = {
    "a DataFrame": lambda _: pd.DataFrame(X).assign(label=Y),
    "Hugging Face": lambda _: hugging_face(),
    "its folder": saved,
    "its columns of numbers": lambda _: hugging_face(a=X[:, 0], b=X[:, 1], c=X[:, 2], target=Y),
    "its transform": lambda _: hugging_face(raw=-X, y=Y).with_transform(
        lambda batch: {"x": -np.float32(batch["raw"]), "y": batch["y"]}
    ),
    "its selection": lambda _: hugging_face(x=X[::-1], y=Y[::-1]).select(range(23, -1, -1)),
    "Grain": lambda _: pairs(),
    "Grain's dicts": lambda _: pairs().map(lambda pair: {"x": list(pair[0]), "y": int(pair[1])}),
    "Grain's filter": lambda _: (
        grain.MapDataset.range(48).filter(lambda n: n % 2).map(lambda n: [X[n // 2], Y[n // 2]])
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_examples_that_arrays_would(kind, tmp_path):
    np.testing.assert_equal(everything(KINDS[kind](tmp_path)), (X, Y))


def test_named_inputs_take_their_columns_and_leave_the_rest():
    inputs = {name: keras.Input((1,), name=name) for name in ("b", "target")}
    model = keras.Model(inputs, inputs["b"] + inputs["target"])
    data = hugging_face(b=[1], target=[2], tags=[[1]], labels=[3], sample_weight=[0.5])
    np.testing.assert_equal(everything(data, model), ({"b": [1], "target": [2]}, [3], [0.5]))


def test_images_are_decoded_and_text_is_kept():
    images = hugging_face(image=[Image.new("RGB", (3, 2), "red")] * 2, label=[0, 1])
    np.testing.assert_equal(everything(images)[0], np.full((2, 2, 3, 3), [255, 0, 0]))
    texts = {"text": ["a", "longer"], "label": [0, 1]}
    for data in hugging_face(**texts), pd.DataFrame(texts):
        assert everything(data)[0].tolist() == texts["text"]


def test_grain_gives_batches_unless_its_items_are_the_models_examples():
    batches = grain.MapDataset.source([(X, X)])
    assert isinstance(as_data(batches, "train", network()), Stream)
    assert isinstance(as_data(pairs().batch(3), "train", network()), Stream)
    examples = grain.MapDataset.source(list(zip(X, X, strict=True)))
    assert isinstance(as_data(examples, "train", network()), Source)


REFUSED = {
    "shapes .*Pad": lambda: hugging_face(x=[[1], [1, 2]], y=[0, 1]),
    "the value 'nan'": lambda: hugging_face(x=[1, 2], y=[0, None]),
    "the value '0.5'": lambda: grain.MapDataset.source([(X[0], 0), (X[0], 0.5)]),
    "None, which is neither": lambda: hugging_face(text=["a", None], label=[0, 1]),
    "both text and numbers": lambda: pd.DataFrame({"text": ["a", None], "label": [0, 1]}),
    "either may be the target": lambda: hugging_face(x=[1], label=[0], target=[0]),
    "the model has one input": lambda: hugging_face(x=X, id=Y, label=Y),
    "the splits train": lambda: datasets.DatasetDict(train=hugging_face()),
    "an IterableDataset": lambda: hugging_face().to_iterable_dataset(),
    "no examples": lambda: hugging_face().select([]),
    "Remove its repeat": lambda: pairs().repeat(),
    "can't be seeded": lambda: noisy(lambda: np.random.default_rng().random()),
    "no folder that Hugging Face": lambda: "table.csv",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_misread_is_refused(message):
    with pytest.raises(ConfigError, match=message):
        everything(REFUSED[message]())


HELD = np.random.default_rng()


@pytest.mark.parametrize("draw", [random.random, np.random.random, "held"])
def test_draws_are_new_in_each_epoch_and_follow_neither_the_cut_nor_what_was_read(draw):
    def steps(cut, numbers):
        data = noisy(HELD.random if draw == "held" else draw)
        data.generator = HELD
        batches = SourceBatches(as_data(data, "train", network()), Cut(cut), 0)
        parts = (batches.read(step, range(len(cut))) for step in numbers)
        return [np.concatenate([x for x, _ in part]) for part in parts]

    before = random.getstate(), np.random.get_state()[1].tolist(), HELD.bit_generator.state
    first, second = steps((24,), [0, 1])
    np.testing.assert_equal(steps((10, 14), [1]), [second])
    assert len({*first[:, 0], *second[:, 0], *X[:, 0]}) == 72
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        HELD.bit_generator.state,
    )


def test_a_resume_seeks_and_ends_with_the_unbroken_hash(tmp_path):
    loads = []

    def trained(folder, epochs, fingerprint="v1"):
        data = noisy(lambda: loads.append(1) or random.random())
        data.fingerprint = lambda: fingerprint
        settings = {"global_batch_size": 8, "train_epochs": epochs, "jit_compile": False}
        loads.clear()
        trainer = Trainer(SupervisedTask(network, "mse", data), **settings)
        return trainer.train(folder, _observer=Records()).weights_sha256

    trained(tmp_path, 19)
    with pytest.raises(ConfigError, match="training data"):
        trained(tmp_path, 20, "v2")
    resumed, count = trained(tmp_path, 20), len(loads)
    assert resumed == trained(None, 20)
    assert count < 4 * len(X) < 20 * len(X) < len(loads)


def test_one_changed_example_is_noticed():
    def content(y):
        source = as_data(hugging_face(x=np.tile(X, (9, 1)), y=y), "train", network())
        return source.whole_digest(lambda: None)

    assert content(np.arange(216)) == content(np.arange(216)) != content(np.arange(216) % 215)


def test_fit_and_evaluate_give_what_keras_does_on_the_arrays():
    def results(model, *data):
        model.compile("sgd", "mse", jit_compile=False)
        options = {"batch_size": 10, "verbose": 0}
        model.fit(*data, epochs=2, shuffle=False, class_weight={0: 1.0, 1: 3.0}, **options)
        return [model.evaluate(*data, **options), *model.get_weights()[0].ravel()]

    ours = results(GradAccumModel(network()), hugging_face())
    assert ours == pytest.approx(results(network(), X, Y), rel=1e-5)
