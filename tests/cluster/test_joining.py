"""What goes wrong before training begins. It is all said before TensorFlow has been imported."""

import json
import os
import socket

import pytest
from cluster.sites import saved_steps, trainer
from cluster.test_detection import HYDRA, OPEN_MPI, SAGEMAKER, SRUN, tf_config

from neurst_like.backends.launchers import ALL
from neurst_like.cli.commands import doctor
from neurst_like.cluster.launchers import sagemaker
from neurst_like.cluster.launchers.detection import ByHand, detect
from neurst_like.cluster.topology import split_address
from support.commands import SMALL, result

ONE_NODE = SRUN | {"SLURM_STEP_NODELIST": "n01", "SLURM_STEP_TASKS_PER_NODE": "3"}
BACKEND = "multi_worker_mirrored"


@pytest.fixture
def under(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda environment: [monkeypatch.setenv(*item) for item in environment.items()]


@pytest.mark.parametrize(
    ("environment", "flags", "phrase"),
    [
        (SRUN, [], "The single backend runs in one process, and this is one of 3"),
        (SRUN, ["--backend=mirrored"], "pass --hosts=1 to have each train alone"),
        (HYDRA, [f"--backend={BACKEND}", "--replicas=6"], "the launcher started 3 process(es)"),
        (SAGEMAKER, [f"--backend={BACKEND}", "--replicas=4"], "a multiple of its 3 hosts"),
        (SAGEMAKER, [f"--backend={BACKEND}", "--interface=l0"], "no interface 'l0'"),
        ({"SLURM_PROCID": "1"}, [], "SLURM_STEP_ID is not set"),
    ],
)
def test_a_job_that_does_not_fit_its_launcher_makes_no_file(
    cli, under, tmp_path, environment, flags, phrase
):
    under(environment)
    done = cli("train", f"--gin_file={SMALL}", *flags)
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert phrase in done.err


def test_doctor_says_what_was_detected_and_why(cli, under, monkeypatch):
    monkeypatch.setattr(doctor.registry, "names", list)
    under(SRUN | OPEN_MPI)
    done = cli("doctor")
    assert done.status == 0
    assert "mpi, because of OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3" in done.out
    assert "slurm (SLURM_STEP_ID=0" in done.out.partition("outranks")[2]
    monkeypatch.delenv("OMPI_COMM_WORLD_SIZE")
    done = cli("doctor")
    assert done.status == 1
    assert "OMPI_COMM_WORLD_SIZE is not set" in done.out


def test_sagemakers_channel_is_the_data_and_its_folders_take_the_run(
    cli, under, tmp_path, monkeypatch
):
    monkeypatch.setattr(sagemaker, "CHECKPOINTS", tmp_path / "durable")
    sagemaker.CHECKPOINTS.mkdir()
    (tmp_path / "job.gin").write_text(
        f"include '{SMALL}'\nDATA = %gin.REQUIRED\nsmall_model.activation = %DATA\n"
    )
    alone = {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1"}
    under(alone | {"SM_MODEL_DIR": str(tmp_path / "model"), "SM_CHANNEL_TRAINING": "softsign"})
    done = cli("train", "--gin_file=job.gin", "--gin_param=Trainer.train_steps = 1")
    assert done.status == 0, done.err
    assert result(tmp_path / "model")["step"] == 1
    assert "DATA = 'softsign'" in (tmp_path / "model/config.gin").read_text()
    assert (tmp_path / "model/model.keras").is_file()
    assert saved_steps(tmp_path / "durable") == [1]


def test_a_batch_script_that_forgets_srun_is_told_so(cli, under):
    under({"SLURM_PROCID": "0", "SLURM_JOB_NUM_NODES": "4"})
    done = cli("train", f"--gin_file={SMALL}", "--gin_param=import nowhere")
    assert "warning: Only one of the job's 4 nodes will train. Start this with srun." in done.err


def test_a_task_that_never_comes_is_named_to_all_though_its_first_port_is_taken(site):
    machine = site("a", "b", loopback=True)
    job = ONE_NODE | {"SLURM_JOB_ID": str(os.getpid())}
    ports = detect(job, ByHand(), ALL).ports
    with socket.socket() as another_program:
        another_program.bind(("127.0.0.1", ports[0]))
        another_program.listen()
        member = machine.start(1, trainer(BACKEND), **job)
        with another_program.accept()[0] as call:
            call.shutdown(socket.SHUT_WR)
            assert call.recv(64) == b""  # It is told nothing.
        another_program.shutdown(socket.SHUT_RD)  # It stops listening, and keeps the port.
        first = job | {"SLURM_PROCID": 0}
        chief = machine.start(0, trainer(BACKEND, join_timeout=3), **first)
        for started in (chief, member):
            assert "error: rank 2 (n01) did not join within 3 s" in started.expect(1)
    assert f":{ports[0]})" not in chief.output


def test_a_chief_that_never_comes_is_named(cli, under, coordinator):
    under(tf_config("worker", 1, worker=[coordinator, "127.0.0.1:1"]))
    done = cli(*["train", *trainer(BACKEND, join_timeout=1)[3:]])
    assert done.status == 1
    assert f"host 0 ({coordinator}) did not join within 1 s" in done.err
    assert "Connection refused" in done.err


def test_a_port_in_use_is_refused_at_once(cli, under):
    under({})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = cli("train", *trainer(BACKEND, coordinator=address, hosts=2, host_index=0)[3:])
    assert done.status == 2
    assert f"Can't listen at {address}: another program has the port" in done.err


def test_callers_that_are_not_of_the_job_are_turned_away_and_the_chief_waits_on(
    cli, site, under, coordinator
):
    machine = site("a", loopback=True)
    flags = {"coordinator": coordinator, "hosts": 2}
    chief = machine.start(0, trainer(BACKEND, host_index=0, **flags))
    done = cli("train", *trainer("horovod", host_index=1, **flags)[3:])
    assert done.status == 2
    assert f"its --backend is horovod, and the job's is {BACKEND}" in done.err

    hello = json.dumps({"event": "hello", "terms": 1, "role": 2, "index": 3, "offer": 4})
    for noise in ("GET /health HTTP/1.1\r\n\r\n", "[]\n", f"{hello}\n"):
        with socket.create_connection(split_address(coordinator), timeout=60) as stray:
            stray.sendall(noise.encode())
            assert b"greeting" in stray.makefile("rb").read()

    under(tf_config("worker", 1, worker=[coordinator, "127.0.0.1:1"]))
    done = cli("train", *trainer(BACKEND, join_timeout=1)[3:])
    assert "another job or program has the port" in done.err

    chief.terminate()
    assert "Ended by a signal, while waiting for host 1." in chief.expect(1)
