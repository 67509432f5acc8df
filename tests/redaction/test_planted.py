"""Plants secrets in URLs and macros, and looks for them in all that a run leaves or says."""

import contextlib
import functools
import http.server
import importlib.util
import io
import threading
import zipfile

import pytest

from support.commands import result, train
from support.namespaces import require

MODULE = """
import logging, os, sys
import gin, keras, numpy as np
from neurst_like.readers import read_table

@gin.configurable
@keras.saving.register_keras_serializable()
class Remote(keras.layers.Layer):
    def __init__(self, token, **options):
        super().__init__(**options)
        self.token = token

    def call(self, x):
        return x

    def get_config(self):
        return super().get_config() | {"token": self.token}

@gin.configurable
def build(options, api_key="Planted-default", eos_token="END", tokenizer="pieces"):
    print("printed", options)
    logging.getLogger("neurst_like").warning("logged %s", options)
    os.write(2, f"native {options}\\n".encode())
    return keras.Sequential([keras.Input((1,)), Remote(), keras.layers.Dense(1)])

@gin.configurable
def pairs(table):
    x = table.read(np.arange(len(table)))["x"].astype("f")[:, None]
    return x, x

@gin.configurable
def failing(why):
    def fail(*_):
        raise ValueError(why)
    return keras.callbacks.LambdaCallback(on_train_end=fail)
"""
CONFIG = """
import planted
Trainer.task = @SupervisedTask()
SupervisedTask.model_fn = @planted.build
SupervisedTask.train = @pairs()
SupervisedTask.validation = @pairs()
SupervisedTask.loss = 'mse'
pairs.table = @read_table()
read_table.path = %DATA
Remote.token = %HF_TOKEN
planted.build.options = {'Authorization': %HEADER, 'retries': 3}
Trainer.trackers = [@MLflow()]
MLflow.tags = {'data': %DATA, 'password': 'Planted-tag'}
Trainer.global_batch_size = 4
Trainer.jit_compile = False
"""


@pytest.fixture
def host(tmp_path):
    (served := tmp_path / "served").mkdir()
    (served / "a.csv").write_text("x\n" + "".join(f"{row}.5\n" for row in range(8)))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def contents(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        yield path, str(path).encode() + path.read_bytes()
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            yield from ((path / name, archive.read(name)) for name in archive.namelist())


def test_no_file_output_or_tracker_has_a_planted_secret(cli, host, tmp_path, monkeypatch):
    require(importlib.util.find_spec("mlflow"), "needs mlflow (pip install mlflow-skinny)")
    shared, run = tmp_path / "shared", tmp_path / "shared/run"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (shared / "mlflow").as_uri())
    (tmp_path / "planted.py").write_text(MODULE)
    (tmp_path / "a.gin").write_text(CONFIG)
    said = io.StringIO()

    def command(status, *arguments):
        done = cli(*arguments)
        said.write(done.out + done.err)
        assert done.status == status, done.err
        return done.err

    def assert_none_found():
        assert "Planted" not in said.getvalue()
        assert [path for path, content in contents(shared) if b"Planted" in content] == []

    def secrets(version):
        return [
            f"DATA = 'http://ann:Planted-pw{version}@{host}/a.csv?sv=1&sig=Planted-sig{version}'",
            f"HF_TOKEN = 'Planted-token{version}'",
            f"HEADER = 'Bearer Planted-header{version}'",
        ]

    def training(steps, version, *more):
        bindings = [*secrets(version), f"Trainer.train_steps = {steps}", *more]
        return train(run, *bindings, "SPARE = 'ftp://ann:Planted-spare@host'", gin_file="a.gin")

    command(2, *training(2, 1, "HF_TOKEN = Planted-unquoted"))
    failure = ["Trainer.callbacks = [@failing()]", "failing.why = [%DATA, %HF_TOKEN]"]
    assert "ValueError: ['http://ann:***@" in command(1, *training(2, 1, *failure))
    assert_none_found()
    command(0, *training(4, 2))  # A resume, with every secret changed.
    assert (result(run)["step"], (run / "starts.jsonl").read_text().count('"step": 2')) == (4, 1)
    config = (run / "config.gin").read_text()
    assert all(kept in config for kept in ("'END'", "'pieces'", "'retries': 3", "a.csv?sv=1&"))
    assert list(shared.glob("mlflow/*/*/artifacts/model.keras"))

    given = [f"--gin_param={binding}" for binding in secrets(3)]
    asked = command(2, "evaluate", f"--model_dir={run}")
    assert f"--gin_param=\"DATA = 'http://ann:***@{host}/a.csv?sv=1&sig=***'\"" in asked
    asked = command(2, "evaluate", f"--model_dir={run}", *given[:2])
    assert "--gin_param=\"HEADER = '***'\"" in asked
    command(0, "evaluate", f"--model_dir={run}", f"--output={shared}/scores.json", *given)
    command(0, "export", f"--model_dir={run}", *given)
    assert_none_found()


def test_the_report_of_an_earlier_release_has_no_secret(cli, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    (tmp_path / "config.gin").write_text("A = \\\n    'Planted'\nf.token = %A\n")
    (tmp_path / "data.txt").write_text("https://host/a.csv?sig=Planted: 8 rows\n")
    assert cli("report", tmp_path).status == 0
    assert "Planted" not in (tmp_path / "report.html").read_text()
