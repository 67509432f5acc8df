"""Text embeddings, on a tiny random encoder."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, Trainer
from neurst_like.tasks.pretrained.embedding import EmbeddingTask
from neurst_like.tasks.pretrained.pairs import partners
from support.presets import labelled, preset, write_table
from support.problems import assert_close


@pytest.fixture
def task_on(tmp_path):
    def make(columns, **options):
        defaults = {"backbone": preset("bert"), "max_length": 8, "validation_fraction": 0}
        return EmbeddingTask(write_table(tmp_path / "train.csv", **columns), **defaults | options)

    return make


def whole(task, split="train"):
    source = task.data(split)
    return source.read(np.arange(len(source)))


def loss_of(task, model, batch):
    x, y, weight = task.prepare(tf.nest.map_structure(tf.constant, batch), None, False)
    return np.array(task.loss(y, model(x), weight))


def test_a_vector_is_the_unit_mean_of_a_texts_own_tokens(task_on):
    task = task_on({})
    model = task.build_model()
    found = task.predict(model, np.array(["Lost card", "atm fee " * 20], object))
    ids = np.array([[2, 5, 7, 3]])
    (backbone,) = (layer for layer in model.layers if isinstance(layer, keras.Model))
    states = backbone({"token_ids": ids, "padding_mask": ids > 0, "segment_ids": 0 * ids})
    mean = np.mean(states["sequence_output"][0], 0)
    assert_close(found["embedding"][0], mean / np.linalg.norm(mean))
    assert found["cut"].tolist() == [False, True]


@pytest.mark.parametrize("has_negatives", [False, True])
def test_the_loss_counts_no_copy_and_no_other_positive_as_a_negative(task_on, has_negatives):
    columns = {
        "anchor": ["lost", "LOST", "cash", "fee", "card"],
        "positive": ["card", "stolen card", "atm", "atm", "lost card fee"],
    }
    negatives = [["atm", "atm", "lost card fee"]] * 2
    negatives += [["card", "stolen card", "lost card fee"]] * 2 + [["stolen card", "atm", "atm"]]
    if has_negatives:
        columns["negative"] = ["cash", "atm", "fee fee", "fee fee", "fee fee"]
        more = [["cash", "atm"], ["cash", "atm"], [], ["cash"], ["cash", "atm"]]
        negatives = [a + b + ["fee fee"] * 3 for a, b in zip(negatives, more, strict=True)]
    task = task_on(columns, temperature=0.5)
    model, expected = task.build_model(), 0
    for row, others in enumerate(negatives):
        texts = np.array([columns["anchor"][row], columns["positive"][row], *others], object)
        anchor, *candidates = task.predict(model, texts)["embedding"]
        logits = np.dot(candidates, anchor) / 0.5
        expected += np.logaddexp.reduce(logits) - logits[0]
    assert_close(loss_of(task, model, whole(task)), [expected, 5])


def test_texts_of_one_label_and_rows_of_padding_are_not_negatives(task_on):
    texts = ["lost", "card", "stolen", "cash", "atm"]
    task = task_on({"text": texts, "category": list("aaabb")}, temperature=1e9)
    model, batch = task.build_model(), whole(task)
    padded = tf.nest.map_structure(lambda x: np.pad(x, [(0, 2)] * x.ndim), batch)
    for given in (batch, padded):  # At such a temperature, each candidate is as likely.
        assert_close(loss_of(task, model, given), [3 * np.log(1 + 2) + 2 * np.log(1 + 3), 5])


def test_each_row_is_the_partner_of_one_other_with_its_label():
    labels = np.array([*np.random.default_rng(0).integers(0, 5, 50), 9])
    found = partners(labels)
    assert sorted(found) == list(range(51))
    assert (labels[found] == labels).all()
    assert np.flatnonzero(found == np.arange(51)).tolist() == [50]


def test_accuracy_is_of_the_nearest_other_text_in_the_whole_split(task_on):
    def at(*degrees):
        return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)

    task = task_on({"text": ["lost", "card", "cash", "atm", "fee"], "label": list("aabbc")})
    assert task.score("train", {"embedding": at(0, 10, 30, 60, 180)}) == {"accuracy": 3 / 4}
    task = task_on({"anchor": ["lost", "cash", "fee"], "positive": ["card", "atm", "atm"]})
    vectors = {"embedding": at(0, 20, 80), "positive_embedding": at(10, 90, 90)}
    assert task.score("train", vectors) == {"accuracy": 2 / 3}


def test_it_learns_and_then_takes_raw_text_without_the_data_or_the_preset(task_on, tmp_path):
    texts, topics = labelled(60)
    task = task_on({"text": texts, "intent": topics}, validation_fraction=0.3)
    settings = {"global_batch_size": 14, "train_steps": 30, "jit_compile": False}
    result = Trainer(task, optimizer=keras.optimizers.Adam(0.01), **settings).train(
        tmp_path / "run"
    )
    assert result.metrics["accuracy"] == 1

    later = EmbeddingTask("gone.csv", "gone", max_length=8)
    later.use_assets(task.assets())
    model = keras.saving.load_model(tmp_path / "run/model.keras")
    new = write_table(tmp_path / "new.csv", id=range(4), anchor=["lost", "card", "atm", "fee"])
    found = later.predict(model, later.inputs(str(new)).read(np.arange(4)))
    assert found["row"].tolist() == [2, 3, 4, 5]
    cosines = found["embedding"] @ found["embedding"].T
    assert min(cosines[0, 1], cosines[2, 3]) > cosines[:2, 2:].max() + 0.3


@pytest.mark.cluster
def test_micro_batches_of_other_lengths_take_the_step_of_the_whole_batch(task_on, tmp_path):
    texts, _ = labelled(24)
    task = task_on({"anchor": texts[:8], "positive": texts[8:16], "negative": texts[16:]})

    def weights(size):
        settings = {"global_batch_size": 8, "micro_batch_size": size, "jit_compile": False}
        trainer = Trainer(task, optimizer=keras.optimizers.SGD(0.1), train_steps=2, **settings)
        trainer.train(tmp_path / str(size))
        return keras.saving.load_model(tmp_path / f"{size}/model.keras").get_weights()

    for found, expected in zip(weights(2), weights(None), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"query": "ab", "answer": "cd"}, {}, "which has query, answer. Name the texts as"),
        ({"query": "ab", "positive": "cd"}, {}, "no column 'text'"),
        ({"anchor": "ab", "positive": "cd", "label": "01"}, {}, "Keep only such rows"),
        ({"text": "ab", "label": "cd"}, {"positive": "x", "label": "label"}, "one or the other"),
        ({"text": "ab", "label": "cd"}, {}, "name it as EmbeddingTask.positive"),
        ({"text": "ab", "label": "cc"}, {}, "only one label"),
        ({}, {"temperature": 0}, "above 0"),
    ],
)
def test_mistakes_are_named(task_on, columns, options, message):
    with pytest.raises(ConfigError, match=message):
        task_on(columns, **options).data("train")
