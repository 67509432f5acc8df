"""Every callback: its effect, its files, and its state over a resume."""

import contextlib
import csv
import dataclasses
import http.server
import io
import json
import re
import threading

import keras
import numpy as np
import tensorflow as tf
from conformance.case import BATCH, Case, Family, Refusal, floats, subclasses
from conformance.hooks import Hooks
from conformance.runs import train
from keras import callbacks

_FIT = {"ways": ("fit", "script")}
_LONG = {"fit": {"epochs": 6}, **_FIT}


def _resumed(run):
    return train(dataclasses.replace(run, setting=run.setting._replace(resumed=True)))


def _case(name, make, optimizer=lambda: keras.optimizers.SGD(0.05), **fields):
    """`make` gives the callback from a folder. The run is stopped and resumed in every setting."""
    return Case(
        name,
        callbacks=lambda folder: [make(folder)],
        compile=lambda: {"optimizer": optimizer(), "metrics": ["mae"]},
        **{"program": _resumed, "saves": False} | fields,
    )


def _attributes(*names):
    return lambda run: {name: getattr(run.callbacks[0], name) for name in names}


def _averaging():
    return keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.6)


def _rows(run):
    with open(run.folder / "log.csv") as file:
        return {"rows": [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)]}


def _saved(run):
    """The weights, and the optimizer's state, in each file of a `ModelCheckpoint`."""
    found = {}
    for path in sorted(run.folder.glob("saved/*")):
        if path.suffix == ".keras":
            model = keras.saving.load_model(path)
        else:
            model = run.case.model()
            model.compile(_averaging())
            model.optimizer.build(model.trainable_weights)
            model.load_weights(path)
        found[path.name] = [v.numpy() for v in [*model.weights, *model.optimizer.variables]]
    assert found
    return {"files": found}


def _orbax(folder, **options):
    return callbacks.OrbaxCheckpoint(str(folder / "orbax"), max_to_keep=None, **options)


def _orbax_weights(run):
    """Each checkpoint's values, by its epoch. Their names have the layers' numbers."""
    from orbax.checkpoint import v1

    paths = (run.folder / "orbax").iterdir()
    found = {path.name: v1.load_checkpointables(path)["pytree"] for path in paths}
    assert found
    return {"files": {k: sorted(keras.tree.flatten(v), key=np.shape) for k, v in found.items()}}


def _events(run):
    """Each summary by its tag and step: a scalar's value, or a histogram's count."""
    found = {}
    for path in sorted(run.folder.glob("board/*/events.*"), key=lambda path: path.stat().st_mtime):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                array, kind = tf.make_ndarray(value.tensor), value.metadata.plugin_data.plugin_name
                tag = re.sub(r"_\d+", "", value.tag)
                number = array if kind == "scalars" else array.shape
                found[f"{path.parent.name}/{tag} at {event.step}"] = number
    assert found
    return {"events": found}


def _with_server(run):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monitor = callbacks.RemoteMonitor(
            f"http://127.0.0.1:{server.server_port}", send_as_json=True
        )
        try:
            case = dataclasses.replace(run.case, callbacks=lambda _: [monitor])
            found = _resumed(dataclasses.replace(run, case=case))
        finally:
            server.shutdown()
    assert posts
    return found | {"posts": posts}


def _printed(run):
    """The progress lines, less their times."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        found = train(run)
    return found | {"printed": re.sub(r" - \d+s - \S+/step", "", text.getvalue())}


def _until_nan(run):
    """Keras applies the step that is not finite, and we don't, so the weights are left out."""
    x, y = floats(3), floats(2, seed=1)
    y[BATCH] = np.nan
    hooks, driver = Hooks(), run.build()
    given = [callbacks.TerminateOnNaN(), hooks]
    history = driver.fit(x, y, BATCH, epochs=3, shuffle=False, verbose=0, callbacks=given).history
    return {"hooks": [call[:2] for call in hooks.calls], "is NaN": np.isnan(history["loss"])}


def _in_a_list(run):
    hooks, driver = Hooks(), run.build()
    given = callbacks.CallbackList([hooks], add_history=True, model=driver)
    history = driver.fit(run.dataset(), epochs=2, shuffle=False, verbose=0, callbacks=given)
    return {"hooks": hooks.calls, "history": history.history}


def _stopping(_):
    """Sets `stop_training` in the middle of the second epoch."""

    def end(batch, logs):
        callback.model.stop_training = int(callback.model.optimizer.iterations) == 3

    callback = callbacks.LambdaCallback(on_train_batch_end=end)
    return callback


class _Meddling(callbacks.Callback):
    """Sets the rate and clips the weights at each batch, and adds scores of its own to the logs."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        self.model.optimizer.learning_rate = 0.02 * self.batches

    def on_train_batch_end(self, batch, logs=None):
        self.model.set_weights([np.clip(each, -0.7, 0.7) for each in self.model.get_weights()])

    def on_epoch_end(self, epoch, logs=None):
        logs["predicted"] = float(self.model.predict(floats(3), verbose=0).sum())
        logs["scored"], _ = self.model.evaluate(floats(3, seed=5), floats(2), verbose=0)


_UNBROKEN = {"program": None, "resumes": False}
CASES = [
    *(
        _case(
            f"Callback under {ways[0]}",
            lambda _: Hooks(),
            observe=_attributes("calls"),
            ways=ways,
            **_UNBROKEN,
        )
        for ways in [("fit",), ("script",)]
    ),
    _case(
        "Callback under Trainer",
        lambda _: Hooks(),
        observe=lambda run: {"calls": [call[:2] for call in run.callbacks[0].calls]},
        ways=["trainer"],
        **_UNBROKEN,
    ),
    _case("Callback that changes the model and the logs", lambda _: _Meddling()),
    Case("CallbackList", program=_in_a_list, **_FIT),
    _case("LambdaCallback that stops", _stopping, **_UNBROKEN, **_FIT),
    _case("History", lambda _: callbacks.History(), observe=_attributes("epoch", "history")),
    _case("CSVLogger", lambda folder: callbacks.CSVLogger(folder / "log.csv"), observe=_rows),
    _case(
        "EarlyStopping that restores",
        lambda _: callbacks.EarlyStopping(mode="max", patience=3, restore_best_weights=True),
        observe=_attributes("stopped_epoch", "best_epoch", "best"),
        **_LONG,
    ),
    _case(
        "EarlyStopping with a baseline",
        lambda _: callbacks.EarlyStopping("val_mae", 0.01, 2, baseline=0.1, start_from_epoch=1),
        observe=_attributes("stopped_epoch", "wait"),
        **_LONG,
    ),
    _case(
        "ReduceLROnPlateau",
        lambda _: callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=1, cooldown=2),
        **_LONG,
    ),
    _case(
        "LearningRateScheduler",
        lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7),
    ),
    _case(
        "ModelCheckpoint of the best",
        lambda folder: callbacks.ModelCheckpoint(
            folder / "saved/{epoch}-{val_loss:.2f}.keras", mode="max", save_best_only=True
        ),
        _averaging,
        observe=_saved,
    ),
    _case(
        "ModelCheckpoint of weights, by steps",
        lambda folder: callbacks.ModelCheckpoint(
            folder / "saved/{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=2
        ),
        _averaging,
        observe=_saved,
    ),
    _case(
        "OrbaxCheckpoint of weights",
        lambda folder: _orbax(folder, save_weights_only=True),
        observe=_orbax_weights,
        needs="orbax.checkpoint",
    ),
    _case(
        "OrbaxCheckpoint of the model",
        _orbax,
        needs="orbax.checkpoint",
        refusal=Refusal(
            "An `OrbaxCheckpoint` of the whole model, since callbacks get a wrapper of it",
            "Set `save_weights_only=True`, or use `ModelCheckpoint`",
            "wrapper.*save_weights_only=True",
        ),
    ),
    _case("SwapEMAWeights", lambda _: callbacks.SwapEMAWeights(), _averaging),
    _case("SwapEMAWeights on each epoch", lambda _: callbacks.SwapEMAWeights(True), _averaging),
    _case(
        "TensorBoard",
        lambda folder: callbacks.TensorBoard(folder / "board", histogram_freq=1, update_freq=1),
        observe=_events,
        **_FIT,
    ),
    _case("RemoteMonitor", None, program=_with_server),
    _case(
        "ProgbarLogger",
        lambda _: callbacks.ProgbarLogger(),
        fit={"verbose": 2},
        **_UNBROKEN | {"program": _printed},
        **_FIT,
    ),
    Case("TerminateOnNaN", program=_until_nan, **_FIT),
    _case(
        "BackupAndRestore",
        lambda folder: callbacks.BackupAndRestore(folder / "own"),
        observe=lambda run: {"is left": (run.folder / "own").exists()},
        **_UNBROKEN,
        **_FIT,
    ),
]

FAMILY = Family(
    title="Callbacks",
    public=lambda: subclasses(callbacks, callbacks.Callback),
    cases=CASES,
)
