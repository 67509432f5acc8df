"""An optimizer's `gradient_accumulation_steps` sums several steps' gradients, as in Keras."""

import dataclasses

import keras
import numpy as np
import pytest

from neurst_like import GradAccumModel
from neurst_like.api.observer import Observer
from neurst_like.errors import ConfigError
from support import shared_job
from support.problems import LOOKUP, WIDE, assert_close, random


def _adamw():
    rate = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.8)
    return keras.optimizers.AdamW(
        rate, 0.1, epsilon=1e-3, global_clipnorm=0.5, gradient_accumulation_steps=3
    )


ACCUMULATING = dataclasses.replace(WIDE, optimizer=_adamw, steps=7)


def _stopped_between_updates(backend, folder):
    for steps in (4, 7):
        trainer = ACCUMULATING.trainer(train_steps=steps, shard_optimizer=True)
        result = trainer.train(folder, backend, _observer=Observer())
    return result.model.get_weights()


CASES = {"sharded": _stopped_between_updates}


@pytest.mark.cluster
def test_a_sharded_optimizer_resumes_with_the_gradients_that_it_had_summed():
    module = "step.test_optimizer_accumulation"
    (found,) = shared_job.of_module(module, ("sharded",), "mirrored", 2)["sharded"]
    assert_close(found, ACCUMULATING.reference()[0].get_weights())


def test_each_call_of_train_on_batch_draws_anew_while_the_weights_wait():
    inner = keras.Sequential([keras.Input((40,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model, start = GradAccumModel(inner), inner.get_weights()
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=3)
    model.compile(optimizer, "mse", jit_compile=False)
    losses = [model.train_on_batch(random(4, 40), random(4, 1)) for _ in range(2)]
    assert losses[0] != losses[1]
    np.testing.assert_equal(inner.get_weights(), start)


def test_a_table_that_is_updated_by_rows_is_refused():
    with pytest.raises(ConfigError, match="is updated by rows at every step"):
        dataclasses.replace(LOOKUP, optimizer=_adamw).train(sparse_updates=True)
