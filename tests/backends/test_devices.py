"""What we ask of TensorFlow, given the GPUs that it and the driver list. No GPU is used."""

import concurrent.futures
import os

import pytest
import tensorflow as tf

from neurst_like import ConfigError, Topology
from neurst_like.api.backend import Alone
from neurst_like.backends import devices, driver, horovod, multi_worker
from neurst_like.cli.commands import doctor
from neurst_like.compat.horovod import start


@pytest.fixture
def with_gpus(monkeypatch):
    """Has TensorFlow list that many GPUs, and gives the list of those that are then chosen."""

    def pretend(count):
        gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(count)]
        chosen = []
        for owner in (tf.config, tf.config.experimental):
            monkeypatch.setattr(owner, "list_physical_devices", lambda kind: gpus)
        monkeypatch.setattr(tf.config, "set_visible_devices", lambda some, _: chosen.extend(some))
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: chosen)
        monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *_: None)
        monkeypatch.setattr(
            tf.config.experimental, "get_device_details", lambda _: {"device_name": "NVIDIA H100"}
        )
        return chosen

    return pretend


@pytest.mark.parametrize(
    ("seen", "share", "index"), [(4, None, 3), (1, (0, 1), 0), (2, (1, 2), 1), (4, (0, 1), 0)]
)
def test_a_worker_and_its_horovod_script_choose_the_same_gpu(with_gpus, seen, share, index):
    chosen, topology = with_gpus(seen), Topology(local_rank=3, local_processes=4, gpu_share=share)
    devices.use_one_device(topology)
    assert Alone().device_names() == [f"GPU:{index} (NVIDIA H100)"]
    start.list_a_gpu_for_each_local_rank(topology)
    assert [tf.config.experimental.list_physical_devices("GPU")[3]] == chosen


def test_workers_that_all_see_one_gpu_are_refused(with_gpus):
    with_gpus(1)
    with pytest.raises(ConfigError, match=r"1 GPU\(s\) for 2 replicas"):
        devices.use_one_device(Topology(local_processes=2))


@pytest.mark.parametrize(("shown", "usable", "warns"), [(1, 0, True), (1, 1, False), (0, 0, False)])
def test_an_unusable_gpu_is_warned_of(with_gpus, monkeypatch, shown, usable, warns):
    with_gpus(usable)
    monkeypatch.setattr(driver, "gpus", lambda: ("NVIDIA L4",) * shown)
    assert ("neurst-like[gpu]" in (driver.unusable_gpu_warning() or "")) == warns


def test_multi_worker_takes_nccl_on_gpus_unless_told_not_to(monkeypatch):
    monkeypatch.delenv("NEURST_LIKE_COLLECTIVES", raising=False)
    assert [multi_worker.implementation(gpu) for gpu in (True, False)] == ["NCCL", "RING"]
    monkeypatch.setenv("NEURST_LIKE_COLLECTIVES", "ring")
    assert multi_worker.implementation(True) == "RING"


@pytest.mark.parametrize(("dtype", "hint"), [(tf.float32, "nccl"), (tf.int32, "ring")])
def test_multi_worker_asks_for_nccl_in_the_spelling_that_the_ops_know(dtype, hint):
    backend = object.__new__(multi_worker.MultiWorkerMirrored)
    vars(backend).update(topology=Topology(), _task=0, _device_type="GPU", _implementation="NCCL")
    graph = tf.function(backend.sum).get_concrete_function(tf.TensorSpec([2], dtype)).graph
    nodes = [node for each in graph.as_graph_def().library.function for node in each.node_def]
    (node,) = [node for node in nodes if node.op == "CollectiveReduceV2"]
    assert node.attr["communication_hint"].s.decode() == hint


@pytest.mark.parametrize(("given", "used"), [({}, "lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_horovod_keeps_the_users_interface_for_nccl(monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(horovod, "wait_until_listening", lambda address: None)
    horovod.rendezvous(Topology(1, 2, 2, coordinator="127.0.0.1:1", addresses=("127.0.0.1:2",) * 2))
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["HOROVOD_GLOO_IFACE"]) == (used, "lo")


def test_doctor_lists_gpus_and_does_not_pass_a_trial_that_ran_without_them(cli, monkeypatch):
    monkeypatch.setattr(driver, "gpus", lambda: ("NVIDIA L4",))
    monkeypatch.setattr(doctor.registry, "names", lambda: ["single"])
    status, out, _ = cli("doctor")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {"GPUs NVIDIA L4", "single works"} <= set(lines)
    assert (status, lines[-1]) == (1, "on GPUs BROKEN: single was given GPUs, but ran on CPU.")


@pytest.mark.parametrize(
    ("before", "after"), [(os.SCHED_BATCH, os.SCHED_OTHER), (os.SCHED_IDLE, os.SCHED_IDLE)]
)
def test_only_the_launchers_scheduling_policy_is_undone(before, after):
    def in_a_thread():  # Each thread has a policy of its own.
        os.sched_setscheduler(0, before, os.sched_param(0))
        devices.let_woken_threads_run()
        return os.sched_getscheduler(0)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_a_thread).result() == after
