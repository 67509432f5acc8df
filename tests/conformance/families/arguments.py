"""Every argument of `compile`, `fit`, `evaluate` and `predict`: the results and the logs."""

import dataclasses
import inspect

import keras
import numpy as np
import tensorflow as tf
from conformance.case import BATCH, ROWS, Case, Family, floats, integers
from conformance.hooks import Hooks
from conformance.runs import train
from conformance.targets import class_ids, heads, one_hot, weights
from keras import layers

from neurst_like.api.backend import Alone
from support.pipelines import Seen, identity
from support.problems import RowMeans

X, Y, W = floats(3), floats(2, seed=1), weights()
_METHODS = ("compile", "fit", "evaluate", "predict")


def _public():
    return {
        f"{method}.{name}": object()
        for method in _METHODS
        for name in inspect.signature(getattr(keras.Model, method)).parameters
        if name not in ("self", "kwargs")
    }


def _calling(name, *calls, covers=(), **fields):
    """Each of `calls` is a method's name, and a function that makes its arguments."""

    def program(run):
        driver, found = run.build(), []
        for method, make in calls:
            hooks, given = Hooks(), {"verbose": 0} | ({"shuffle": False} if method == "fit" else {})
            given = {} if method.endswith("on_batch") else given | {"callbacks": [hooks]}
            result = getattr(driver, method)(**given | make())
            if method == "fit":
                result = {"epoch": result.epoch, "history": result.history}
            found.append({"result": result, "hooks": hooks.calls, "params": hooks.params})
        return {"calls": found, "weights": run.model.get_weights()}

    named = covers or {f"{method}.{key}" for method, make in calls for key in make()}
    fields = {"compile": lambda: {"metrics": ["mae"], "weighted_metrics": ["mse"]}} | fields
    return Case(name, also_covers=sorted(named), program=program, ways=("fit", "script"), **fields)


def _fit(**arguments):
    return "fit", lambda: {"x": X, "y": Y, "batch_size": 6, "epochs": 2} | arguments


def _evaluate(**arguments):
    return "evaluate", lambda: {"x": X, "y": Y, "batch_size": 6} | arguments


def _batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)


def _classifier():
    return keras.Sequential([keras.Input([3]), layers.Dense(3, "softmax")])


def _shuffled(run):
    """The order is not Keras's, but each epoch has every example once."""
    ids = np.arange(ROWS, dtype="float32")[:, None]
    return run.build().fit(ids, ids, 6, epochs=2, shuffle=True, verbose=0).history


def _halves():
    inner = [layers.Dense(4, "tanh", dtype="mixed_float16"), layers.Dense(2, dtype="float32")]
    model = keras.Sequential([keras.Input([3]), *inner])
    model.dtype_policy = "mixed_float16"
    return model


def _eagerly(run):
    """It runs on one replica, as the error for more says."""
    run = dataclasses.replace(run, backend=run.backend and Alone())
    found, modes = train(run), []
    last = run.model.layers[-1]
    last.activation = lambda x: modes.append(tf.executing_eagerly()) or x
    run.driver.predict(X, verbose=0)
    return found | {"predicts eagerly": modes}


def _limited(run):
    keras.config.set_max_epochs(1)
    keras.config.set_max_steps_per_epoch(2)
    try:
        return {"history": run.build().fit(X, Y, 4, 3, 0, shuffle=False).history}
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)


def _history(run):
    history = run.build().fit(run.dataset(), epochs=2, shuffle=False, verbose=0).history
    return {"history": history, "weights": run.model.get_weights()}


def _reported(run):
    found, driver = _history(run), run.driver
    found |= {"names": driver.metrics_names, "result": driver.get_metrics_result()}
    driver.reset_metrics()
    return found | {"after a reset": driver.get_metrics_result()}


def _in_two_stages(run):
    first = _history(run)
    run.model.layers[0].trainable = False
    with run.model.distribute_strategy.scope():
        run.driver.compile("adam", "mae", jit_compile=False)
    second = run.driver.fit(run.dataset(), shuffle=False, verbose=0).history
    return {"first": first, "second": second, "weights": run.model.get_weights()}


def _ragged_model():
    ids = keras.Input([None], dtype="int32", ragged=True)
    return keras.Model(ids, layers.Dense(2)(RowMeans()(layers.Embedding(5, 3)(ids))))


def _ragged_data():
    return tf.RaggedTensor.from_tensor(integers(5, 4), 1 + integers(4, seed=1)), Y


def _stopped_early(run):
    def end(batch, logs):
        stop.model.stop_evaluating = batch == 1

    stop, hooks = keras.callbacks.LambdaCallback(on_test_batch_end=end), Hooks()
    scores = run.build().evaluate(X, Y, 4, verbose=0, callbacks=[stop, hooks])
    return {"scores": scores, "hooks": hooks.calls}


class _Bounds(keras.metrics.MeanAbsoluteError):
    def __init__(self):
        super().__init__("bounds")

    def result(self):
        return {"upper": super().result(), "lower": -super().result()}


def _two_heads(name, wrap, **arguments):
    def model():
        inner = heads({"a": None, "b": "softmax"})
        return keras.Model(inner.input, wrap(inner.output["a"], inner.output["b"]))

    return Case(
        name,
        also_covers=[f"compile.{key}" for key in arguments],
        model=model,
        compile=lambda: {"optimizer": "rmsprop", **arguments},
        data=lambda: (X, wrap(floats(3), class_ids(3)), wrap(W, 1 + W)),
    )


_SPARSE = "sparse_categorical_crossentropy"
CASES = [
    _two_heads(
        "compile.optimizer by name, with lists for two outputs",
        lambda a, b: (a, b),
        loss=["mse", _SPARSE],
        loss_weights=[0.5, 2.0],
        metrics=[["mae"], ["accuracy"]],
        weighted_metrics=[["mae"], []],
    ),
    _two_heads(
        "compile.loss with dicts, and an output that has none",
        lambda a, b: {"a": a, "b": b},
        loss={"a": None, "b": _SPARSE},
        metrics={"a": "mae", "b": ["acc", _SPARSE]},
    ),
    Case("compile.loss_weights for one output", compile=lambda: {"loss_weights": 0.3}),
    Case(
        "compile.run_eagerly", compile=lambda: {"run_eagerly": True}, program=_eagerly, ways=["fit"]
    ),
    Case("compile.jit_compile", compile=lambda: {"jit_compile": True}, eager_reference=False),
    *(
        Case(
            f"compile.auto_scale_loss {value}",
            model=_halves,
            compile=lambda value=value: {"auto_scale_loss": value},
            tolerance=2e-3,
        )
        for value in (True, False)
    ),
    _calling(
        "compile.steps_per_execution",
        _fit(batch_size=2, validation_data=(X, Y)),
        _evaluate(batch_size=2),
        ("predict", lambda: {"x": X, "batch_size": 3}),
        compile=lambda: {"steps_per_execution": 4},
        eager_reference=False,
    ),
    Case(
        "compile.steps_per_execution that does not divide an epoch",
        compile=lambda: {"steps_per_execution": 3},
        dataset=lambda arrays, rows: _batches(),
        eager_reference=False,
        program=_history,
        ways=("fit", "script"),
    ),
    _calling(
        "compile.optimizer None, to evaluate", _evaluate(), compile=lambda: {"optimizer": None}
    ),
    _calling(
        "compile.loss None, with a layer's own",
        ("fit", lambda: {"x": X, "batch_size": 6}),
        ("evaluate", lambda: {"x": X, "batch_size": 6}),
        model=lambda: keras.Sequential(
            [keras.Input([3]), layers.Dense(2, activity_regularizer="l2", kernel_regularizer="l1")]
        ),
        compile=lambda: {"loss": None},
    ),
    _calling(
        "compile.metrics that share a name, or give a dict",
        _evaluate(),
        compile=lambda: {"metrics": ["mse", _Bounds(), "mae", "mae"], "weighted_metrics": ["mae"]},
    ),
    *(
        Case(
            f"compile.metrics as the model reports them, under {way}",
            compile=lambda: {"metrics": ["mae"]},
            program=_reported,
            ways=[way],
        )
        for way in ("fit", "script")
    ),
    Case("compile.optimizer anew, after freezing", program=_in_two_stages, ways=("fit", "script")),
    _calling(
        "fit.x as a tensor, with y in float64",
        (
            "fit",
            lambda: {"x": tf.constant(X), "y": Y.astype("float64"), "sample_weight": W[:, None]},
        ),
    ),
    Case(
        "fit.x ragged",
        model=_ragged_model,
        data=_ragged_data,
        program=_history,
        ways=("fit", "script"),
    ),
    _calling("fit.validation_split", _fit(validation_split=0.3, sample_weight=W)),
    _calling(
        "fit.validation_data",
        _fit(validation_data=(X, Y, W), validation_batch_size=5, validation_freq=2, epochs=3),
        _fit(validation_data=(X, Y), validation_steps=2, validation_freq=[1, 3], epochs=3),
    ),
    _calling(
        "fit.initial_epoch",
        _fit(initial_epoch=2, epochs=4, batch_size=None),
        _fit(initial_epoch=2, epochs=2),
    ),
    _calling("fit.steps_per_epoch of arrays", _fit(steps_per_epoch=2, epochs=3)),
    _calling(
        "fit.steps_per_epoch of a dataset",
        ("fit", lambda: {"x": _batches().repeat(), "steps_per_epoch": 3, "epochs": 2}),
        ("fit", lambda: {"x": _batches(), "steps_per_epoch": 3, "epochs": 3}),
        (
            "fit",
            lambda: {
                "x": _batches(),
                "validation_data": _batches(),
                "validation_steps": 3,
                "epochs": 3,
            },
        ),
        covers=["fit.callbacks", "fit.verbose"],
    ),
    _calling(
        "fit.x as a generator",
        (
            "fit",
            lambda: {
                "x": (b for b in _batches().as_numpy_iterator()),
                "steps_per_epoch": 2,
                "epochs": 2,
            },
        ),
        covers=["fit.x"],
    ),
    _calling(
        "fit.class_weight",
        _fit(y=one_hot(3), class_weight={0: 3.0, 2: 0.5}),
        _fit(y=one_hot(3), class_weight={np.int64(1): np.float32(2)}),
        _fit(y=one_hot(3), class_weight={0.0: 2.0, 1.0: 1.0, 2.0: 1.0}),
        model=_classifier,
    ),
    Case(
        "fit.shuffle",
        model=identity,
        compile=lambda: {"optimizer": keras.optimizers.SGD(0.0), "metrics": [Seen()]},
        program=_shuffled,
        ways=("fit", "script"),
    ),
    Case("fit.epochs under Keras's limits for debugging", program=_limited, ways=("fit", "script")),
    _calling(
        "evaluate.return_dict",
        _evaluate(),
        _evaluate(sample_weight=W, return_dict=True, steps=2),
        _evaluate(batch_size=None, verbose=0),
        covers=[
            f"evaluate.{key}"
            for key in ["x", "y", "batch_size", "sample_weight", "steps", "verbose", "callbacks"]
        ],
    ),
    Case("evaluate.callbacks that stop it", program=_stopped_early, ways=("fit", "script")),
    _calling(
        "predict.x",
        ("predict", lambda: {"x": X, "batch_size": 5, "steps": 2}),
        ("predict", lambda: {"x": _batches()}),
        covers=[f"predict.{key}" for key in ("batch_size", "steps", "verbose", "callbacks")],
    ),
    _calling(
        "fit.y one batch at a time",
        ("train_on_batch", lambda: {"x": X[:BATCH], "y": Y[:BATCH], "sample_weight": W[:BATCH]}),
        ("train_on_batch", lambda: {"x": X[BATCH:], "y": Y[BATCH:], "return_dict": True}),
        ("test_on_batch", lambda: {"x": X[:5], "y": Y[:5]}),
        ("predict_on_batch", lambda: {"x": X[:5]}),
        covers=["fit.y"],
    ),
]

FAMILY = Family(
    title="Arguments of `compile`, `fit`, `evaluate` and `predict`",
    public=_public,
    cases=CASES,
)
