"""What callbacks keep goes through a checkpoint, or is refused by name."""

import collections
import dataclasses
import datetime
import enum
import fractions
import itertools
import json
import logging
import random
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.training.callbacks.state import CallbackState
from support.state_cases import X, plain, trainer

Pair = collections.namedtuple("Pair", "step loss")


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


@dataclasses.dataclass
class Tracker:
    best: float = 9.0
    exact: fractions.Fraction = fractions.Fraction(1, 3)


class Holds(keras.callbacks.Callback):
    def __init__(self, value):
        super().__init__()
        self.value = value


def begun(value):
    state = CallbackState({"Holds.0": (callback := Holds(value))}, [])
    state.begun()
    return callback, state


def resumed(make, change):
    """The value of a callback that `change` has acted on, and that of its successor."""
    first, state = begun(make())
    first.value = first.value if (new := change(first.value)) is None else new
    facts, arrays = state.saved()
    second, state = begun(make())
    state.restore(
        json.loads(json.dumps(facts)), safetensors.numpy.load(safetensors.numpy.save(arrays))
    )
    return first.value, second.value


def draw(generator):
    generator.random()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: collections.deque(maxlen=2), lambda value: value.extend([1.5, 2, "a"])),
        (set, lambda value: value.update([1, (2, 3)])),
        (collections.Counter, lambda value: value.update("aab")),
        (collections.OrderedDict, lambda value: value.update(b=1, a=b"\xff")),
        (lambda: collections.defaultdict(list), lambda value: value["a"].append(float("inf"))),
        (list, lambda value: value.extend([Pair(1, 2.0), Tracker(1.0, None), Phase.COOL])),
        (Tracker, lambda value: setattr(value, "best", 1.0)),
        (lambda: None, lambda _: (Path("a"), datetime.datetime(2020, 1, 2), datetime.timedelta(1))),
        (lambda: None, lambda _: [np.float32(2), np.arange(3), np.array(["a", "b"])]),
        (lambda: None, lambda _: tf.constant([1.0, 2.0])),
        (lambda: {"act": print, "count": 0}, lambda value: value.update(count=3)),
    ],
)
def test_data_comes_back_as_it_was(make, change):
    expected, found = resumed(make, change)
    assert repr(found) == repr(expected) != repr(make())


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_random_generator_goes_on_with_its_numbers(make):
    expected, found = resumed(lambda: make(0), draw)
    assert found.random() == expected.random()


def test_variables_that_the_model_lacks_come_back():
    def make():
        return [keras.Variable(0.0), keras.metrics.Mean(), plain()]

    def change(value):
        value[0].assign(2.0)
        value[1].update_state([1.0, 5.0])
        value[2].weights[-1].assign([7.0])

    variable, metric, model = resumed(make, change)[1]
    assert (variable.numpy(), metric.result(), model.get_weights()[-1]) == (2.0, 3.0, [7.0])


def test_what_a_callback_only_holds_is_neither_saved_nor_refused(tmp_path):
    with (tmp_path / "log").open("w") as file:
        writer = tf.summary.create_file_writer(str(tmp_path))
        data = [X, tf.data.Dataset.range(3), ["text"], fractions.Fraction(1, 3)]
        _, state = begun([plain(), file, writer, threading.Lock(), logging.getLogger(), *data])
        file.write("a line")
        state.require_savable()
        assert state.saved() == ({"Holds.0": {}}, {})


def test_a_secret_is_not_saved_with_the_state_beside_it():
    callback, state = begun({"api_key": "hunter2hunter2", "count": 0})
    callback.value["count"] = 1
    assert "hunter2" not in json.dumps(state.saved()[0])
    expected, found = resumed(lambda: {"api_key": "hunter2hunter2"}, lambda v: v.update(count=1))
    assert found == expected


def test_a_librarys_object_that_changed_refuses_the_resume():
    with pytest.raises(ConfigError, match=r"Holds.value changed during training.* Fraction"):
        resumed(lambda: fractions.Fraction(1, 3), lambda value: value * 2)


def test_an_iterator_is_refused_before_the_first_step_unless_it_is_let_go(tmp_path):
    callback = Holds({"rates": itertools.cycle([0.1, 0.2])})
    callback.on_train_batch_begin = lambda batch, logs: pytest.fail("A step was begun.")
    with pytest.raises(ConfigError, match=r"Holds.value holds an iterator.*`not_saved`"):
        trainer(plain, 1, callbacks=[callback]).train(tmp_path)
    del callback.on_train_batch_begin
    callback.not_saved = ["value"]
    assert trainer(plain, 1, callbacks=[callback]).train(tmp_path).step == 1


class Decay(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=10)

    def on_train_begin(self, logs=None):
        self.first_rate = float(self.model.optimizer.learning_rate)
        self.first_bias = self.model.get_weights()[-1]

    def on_epoch_end(self, epoch, logs):
        self.recent.append(logs["loss"])
        self.model.optimizer.learning_rate.assign(self.first_rate / (1 + len(self.recent)))
        self.model.weights[-1].assign(self.first_bias)


def test_a_resumed_run_reaches_the_unbroken_ones_bits(tmp_path):
    def train(steps, folder=None):
        settings = {"exact": True, "micro_batch_size": 4, "eval_steps": 2, "jit_compile": False}
        return trainer(plain, steps, callbacks=[Decay()], **settings).train(folder).weights_sha256

    train(5, tmp_path)
    assert train(9, tmp_path) == train(9)
