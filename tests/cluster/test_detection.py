"""From a launcher's variables to each worker's topology, with no process started."""

import json
from pathlib import Path

import pytest

from neurst_like.backends.launchers import ALL
from neurst_like.cluster.launchers import sagemaker, slurm
from neurst_like.cluster.launchers.detection import ByHand, detect
from neurst_like.cluster.launchers.tf_config import exit_status
from neurst_like.errors import ConfigError
from neurst_like.launch.job import Job
from neurst_like.launch.local import placement, plan


def tf_config(role, index, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


def pod(name):
    return {"HOSTNAME": name, "JOB_COMPLETION_INDEX": name.rpartition("-")[2]}


# Each describes the second of three processes, and holds nothing that it could do without.
HOROVODRUN = {
    "HOROVOD_RANK": "1",
    "HOROVOD_SIZE": "3",
    "HOROVOD_GLOO_RENDEZVOUS_ADDR": "driver",
    "HOROVOD_GLOO_RENDEZVOUS_PORT": "4000",
}
DMLC = {
    "DMLC_ROLE": "worker",
    "DMLC_WORKER_ID": "1",
    "DMLC_NUM_WORKER": "3",
    "DMLC_NUM_SERVER": "2",
    "DMLC_PS_ROOT_URI": "root",
    "DMLC_PS_ROOT_PORT": "9000",
}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3", "PMIX_NAMESPACE": "77"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "3", "PMI_FD": "6"}
TF_CONFIG = tf_config("worker", 0, worker=["b:2222", "c:2222"], chief=["a:2222"])
SRUN = {
    "SLURM_JOB_ID": "12",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "n[01-02]",
}
VOLCANO = {"VC_TASK_INDEX": "1", "VC_WORKER_HOSTS": "j-worker-0.j,j-worker-1.j,j-worker-2.j"}
TRAINER = {
    "PET_NNODES": "3",
    "PET_NODE_RANK": "1",
    "PET_MASTER_ADDR": "j-node-0-0.j",
    "PET_MASTER_PORT": "29500",
}
TRAINER_JAX = {
    "JAX_NUM_PROCESSES": "3",
    "JAX_PROCESS_ID": "1",
    "JAX_COORDINATOR_ADDRESS": "j-node-0-0.j:29500",
}
SAGEMAKER = {"SM_HOSTS": '["algo-1", "algo-2", "algo-3"]', "SM_CURRENT_HOST": "algo-2"}
BY_PRECEDENCE = [
    (HOROVODRUN, "horovodrun", "http://driver:4000", True),
    (DMLC, "dmlc", "http://root:9000", False),
    (OPEN_MPI, "mpi", "pmix", True),
    (HYDRA | {"MPI_LOCALNRANKS": "1"}, "mpi", "pmi", True),
    (TF_CONFIG, "tf_config", "a", False),
    (SRUN, "slurm", "n01", True),
    (TRAINER, "kubeflow_trainer", "j-node-0-0.j", False),
    (TRAINER_JAX, "kubeflow_trainer", "j-node-0-0.j", False),
    (VOLCANO, "volcano", "j-worker-0.j", False),
    (SAGEMAKER, "sagemaker", "algo-1", False),
]


def found(environment, **flags):
    return detect(environment, ByHand(**flags), ALL)


@pytest.mark.parametrize(("environment", "launcher", "chief", "per_rank"), BY_PRECEDENCE)
def test_each_launcher_gives_a_place_and_a_way_to_the_chief(environment, launcher, chief, per_rank):
    place = found(environment)
    assert (place.launcher, place.index, place.hosts, place.per_rank) == (launcher, 1, 3, per_rank)
    assert (place.directory or place.coordinator) == chief
    assert any(name in place.evidence for name in environment)


@pytest.mark.parametrize("first", range(len(BY_PRECEDENCE)))
def test_a_launcher_wins_over_those_that_it_can_run_inside(first):
    environment = {k: v for given, *_ in BY_PRECEDENCE[first:] for k, v in given.items()}
    assert found(environment).launcher == BY_PRECEDENCE[first][1]
    by_hand = found(environment, coordinator="h:7", host_index=4, hosts=5)
    assert (by_hand.launcher, by_hand.index, by_hand.hosts) == ("flags", 4, 5)
    assert (by_hand.coordinator, list(by_hand.ports)) == ("h", [7])
    assert found(environment, hosts=1).alone


@pytest.mark.parametrize(
    ("environment", "lacking"),
    [
        (environment, name)
        for environment in (HOROVODRUN, DMLC, OPEN_MPI, HYDRA, SRUN, TRAINER, VOLCANO, SAGEMAKER)
        for name in environment
    ],
)
@pytest.mark.parametrize("how", ["unset", "empty"])
def test_a_half_set_environment_is_an_error(environment, lacking, how):
    half = {name: value for name, value in environment.items() if name != lacking}
    with pytest.raises(ConfigError, match=f"{lacking}|_HOSTS is set|--coordinator"):
        found(half | ({lacking: ""} if how == "empty" else {}))


@pytest.mark.parametrize(
    ("environment", "phrase"),
    [
        (HOROVODRUN | {"HOROVOD_RANK": "3"}, "HOROVOD_RANK must be a whole number from 0 to 2"),
        (HOROVODRUN | {"HOROVOD_ELASTIC": "1"}, "elastic mode is not supported"),
        (DMLC | {"DMLC_ROLE": "joint"}, "worker, server or scheduler"),
        (DMLC | {"DMLC_PS_ROOT_PORT": "70000"}, "from 1 to 65535"),
        (DMLC | {"BYTEPS_LOCAL_SIZE": "4"}, "leave out bpslaunch"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "many"}, "OMPI_COMM_WORLD_SIZE must be"),
        ({"PMI_PORT": "a:1", "PMI_ID": "0"}, "PMI_SIZE is not set"),
        (tf_config("ps", 0, worker=["a:1"], ps=["b:1"]), "No other role is used"),
        (tf_config("worker", 2, worker=["a:1", "b:1"]), "makes this process worker 2"),
        (tf_config("worker", 0, worker=["a"]), "host:port"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[01-"}, "not a list of nodes"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[3-1]"}, "runs backwards"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, "does not fit"),
        (SRUN | {"SLURM_DISTRIBUTION": "arbitrary"}, "--coordinator=HOST:PORT"),
        (VOLCANO | {"VC_WORKER_NUM": "4"}, "VC_WORKER_HOSTS lists 3"),
        (VOLCANO | {"VC_PS_HOSTS": "j-ps-0.j", "HOSTNAME": "x"}, "no task lists this pod"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "algo-9"}, "not one of SM_HOSTS"),
        (SAGEMAKER | {"SM_HOSTS": "algo-1,algo-2"}, "not a JSON list"),
        (TRAINER | {"TORCHELASTIC_RUN_ID": "none"}, "torchrun started this process"),
        (pod("j-workers-0-1"), "JobSet, which would each train alone"),
        (pod("j-workers-1-0"), "JobSet, which would each train alone"),
        (SRUN | tf_config("worker", 0, worker=["a:1"]), "would each train alone"),
    ],
)
def test_a_contradiction_is_named(environment, phrase):
    with pytest.raises(ConfigError, match=phrase):
        found(environment)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"hosts": 2}, "Add --coordinator and --host_index"),
        ({"host_index": 0, "coordinator": "a:1"}, "Add --hosts"),
        ({"coordinator": "a:1"}, "no launcher started this process"),
        ({"interface": "eth0"}, "no launcher started this process"),
        ({"coordinator": "a", "host_index": 0, "hosts": 2}, "host:port"),
        ({"coordinator": "a:1", "host_index": 2, "hosts": 2}, "from 0 to 1"),
    ],
)
def test_half_of_the_flags_is_an_error(flags, phrase):
    with pytest.raises(ConfigError, match=phrase):
        found({}, **flags)


def test_flags_can_move_the_coordinator_and_the_interface_of_a_detected_launcher():
    place = found(HOROVODRUN | {"HOROVOD_GLOO_IFACE": "eth0"}, coordinator="h:7", interface="ib0")
    assert (place.index, place.coordinator, place.port) == (1, "h", 7)
    assert (place.directory, place.interface) == ("", "ib0")


@pytest.mark.parametrize("step", ["", "4294967290", "-5", "-6"])
def test_a_batch_script_or_sallocs_shell_is_no_cluster(step):
    shell = {"SLURM_JOB_ID": "12", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    assert not found(shell | {"SLURM_STEP_ID": step, "SLURM_STEPID": step}).launcher


def test_a_jobsets_pod_knows_its_index_and_is_told_the_rest():
    place = found(pod("j-workers-0-2"), hosts=3, coordinator="j-workers-0-0.j:7700")
    assert (place.index, place.hosts, place.coordinator) == (2, 3, "j-workers-0-0.j")
    assert found(pod("j-workers-0-2"), hosts=1).alone
    assert found(pod("j-node-0-1") | TRAINER).hosts == 3
    with pytest.raises(ConfigError, match="Add --host_index"):  # Each of its Jobs has a pod 0.
        found(pod("j-workers-1-0"), hosts=3, coordinator="j-workers-0-0.j:7700")


@pytest.mark.parametrize("name", ["j-workers-0-0", "my-sweep-3", "my-cron-29120400-3"])
def test_a_lone_pod_or_one_of_a_plain_indexed_job_trains_by_itself(name):
    assert found(pod(name)).alone


@pytest.mark.parametrize(
    ("address", "stopped"),
    [("j-worker-0.ns.svc:2222", 143), ("j-worker-0.ns.svc.cluster.local:2222", 143), ("a:1", 75)],
)
def test_a_tfjobs_pod_that_has_saved_exits_with_a_status_that_is_retried(address, stopped):
    environment = tf_config("worker", 0, worker=[address])
    assert [exit_status(environment, status) for status in (75, 0, 1, 2)] == [stopped, 0, 1, 2]


def test_the_pmi_variables_of_srun_do_not_make_it_mpiexec():
    assert found(SRUN | HYDRA).launcher == "slurm"


def test_ranks_on_one_machine_meet_on_loopback():
    assert found(OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}).coordinator == "127.0.0.1"
    assert found(SRUN | {"SLURM_STEP_NODELIST": "n01"}).coordinator == "127.0.0.1"


def test_sagemakers_mpi_mode_needs_no_look_up():
    place = found(OPEN_MPI | SAGEMAKER)
    assert (place.launcher, place.coordinator, place.directory) == ("mpi", "algo-1", "")


@pytest.mark.parametrize(
    ("node_list", "nodes"),
    [
        ("n[01-03,07]", "n01 n02 n03 n07"),
        ("gpu9,n[8-10],login-a", "gpu9 n8 n9 n10 login-a"),
        ("r[1-2]n[098,100].ib", "r1n098.ib r1n100.ib r2n098.ib r2n100.ib"),
    ],
)
def test_node_lists_are_expanded(node_list, nodes):
    assert slurm.expand(node_list) == nodes.split()


@pytest.mark.parametrize(
    ("distribution", "nodes"), [("block", "a a b b c"), ("cyclic", "a b c a b"), ("plane", "")]
)
def test_uneven_tasks_are_named_by_their_nodes(distribution, nodes):
    layout = {"SLURM_STEP_NODELIST": "a,b,c", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
    layout |= {"SLURM_STEP_NUM_TASKS": "5", "SLURM_DISTRIBUTION": distribution}
    assert found(SRUN | layout).names == tuple(nodes.split())


def test_another_step_or_a_requeue_is_another_job():
    changes = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_JOB_ID": "13"}]
    assert len({found(SRUN | change).job for change in changes}) == len(changes)
    assert found(SRUN).ports == found(SRUN | {"SLURM_PROCID": "2"}).ports


def test_volcano_puts_the_master_first_and_finds_its_task_by_the_pods_name():
    tasks = {"VC_A_HOSTS": "j-a-0.j,j-a-1.j", "VC_MASTER_HOSTS": "j-master-0.j"}
    pods = [("j-master-0", "0"), ("j-a-0", "0"), ("j-a-1", "1")]
    places = [found(tasks | {"HOSTNAME": pod, "VK_TASK_INDEX": index}) for pod, index in pods]
    assert [(place.index, place.hosts) for place in places] == [(0, 3), (1, 3), (2, 3)]


def test_sagemakers_channels_are_macros_and_must_be_whole_on_every_host():
    channels = {"SM_CHANNEL_TRAIN": "/in/train", "SM_CHANNEL_TEST": "/in/test"}
    assert sagemaker.macros(channels) == channels | {"DATA": "/in/train"}
    assert sagemaker.macros({"SM_CHANNEL_X": "/in/x"})["DATA"] == "/in/x"
    sharded = json.dumps({"train": {"S3DistributionType": "ShardedByS3Key"}})
    with pytest.raises(ConfigError, match="Use FullyReplicated"):
        sagemaker.macros(channels | {"SM_INPUT_DATA_CONFIG": sharded})


def parts(environment, offers, backend="byteps"):
    replicas = sum(offer.workers for offer in offers)
    job = Job(backend, replicas, "a:b", Path(), cluster=found(environment))
    return [plan.part(job, offers, place, 0) for place in range(len(offers))]


def test_processes_on_one_machine_share_out_its_cpus_and_gpus_and_one_server(monkeypatch):
    monkeypatch.setattr(placement, "given_cpus", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(placement, "cpu_quota", lambda: None)
    offers = [
        plan.Offer("n01", "10.0.0.1", [50, 51], cpus=1, gpus=1),
        plan.Offer("n02", "10.0.0.2", [60, 61], cpus=2, gpus=2),
        plan.Offer("n01", "127.0.0.1", [70, 71], cpus=1, gpus=1),
    ]
    planned = parts(SRUN, offers)
    topologies, affinities = zip(*(part.workers[0] for part in planned), strict=True)
    assert {t.addresses for t in topologies} == {("10.0.0.1:51", "10.0.0.2:61", "10.0.0.1:71")}
    assert {(t.coordinator, t.launcher) for t in topologies} == {("10.0.0.1:50", "slurm")}
    places = [(t.rank, t.local_rank, t.local_processes) for t in topologies]
    assert places == [(0, 0, 2), (1, 0, 1), (2, 1, 2)]
    assert [each.cpus for each in affinities] == [(0, 1), (0, 1, 2, 3), (2, 3)]
    assert [len(part.services) for part in planned] == [2, 1, 0]


def test_a_task_that_has_a_gpu_to_itself_takes_it_and_keeps_its_local_rank():
    offers = [plan.Offer("n01", "10.0.0.1", [50, 51 + n], cpus=n, gpus=n) for n in range(3)]
    topologies = [part.workers[0][0] for part in parts(SRUN, offers)]
    assert [(t.gpu_index, t.gpus_needed) for t in topologies] == [(0, 1)] * 3
    assert [(t.local_rank, t.local_processes) for t in topologies] == [(0, 3), (1, 3), (2, 3)]


def test_the_clusters_own_servers_replace_those_beside_the_workers():
    offers = [plan.Offer("m", f"10.0.0.{n}", [50, 51][: 1 + (n < 3)], n, n) for n in range(6)]
    services = [[s.environment for s in part.services] for part in parts(DMLC, offers)]
    started = [(e["DMLC_ROLE"], e["DMLC_NODE_HOST"]) for each in services for e in each]
    assert started == [("scheduler", "10.0.0.0"), ("server", "10.0.0.4"), ("server", "10.0.0.5")]
    assert {e["DMLC_NUM_SERVER"] for each in services for e in each} == {"2"}
