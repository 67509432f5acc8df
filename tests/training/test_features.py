"""Schedules, class weights, precision, warm starts, pruning and the best checkpoints."""

import dataclasses
import json
import threading

import keras
import numpy as np
import pytest
from keras import layers

from neurst_like import ConfigError
from neurst_like.api.observer import Observer
from neurst_like.config import files, load
from neurst_like.run_folder.weights import WarmStart
from neurst_like.step.transforms.pruning import Pruning
from neurst_like.training import startup
from neurst_like.training.monitors import KeepBest, StopAtTarget
from neurst_like.training.progress import timing
from neurst_like.training.schedules import InverseSquareRoot, WarmUp
from support import problems
from support.problems import Problem, assert_close

ONES = np.ones((2, 1), np.float32)
# w goes 0.2, 0.36, 0.488, 0.59, 0.67, 0.74: it passes the validation's best, 0.5, at step 3.
CLIMB = Problem(problems.scalar, (ONES, ONES), batch=2, steps=6, settings={"eval_steps": 1})
HALF = (ONES, ONES / 2)


class Events(Observer):
    def __init__(self):
        self.seen = []

    def emit(self, event, **fields):
        self.seen.append((event, fields))

    def of(self, kind):
        return [fields for event, fields in self.seen if event == kind]


def test_schedules_climb_and_fall_and_survive_being_saved():
    pieces = keras.optimizers.schedules.PiecewiseConstantDecay([5], [1.0, 0.1])
    for schedule, expected in [
        (WarmUp(pieces, 4), [0.25, 1.0, 0.1]),
        (WarmUp(2.0, 4), [0.5, 2.0, 2.0]),
        (InverseSquareRoot(2.0, 4), [0.5, 2.0, 1.0]),
    ]:
        copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(schedule))
        assert [float(copy(step)) for step in (0, 3, 15)] == pytest.approx(expected)


def test_the_rate_scales_with_the_global_batch():
    bindings = """
        BATCH = 512
        Trainer.global_batch_size = %BATCH
        Trainer.optimizer = @keras.optimizers.SGD()
        keras.optimizers.SGD.learning_rate = @scaled_rate()
        scaled_rate.rate = 0.1
        scaled_rate.per_examples = 256
    """
    load.load(files.read([], [line.strip() for line in bindings.splitlines()]))
    assert float(load.build("Trainer").optimizer.learning_rate.numpy()) == pytest.approx(0.2)
    load.load(files.read([]))


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_are_sample_weights_in_training_alone(one_hot):
    x, labels = problems.random(12, 3), problems.integers(3, 12)
    y, loss = (np.eye(3)[labels], "") if one_hot else (labels, "sparse_")
    model = lambda: keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])  # noqa: E731
    problem = Problem(model, (x, y), loss=f"{loss}categorical_crossentropy")
    result = problem.train(class_weight={2: 5.0}, validation=(x, y))
    weighted = dataclasses.replace(problem, data=(x, y, np.float32([1, 1, 5])[labels]))
    assert_close(result.model.get_weights(), weighted.reference()[0].get_weights())
    plain = keras.losses.get(problem.loss)(y, result.model(x))
    assert result.metrics["loss"] == pytest.approx(np.mean(plain), rel=1e-5)


def test_bfloat16_computes_in_half_and_keeps_float32_weights():
    model = problems.ADAMW.train(precision="mixed_bfloat16").model
    assert (model.layers[0].compute_dtype, model.weights[0].dtype) == ("bfloat16", "float32")
    assert_close(model.get_weights(), problems.ADAMW.reference()[0].get_weights(), within=0.02)
    assert keras.config.dtype_policy().name == "float32"


def test_a_warm_start_loads_what_fits_and_reports_the_rest(tmp_path):
    def model(outputs, last):
        parts = [layers.Dense(4, name="a"), layers.Dense(outputs, name="b")]
        return keras.Sequential([keras.Input((3,)), *parts, layers.Dense(1, name=last)])

    old = model(2, "old")
    old.set_weights([array + 1 for array in old.get_weights()])
    old.save(tmp_path / "old.keras")
    problem = Problem(
        lambda: model(3, "new"), problems.ADAMW.data, lambda: keras.optimizers.SGD(0.0)
    )
    start, events = WarmStart(str(tmp_path / "old.keras"), exclude="a/bias"), Events()
    kernel, bias, *_ = problem.trainer(warm_start=start).train(_observer=events).model.get_weights()
    assert (kernel == old.get_weights()[0]).all()
    assert not bias.any()
    (report,) = (n["message"] for n in events.of("notice") if "Warm start" in n["message"])
    for line in ("1 loaded", "1 left out", "2 of another shape", "2 not found", "2 only in that"):
        assert line in report


def test_pruning_follows_its_schedule_and_patterns_across_a_resume(tmp_path):
    pruning = Pruning(0.8, begin_step=2, end_step=6, frequency=2, power=1, exclude="/b/")

    def train(steps, folder=None):
        return problems.ADAMW.train(folder, train_steps=steps, pruning=pruning)

    def zeros(result):
        return [int((array == 0).sum()) for array in result.model.get_weights()]

    assert zeros(train(5, tmp_path)) == [6, 0, 0, 0]  # 40% of 15 at step 4, held through step 5.
    resumed = train(7, tmp_path)
    assert zeros(resumed) == [12, 0, 0, 0]
    assert resumed.weights_sha256 == train(7).weights_sha256


def test_the_best_checkpoints_are_kept_beside_the_newest_across_a_resume(tmp_path):
    for steps in (3, 6):
        CLIMB.train(tmp_path, validation=HALF, keep_best=KeepBest(2), train_steps=steps)
    assert sorted(path.name for path in (tmp_path / "best").iterdir()) == ["3", "4"]
    start = WarmStart(str(tmp_path / "best/3"))
    still = dataclasses.replace(CLIMB, optimizer=lambda: keras.optimizers.SGD(0.0), steps=1)
    assert still.train(warm_start=start).model.get_weights()[0].item() == pytest.approx(0.488)
    starts = [json.loads(line) for line in (tmp_path / "starts.jsonl").read_text().splitlines()]
    assert [start["step"] for start in starts] == [0, 3]


def test_training_stops_at_a_target_and_trackers_hear_of_it_all(tmp_path):
    tracker = Events()
    settings = {"histograms": True, "trackers": [tracker], "trace_steps": (1, 1)}
    stop = StopAtTarget("val_loss", 0.02)
    assert CLIMB.train(tmp_path, validation=HALF, callbacks=[stop], **settings).step == 2
    assert tracker.of("start")[0]["hyperparameters"]["optimizer"] == "SGD"
    assert [fields["values"]["step"] for fields in tracker.of("record")] == [1, 2]
    assert tracker.seen[-1][0] == "finish"
    (events,) = tmp_path.glob("tensorboard/train/*tfevents*")
    assert b"/kernel" in events.read_bytes()
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"MatMul" in trace.read_bytes()


def test_a_finished_run_reports_the_settings_that_made_it(tmp_path):
    first, events = CLIMB.train(tmp_path, validation=HALF), Events()
    assert [line["step"] for line in first.history] == [1, 2, 3, 4, 5, 6]
    assert first.devices == ["CPU"]
    with pytest.raises(ConfigError, match=r"has ended.* clip_norm is None in the checkpoint"):
        CLIMB.train(tmp_path, validation=HALF, clip_norm=0.1)
    again = CLIMB.trainer(HALF, keep_checkpoints=9).train(tmp_path, _observer=events)
    assert (again.metrics, again.history) == (first.metrics, first.history)
    assert "No step was taken" in events.of("warning")[0]["message"]
    reported = events.of("start")[0]["hyperparameters"]
    assert reported["optimizer.learning_rate"] == pytest.approx(0.1)
    assert reported["keep_checkpoints"] != 9
    assert events.of("record")[0]["values"]["learning_rate"] == pytest.approx(0.1)


def test_callbacks_get_a_model_that_stands_for_the_tasks_own():
    class Looks(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.found = self.model.model, self.model.inputs, int(self.model.optimizer.iterations)
            assert self.model.evaluate(*HALF, verbose=0) == pytest.approx(logs["val_loss"])
            self.model.stop_training = epoch == 1

    result = CLIMB.train(validation=HALF, callbacks=[looks := Looks()])
    assert looks.found == (result.model, result.model.inputs, 2)
    assert [line["step"] for line in result.history] == [1, 2]


def test_only_a_slow_start_says_what_it_is_doing(monkeypatch):
    class Waiting(Events):
        heard = threading.Event()

        def emit(self, event, **fields):
            super().emit(event, **fields)
            self.heard.set()

    with startup.announced(events := Waiting(), "resting"):
        pass
    monkeypatch.setattr(startup, "_QUIET_SECONDS", 0)
    with startup.announced(events, "tracing the step"):
        events.heard.wait(60)
    assert events.of("notice") == [{"message": "Still tracing the step..."}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"callbacks": [keras.callbacks.EarlyStopping("val_los")]}, "Did you mean 'val_loss'"),
        ({"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "follows a schedule"),
        ({"keep_best": KeepBest(monitor="val_auc")}, "does not measure"),
        ({"keep_best": 3}, r"@KeepBest\(\)"),
        ({"precision": "float16"}, "one of float32, mixed_float16"),
        ({"class_weight": {7: 2.0}}, "names class 7"),
        ({"pruning": Pruning(include="conv")}, "matches no variable"),
        ({"warm_start": WarmStart("absent")}, "absent is not a .keras file"),
        ({"micro_batch_tokens": 64, "update_cycle": 2}, "needs sequences"),
    ],
)
def test_a_feature_that_cannot_be_honoured_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        problems.ADAMW.train(validation=problems.ADAMW.data, **change)


def test_a_step_is_split_and_the_rank_that_all_wait_for_is_named():
    steps, inputs = np.full(3, 0.020), np.array([0.0, 0.003, 0.0])
    delays = np.array([[0.008, 0.008], [0.002, 0.002], [0.008, 0.008]])
    found = timing.split(steps, inputs, delays)
    parts = {"input": 1, "compute": 13, "communication": 2, "waiting": 4}
    assert found == {"milliseconds": pytest.approx(parts), "straggler": 1}
    taking_turns = np.array([[0.008, 0.002], [0.002, 0.008]])
    assert timing.split(steps[:2], inputs[:2], taking_turns)["straggler"] is None
