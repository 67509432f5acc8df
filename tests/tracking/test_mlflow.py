"""The real MLflow client, on its local store."""

import importlib.util
import json
import socket
import sys

import keras
import numpy as np
import pytest

from neurst_like import ConfigError, SupervisedTask, Trainer
from neurst_like.tracking import MLflow
from support.commands import metrics, result, train, wait_for
from support.namespaces import require


@pytest.fixture
def client(tmp_path, monkeypatch):
    require(importlib.util.find_spec("mlflow"), "needs mlflow (pip install mlflow-skinny)")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    import mlflow

    return mlflow.MlflowClient()


def fit(model_dir, steps, *callbacks, **tracking):
    x = np.linspace(0, 1, 16, dtype=np.float32)[:, None]
    task = SupervisedTask(
        model_fn=lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        loss="mse",
        train=(x, x),
        validation=(x, x),
    )
    return Trainer(
        task,
        optimizer="sgd",
        train_steps=steps,
        summary_steps=1,
        checkpoint_steps=2,
        jit_compile=False,
        callbacks=callbacks,
        trackers=[MLflow(experiment="tests", **tracking)],
    ).train(model_dir)


def at_step(step, action):
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch + 1 == step and action()
    )


def only_run(client):
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    return run


def assert_holds(client, model_dir):
    run = only_run(client)
    history = client.get_metric_history(run.info.run_id, "loss")
    lines = metrics(model_dir)
    assert [(m.step, m.value) for m in history] == [(line["step"], line["loss"]) for line in lines]
    assert run.info.status == "FINISHED"
    assert run.data.tags["weights_sha256"] == result(model_dir)["weights_sha256"]
    assert run.data.metrics["final_loss"] == result(model_dir)["metrics"]["loss"]
    return run


def test_one_run_for_all_ranks_has_the_settings_curves_and_files(client, cli, tmp_path):
    bindings = ["Trainer.trackers = [@MLflow()]", "MLflow.experiment = 'tests'"]
    done = cli(*train(tmp_path / "run", *bindings, backend="horovod", replicas=2))
    assert done.status == 0, done.err
    run = assert_holds(client, tmp_path / "run")
    assert run.data.params["global_batch_size"] == "20"
    names = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert names == {"model.keras", "result.json", "metrics.jsonl", "config.gin", "report.html"}
    model = client.download_artifacts(run.info.run_id, "model.keras", str(tmp_path))
    assert keras.saving.load_model(model).get_layer("head")


def test_a_resume_goes_on_in_the_same_run_with_each_step_once(client, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", 6, at_step(4, lambda: 1 / 0), tags={"team": "a"})
    failed = only_run(client)
    assert failed.info.status == "FAILED"
    assert "division by zero" in failed.data.tags["neurst_like.message"]

    fit(tmp_path / "run", 8)
    run = assert_holds(client, tmp_path / "run")
    assert (run.data.params["train_steps"], run.data.tags["resumed.train_steps"]) == ("6", "8")
    assert run.data.tags["team"] == "a"
    assert "neurst_like.message" not in run.data.tags


def test_what_an_outage_held_back_is_sent_when_it_ends(client, tmp_path):
    store, away = tmp_path / "store", tmp_path / "away"

    def go_down():
        wait_for(lambda: list(store.glob("*/*/tags/neurst_like.step")))
        store.rename(away)

    def come_back():
        away.rename(store)

    fit(tmp_path / "run", 8, at_step(2, go_down), at_step(7, come_back))
    assert_holds(client, tmp_path / "run")


def test_a_server_that_is_down_costs_no_training_and_is_caught_up_later(
    client, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        trained = fit(
            tmp_path / "run", 4, tracking_uri=f"http://127.0.0.1:{closed.getsockname()[1]}"
        )
    assert trained.step == 4
    assert "MLflow has not taken all of this run" in capsys.readouterr().out

    fit(tmp_path / "run", 4)
    run = assert_holds(client, tmp_path / "run")
    assert json.loads((tmp_path / "run/mlflow.json").read_text()) == {"run_id": run.info.run_id}


def test_a_metric_that_is_not_a_number_is_sent_as_nan_live_and_from_the_file(client, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "recall": null}\n')
    tracker = MLflow(experiment="tests")
    tracker.emit("start", step=1, hyperparameters={}, model_dir=str(tmp_path))
    tracker.emit("record", values={"step": 2, "recall": np.nan})
    tracker.emit("record", values={"step": 3, "recall": None})
    ended = {"step": 3, "backend": "single", "replicas": 1, "weights_sha256": ""}
    tracker.emit("finish", result=ended | {"metrics": {"recall": np.nan}})
    run = only_run(client)
    history = client.get_metric_history(run.info.run_id, "recall")
    assert [m.step for m in history if np.isnan(m.value)] == [1, 2, 3]
    assert np.isnan(run.data.metrics["final_recall"])
    assert run.info.status == "FINISHED"


def test_a_uri_that_can_never_work_is_refused_before_training(client):
    with pytest.raises(ConfigError, match="tracking URI"):
        MLflow("htp://typo")


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ConfigError, match="pip install mlflow-skinny"):
        MLflow()


def report(tracker, *records, folder=None):
    tracker.emit("start", step=0, hyperparameters={"token": "T0kenValue"}, model_dir=folder)
    for step, values in enumerate(records, 1):
        tracker.emit("record", values={"step": step, **values})
    ended = {"step": len(records), "backend": "single", "replicas": 1, "weights_sha256": ""}
    tracker.emit("finish", result=ended | {"metrics": records[-1]})


def test_a_metric_may_have_any_name(client):
    names = ["recall", "recall/", "/a", "b//c", "..", "", "f1/cat"]
    report(MLflow(experiment="tests"), dict.fromkeys(names, 0.5))
    run = only_run(client)
    assert run.info.status == "FINISHED"
    assert {"recall", "recall_", "_a", "b__c", "__", "_", "f1/cat"} <= run.data.metrics.keys()


def test_a_metric_that_is_refused_costs_no_other(client, capsys):
    values = {"loss": 1.0, "recall": 0.5, "recall/cat": 0.5, "mae": 2.0}  # A file and a folder.
    report(MLflow(experiment="tests"), values, values, values)
    run = only_run(client)
    assert run.info.status == "FINISHED"
    for name in ("loss", "recall", "mae"):
        assert [m.step for m in client.get_metric_history(run.info.run_id, name)] == [1, 2, 3]
    assert "MLflow has refused a part of this run" in capsys.readouterr().out


def test_an_upload_that_keeps_failing_does_not_leave_the_run_running(client, tmp_path, capsys):
    class NoRoom(MLflow):
        def upload(self, file):
            if file.name == "result.json":
                raise OSError("too large")
            super().upload(file)

    for name in ("result.json", "config.gin"):
        (tmp_path / name).touch()
    report(NoRoom(experiment="tests"), {"loss": 1.0}, folder=str(tmp_path))
    run = only_run(client)
    assert run.info.status == "FINISHED"
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["config.gin"]
    assert "has not taken all of this run (OSError: too large)" in capsys.readouterr().out


def test_the_experiments_id_is_taken_from_the_environment(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("tests"))
    report(MLflow(tags={"api_key": "T0kenValue"}), {"loss": 1.0})
    data = only_run(client).data
    assert data.params["token"] == data.tags["api_key"] == "***"
