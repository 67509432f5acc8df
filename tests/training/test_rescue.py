"""The parts with which a survivor saves. tests/launch/test_recovery.py has whole jobs."""

import errno

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like.api.backend import Alone
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.state import TrainState
from neurst_like.checkpoints.store import Store
from neurst_like.step.hooks import StepHook
from neurst_like.step.position import Position
from neurst_like.training.progress.goodput import Goodput
from neurst_like.training.progress.timing import Speed
from neurst_like.training.recovery import rescue
from neurst_like.training.recovery.comparison import Comparison


def test_only_an_engines_error_or_the_launchers_request_takes_an_offer():
    reports = []
    offers = rescue.Rescue(lambda step, problem: reports.append(step))
    with pytest.raises(ValueError, match="drift"), offers.offering(lambda: 1):
        raise ValueError("drift")
    with pytest.raises(tf.errors.UnknownError), offers.offering(lambda: 2):
        raise tf.errors.UnknownError(None, None, "a peer has gone")
    offers.request()
    offers.training = True
    with offers.offering(iter([None, 3]).__next__):  # At first the state is not whole.
        offers.request()
    assert reports == [2, None, 3]


def test_a_save_that_fails_is_reported_with_its_cause_even_if_the_log_is_full(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    reports = []
    offers = rescue.Rescue(lambda *report: reports.append(report))
    offers.training = True
    monkeypatch.setattr(rescue.traceback, "print_exc", full)
    with offers.offering(full):
        offers.request()
    ((step, problem),) = reports
    assert step is None and "No space left on device" in problem


def test_comparisons_thin_out_and_a_callbacks_change_is_noticed():
    model, optimizer = (
        keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]),
        keras.optimizers.SGD(),
    )
    optimizer.build(model.weights)
    comparison = Comparison(TrainState(model, optimizer, Alone()), Alone(), None, False)
    steps = [0]
    while steps[-1] < 8:
        assert comparison.is_due(steps[-1])
        comparison.compare(steps[-1])
        steps += [steps[-1] + count for count in comparison.steps_until_due(steps[-1])]
    assert steps[:2] == [0, 1] and len(steps) < 8
    optimizer.learning_rate = 0.5
    assert not comparison.changed_between_steps()
    model.weights[1].assign([3.0])
    assert comparison.changed_between_steps()
    comparison.note_steps()
    assert not comparison.changed_between_steps()


def test_a_position_is_shown_until_the_update_begins():
    position, seen = Position(np.zeros(1, np.float32)), []

    def look(_):
        seen.append((position.index(), *position.totals()))

    @tf.function
    def step():
        position.record(tf.constant(4, tf.int64), tf.ones(1))

    look(None)
    step()
    look(None)
    look(tf.function(position.withdraw)(tf.constant(0)))
    assert seen == [(None, 0), (4, 1), (None, 1)]


def test_state_that_one_replica_does_not_hold_is_noticed():
    class Remembering(StepHook):
        def state(self):
            return {"error": np.zeros(1)}

    assert rescue.keep_no_state([StepHook()])
    assert not rescue.keep_no_state([StepHook(), Remembering()])
    after = keras.callbacks.LambdaCallback(on_train_batch_end=print)
    before = keras.callbacks.LambdaCallback(on_train_batch_begin=print)
    assert not rescue.act_before_steps([after, keras.callbacks.ProgbarLogger()])
    assert rescue.act_before_steps([after, before])
    assert rescue.act_between_steps([after])
    assert not rescue.act_between_steps([keras.callbacks.EarlyStopping()])


def test_a_survivor_saves_beside_a_dead_writers_files_and_only_a_later_step(tmp_path):
    store = Store(tmp_path, keep=2)
    (tmp_path / ".partial-5").mkdir()
    for step in (0, 3, 5, 5, 4, 6):
        store.save_unless_saved(Checkpoint(step, {}, {"a": np.zeros(1)}))
    assert store.steps() == [5, 6]


def test_goodput_counts_the_kept_steps_of_this_job_at_their_steady_speed():
    speed = Speed()
    speed.add(1, 8, 30.0, 0.0)  # The first call compiles.
    speed.add(4, 32, 2.0, 0.0)
    restarted, rerun = Goodput(began=10.0), Goodput(began=20.0)
    for goodput in (restarted, rerun):
        goodput.restore({"began": 10.0, "seconds": 7.0})
    assert (restarted.state(speed)["seconds"], rerun.state(speed)["seconds"]) == (9.5, 2.5)
