"""The real MLRun, in its local mode. It needs NumPy 1, and so an environment of its own."""

import json
import os
import subprocess

import pytest

from neurst_like.tracking import MLRun
from support.commands import result, train
from support.namespaces import loopback_only

PYTHON = os.environ.get("NEURST_LIKE_TEST_MLRUN")

JOB = """
import json, sys, mlrun
mlrun.get_or_create_project("tests", ".")
job = mlrun.new_function("train", kind="local", command="-m neurst_like", args=sys.argv[1:])
run = job.run(output_path="artifacts", watch=False)
json.dump(run.to_dict(), open("job.json", "w"), default=str)
"""


@pytest.mark.skipif(not PYTHON, reason="set NEURST_LIKE_TEST_MLRUN to a Python that has mlrun")
def test_an_mlrun_job_gets_the_results_and_the_model(tmp_path):
    arguments = train(
        tmp_path / "run", "Trainer.trackers = [@MLRun()]", backend="horovod", replicas=2
    )
    with loopback_only() as host:
        done = subprocess.run(
            host.command(PYTHON, "-c", JOB, *arguments),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    job, ours = json.loads((tmp_path / "job.json").read_text()), result(tmp_path / "run")
    assert job["status"]["state"] == "completed"
    assert job["status"]["results"]["weights_sha256"] == ours["weights_sha256"]
    assert job["status"]["results"]["final_mae"] == ours["metrics"]["mae"]
    assert job["spec"]["parameters"]["global_batch_size"] == 20
    (model,) = (tmp_path / "artifacts").rglob("model.keras")
    assert model.read_bytes() == (tmp_path / "run/model.keras").read_bytes()


def test_outside_a_job_it_says_that_it_sends_nothing(monkeypatch, capsys):
    monkeypatch.delenv("MLRUN_EXEC_CONFIG", raising=False)
    MLRun().emit("start", step=0, hyperparameters={}, model_dir=None)
    assert "MLRun is sent nothing" in capsys.readouterr().out
