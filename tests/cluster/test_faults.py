"""Deaths, signals and cut links, on hosts that share no folder."""

import json
import re
from pathlib import Path

import pytest
from cluster.sites import ENDLESS, frozen, saved_steps, trainer

from support import namespaces
from support.commands import alive, fault, result, wait_for
from support.groups import MULTI_PROCESS

slow = pytest.mark.cluster


@pytest.mark.cluster
def test_a_rank_is_restarted_and_a_signal_to_one_host_then_makes_all_save(site, coordinator):
    hosts = site("a", "b", loopback=True)
    killed = fault("SIGKILL", 7, rank=1, once=hosts.root / "once")
    chief, other = hosts.by_hand(trainer("byteps", *ENDLESS, *killed, max_restarts=1), coordinator)
    run = hosts.folders[0] / "run"
    hosts.wait_for(lambda: saved_steps(run))
    other.terminate()
    for started in (chief, other):
        output = started.expect(75)
        assert "rank 1 on host 1" in output.partition("was killed (SIGKILL)")[0]
        assert f"at step {saved_steps(run)[-1]}, with a checkpoint saved" in output
    assert (run / "logs/rank-1.log").read_text().count(" started at ") == 2
    assert not list(hosts.folders[1].iterdir())


@slow
def test_the_first_cause_is_shown_on_every_host(site, coordinator):
    hosts = site("a", "b", loopback=True)
    command = trainer("multi_worker_mirrored", *fault("raise", 3, rank=1))
    chief, other = (started.expect(1) for started in hosts.by_hand(command, coordinator))
    for output in (chief, other):
        assert output.partition("error: ")[2].startswith("rank 1 on host 1")
        assert "failed: ZeroDivisionError: the user's own bug" in output
    assert ("Traceback" in chief, "Traceback" in other) == (True, False)


@slow
@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_a_cut_link_names_the_host_and_two_hosts_finish_the_run(site, reference, backend):
    hosts = site("a", "b", "c")
    pause = fault("SIGSTOP", 7, once=hosts.root / "once")
    started = hosts.by_hand(trainer(backend, *pause, stall_timeout=10))
    (rank_0,) = hosts.wait_for(lambda: frozen(started[0]))
    processes = [child for each in started for child in each.children()]
    hosts.hosts[1].cut()
    rank_0.resume()
    for survivor in (started[0], started[2]):
        assert "error: Lost host 1 (b, 10.77.0.2): no word from there" in survivor.expect(1)
    assert "error: Lost host 0 (10.77.0.1)" in started[1].expect(1)
    kept = Path(started[1].output.rpartition("logs are in ")[2].strip().removesuffix("."))
    assert "record:" in (kept / "rank-1.log").read_text()
    assert not alive(processes)

    again = hosts.by_hand(trainer(backend, *pause), on=[0, 2])
    assert hosts.trained(again, replicas=2) == reference
    # A BytePS server may have the cut host's next gradient already, and then one more step ends.
    steps = "[78]" if backend == "byteps" else "7"
    assert re.search(rf"Resuming from step {steps}\.", again[0].output)


@slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_job_waits_for_the_scheduler_to_replace_a_lost_host(site, reference, coordinator, lost):
    hosts = site("a", "b", loopback=True)
    pause = fault("SIGSTOP", 7, once=hosts.root / "once")
    command = trainer("multi_worker_mirrored", *pause, max_restarts=1)

    def start(index):
        task = {"type": "worker", "index": index}
        config = {"cluster": {"worker": [coordinator, "127.0.0.1:1"]}, "task": task}
        return hosts.start(index, command, TF_CONFIG=json.dumps(config))

    started = [start(0), start(1)]
    hosts.wait_for(lambda: frozen(started[0]))
    children = started[lost].children()
    started[lost].kill()
    started[lost].wait()
    wait_for(lambda: not alive(children))
    started[lost] = start(lost)
    assert f"warning: Lost host {lost}" in started[1 - lost].expect(0)
    assert "Resuming from step 6." in started[0].expect(0)
    assert result(hosts.folders[0] / "run")["weights_sha256"] == reference


@slow
@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_the_engine_keeps_to_the_chosen_interface(site, backend):
    hosts = site("a", "b")
    with namespaces.second_network(hosts.hosts) as fast:
        wide = ("small_model.units = 20000", "Trainer.train_steps = 4")
        for started in hosts.by_hand(trainer(backend, *wide, interface="eth1")):
            started.expect(0)
        gradients = 4 * 20000 * 7 * 8
        for chosen, other in zip(fast, hosts.hosts, strict=True):
            assert chosen.sent_bytes() > gradients / 4 > 10 * other.sent_bytes()


@slow
def test_a_job_goes_on_without_a_lost_host_and_takes_it_back(site, reference, coordinator):
    hosts = site("a", "b", loopback=True)
    pause = fault("SIGSTOP", 7, rank=1, once=hosts.root / "once")
    callbacks = ["import support.deaths", "Trainer.callbacks = [@Fault(), @Dawdles()]"]
    flags = {"min_replicas": 1, "coordinator": coordinator, "hosts": 2}
    command = trainer("byteps", *pause, *callbacks, **flags)
    other, chief = (hosts.start(index, [*command, f"--host_index={index}"]) for index in (1, 0))
    hosts.wait_for(lambda: frozen(other))
    other.kill()
    other.wait()
    hosts.wait_for(lambda: "Going on with 1" in chief.output.partition("Lost host 1")[2])
    hosts.start(1, [*command, "--host_index=1"]).expect(0)
    output = chief.expect(0)
    assert "Resuming from step 7." in output
    assert "Taking host 1" in output.partition("Lost host 1")[2]
    finished = result(hosts.folders[0] / "run")
    assert (finished["replicas"], finished["weights_sha256"]) == (2, reference)
