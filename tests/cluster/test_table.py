"""Every launcher trains with every backend, and ends with the bits of one local process."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
from cluster.sites import Site, trainer

from support.groups import MULTI_PROCESS, quick_with
from support.namespaces import require, require_tool

HOROVODRUN = Path(sys.executable).with_name("horovodrun")
NO_SECRET = {"NEURST_LIKE_SECRET": ""}
slow = pytest.mark.cluster
backends = pytest.mark.parametrize("backend", [pytest.param(b, marks=slow) for b in MULTI_PROCESS])


def open_mpi(*options):
    mpirun = require_tool("mpirun.openmpi", "openmpi-bin")
    return [mpirun, *["--allow-run-as-root"] * (os.geteuid() == 0), "--oversubscribe", *options]


def mpich(*options):
    return [require_tool("mpiexec.mpich", "mpich"), *options]


@pytest.fixture(scope="module")
def early_host(tmp_path_factory):
    """It waits while the other tests run, so that the minute costs nothing."""
    with Site(tmp_path_factory.mktemp("late"), ["a", "b", "c"]) as hosts:
        command = trainer("horovod", coordinator="a:7700", hosts=3, join_timeout=3600)
        early = [hosts.start(index, [*command, f"--host_index={index}"]) for index in (2, 0)]
        yield hosts, command, early, time.monotonic()


@slow
def test_the_hosts_that_are_there_say_whom_they_wait_for(early_host):
    hosts, _, (_, chief), _ = early_host
    hosts.wait_for(lambda: "Waiting for" in chief.output)
    assert "Waiting for host 1 (the coordinator is at a:7700)." in chief.output


@quick_with("horovod")
def test_horovodrun(site, reference, backend):
    machine = site("a", loopback=True)
    command = [HOROVODRUN, "--gloo", "-np", 2, "--network-interface", "lo", *trainer(backend)]
    assert machine.trained([machine.start(0, command, **NO_SECRET)], replicas=2) == reference


@backends
@pytest.mark.parametrize("launcher", [open_mpi, mpich])
def test_mpi_from_a_machine_that_runs_no_rank(site, reference, launcher, backend):
    """As in an MPIJob: nothing in a rank's environment says where rank 0 is."""
    hosts = site("launcher", "worker-0", "worker-1")
    shell, names = hosts.remote_shell(), "worker-0,worker-1"
    if launcher is open_mpi:
        start = open_mpi("-mca", "plm_rsh_agent", shell, "-H", names, "-bind-to", "none")
    else:
        start = mpich("-launcher", "rsh", "-launcher-exec", shell, "-hosts", names)
    in_own_folder = ["sh", "-c", 'cd "../$(hostname)" && exec "$@"', "sh"]
    started = hosts.start(0, [*start, "-n", 2, *in_own_folder, *trainer(backend)], **NO_SECRET)
    assert hosts.trained([started], replicas=2, chief=1) == reference


@slow
@pytest.mark.parametrize(("launcher", "library"), [(open_mpi, "mpi.so.40"), (mpich, "mpich.so.12")])
def test_on_one_machine_a_worker_can_still_start_mpi(site, reference, launcher, library):
    machine = site("a")
    (machine.folders[0] / "with_mpi.py").write_text(
        f"import atexit, ctypes\nmpi = ctypes.CDLL('lib{library}', ctypes.RTLD_GLOBAL)\n"
        "print('MPI_Init gave', mpi.MPI_Init(None, None))\natexit.register(mpi.MPI_Finalize)\n"
    )
    started = machine.start(
        0, [*launcher("-n", 2), *trainer("horovod", "import with_mpi")], **NO_SECRET
    )
    assert machine.trained([started], replicas=2) == reference
    assert "MPI_Init gave 0" in (machine.folders[0] / "run/logs/rank-1.log").read_text()


@slow
def test_asking_open_mpi_for_rank_0s_host_does_not_spoil_mpi_init(site):
    hosts = site("launcher", "a", "b")
    code = """if True:
        import ctypes, os
        from neurst_like.cluster.launchers import pmi
        first, mpi = pmi.first_host(), ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        os.write(1, f"found {first} {mpi.MPI_Init(None, None)} {mpi.MPI_Finalize()}\\n".encode())
    """
    start = open_mpi("-mca", "plm_rsh_agent", hosts.remote_shell(), "-H", "b:2,a", "-n", 3)
    assert hosts.start(0, [*start, sys.executable, "-c", code]).expect(0).count("found b 0 0") == 3


@slow
@pytest.mark.parametrize("given", ["full names", "addresses"])
def test_open_mpi_5_with_hosts_whose_own_names_the_others_do_not_know(site, reference, given):
    mpirun = os.environ.get("NEURST_LIKE_TEST_MPIRUN5")
    require(mpirun, "needs Open MPI 5: set NEURST_LIKE_TEST_MPIRUN5 to its mpirun")
    hosts = site("launcher", "worker-0.job", "worker-1.job", short_names=False)
    names = hosts.names if given == "full names" else [host.address for host in hosts.hosts]
    start = [mpirun, "--allow-run-as-root", "--bind-to", "none", "-H", ",".join(names[1:])]
    start += ["--prtemca", "plm_ssh_agent", hosts.remote_shell(), "-n", 2]
    in_own_folder = ["sh", "-c", 'cd "../$(hostname).job" && exec "$@"', "sh"]
    started = hosts.start(
        0, [*start, *in_own_folder, *trainer("horovod", join_timeout=120)], **NO_SECRET
    )
    assert hosts.trained([started], replicas=2, chief=1) == reference


@backends
def test_tf_config(site, reference, coordinator, backend):
    machine = site("a", "b", loopback=True)
    cluster, tasks = {"worker": [coordinator, "127.0.0.1:1"]}, [("worker", 0), ("worker", 1)]
    if backend != "horovod":
        cluster = {"chief": [coordinator], "worker": ["127.0.0.1:1"]}
        tasks = [("chief", 0), ("worker", 0)]
    configs = [{"cluster": cluster, "task": {"type": role, "index": i}} for role, i in tasks]
    started = [machine.start(i, trainer(backend), TF_CONFIG=json.dumps(configs[i])) for i in (1, 0)]
    assert machine.trained(started, replicas=2) == reference


@backends
def test_volcano(site, reference, backend):
    pods = site("job-master-0.job", "job-worker-0.job")
    lists = {"VC_MASTER_HOSTS": pods.names[0], "VC_WORKER_HOSTS": pods.names[1]}
    started = [pods.start(i, trainer(backend), VC_TASK_INDEX=0, **lists) for i in (1, 0)]
    assert pods.trained(started, replicas=2) == reference


@backends
def test_sagemaker(site, reference, backend):
    hosts = site("algo-1", "algo-2")
    given = {"SM_HOSTS": json.dumps(hosts.names), "SM_MODEL_DIR": "model"}
    started = [
        hosts.start(index, trainer(backend, model_dir=None), SM_CURRENT_HOST=name, **given)
        for index, name in enumerate(hosts.names)
    ]
    assert hosts.trained(started, replicas=2, model_dir="model") == reference


@backends
def test_dmlc_roles_with_separate_server_machines(site, reference, backend):
    hosts = site("worker0", "worker1", "server0", "server1", "scheduler")
    given = {"DMLC_PS_ROOT_URI": hosts.hosts[-1].address, "DMLC_PS_ROOT_PORT": 9000}
    given |= {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 2}
    own = [{"DMLC_WORKER_ID": 0}, {"DMLC_WORKER_ID": 1}, {}, {}, {}]
    started = [
        hosts.start(index, trainer(backend), DMLC_ROLE=name.rstrip("01"), **given, **own[index])
        for index, name in enumerate(hosts.names)
    ]
    assert hosts.trained(started, replicas=2) == reference
    servers = sorted(log.name for log in hosts.folders[0].glob("run/logs/*server*"))
    if backend == "byteps":
        assert servers == ["byteps-server-server-0.log", "byteps-server-server-1.log"]
    else:
        assert not servers
        assert "no use for the cluster's servers" in started[0].output


@backends
def test_eight_replicas_on_two_hosts_started_by_hand(site, reference, backend):
    hosts = site("a", "b")
    assert hosts.trained(hosts.by_hand(trainer(backend, replicas=8)), replicas=8) == reference


@slow
def test_a_host_may_come_a_minute_late(early_host, reference):
    hosts, command, early, since = early_host
    time.sleep(max(0, since + 60 - time.monotonic()))
    late = hosts.start(1, [*command, "--host_index=1"])
    assert hosts.trained([*early, late], replicas=3) == reference
