"""A job admits only its own hosts, on every engine."""

import sys

import pytest
from cluster.sites import frozen, trainer

from support.commands import fault, result
from support.groups import MULTI_PROCESS
from support.namespaces import require_tool

pytestmark = pytest.mark.cluster

CONNECT = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as link:
        link.settimeout(1.5)
        if link.connect_ex((sys.argv[1], int(port))) == 0:
            print(port)
"""
# Holds a host's workers back, so that the other host's engine waits with its ports open.
LATE_WORKERS = """
import os, sys, time
while "neurst_like.launch.worker" in sys.orig_argv and os.path.exists(os.environ.get("HOLD", "")):
    time.sleep(0.1)
"""
PORTS_AT_THE_START = {"horovod": 2, "byteps": 3, "multi_worker_mirrored": 1}


def unprivileged(command):
    """Without any capability, root is to the kernel's network code what any user is."""
    return [require_tool("setpriv", "util-linux"), "--bounding-set=-all", *command]


def listeners(hosts, index):
    """The address and port of each listening socket on a host."""
    table = hosts.start(index, [require_tool("ss", "iproute2"), "-Hltn"]).expect(0)
    ends = [line.split()[3].rpartition(":") for line in table.splitlines()]
    return {(address, int(port)) for address, _, port in ends}


def reached(hosts, ports, on, source):
    command = [sys.executable, "-c", CONNECT, hosts.hosts[on].address, *ports]
    return set(map(int, hosts.start(source, command).expect(0).split()))


@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_another_host_reaches_no_port_of_a_job_on_one_machine(site, reference, backend):
    hosts = site("a", "outside")
    pause = fault("SIGSTOP", 7, once=hosts.root / "once")
    job = hosts.start(0, unprivileged(trainer(backend, *pause, replicas=2)), NEURST_LIKE_SECRET="")
    (rank_0,) = hosts.wait_for(lambda: frozen(job))
    addresses, ports = zip(*listeners(hosts, 0), strict=True)
    assert set(addresses) == {"127.0.0.1"}
    assert not reached(hosts, ports, on=0, source=1)
    rank_0.resume()
    assert hosts.trained([job], replicas=2) == reference
    assert not list(hosts.root.glob("config-*/*"))  # It needs no secret.


@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_a_cluster_turns_strangers_away_and_ends_with_its_own_weights(site, reference, backend):
    hosts = site("a", "b", "outside")
    own, other = hosts.root / "own", hosts.root / "other"
    for checkout in (own, other):
        checkout.mkdir()
        (checkout / "losses.py").write_text(f"NAME = {checkout.name!r}\n")
        (checkout / "mine.py").write_text("import losses\n")
    (own / "sitecustomize.py").write_text(LATE_WORKERS)
    (hold := hosts.root / "hold").touch()
    bindings = ["import mine", *fault("SIGSTOP", 7, once=hosts.root / "once")]

    def start(on, index, *more, checkout=own, **variables):
        flags = {"coordinator": "a:7700", "hosts": 2, "host_index": index}
        command = ["sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" exec "$@"', checkout]
        command += unprivileged(trainer(backend, *bindings, *more, **flags))
        return hosts.start(on, command, **variables)

    def strangers_are_turned_away():
        for secret in ("another", ""):
            assert "Set NEURST_LIKE_SECRET" in start(2, 1, NEURST_LIKE_SECRET=secret).expect(2)
        assert "its binding of Trainer.seed differs" in start(2, 1, "Trainer.seed = 5").expect(2)
        assert "its module losses differs" in start(2, 1, checkout=other).expect(2)

    def engine_ports(on):
        return {port for _, port in listeners(hosts, on)} - {7700}

    chief = start(0, 0)
    strangers_are_turned_away()  # While host 1's place is free.
    member = start(1, 1, HOLD=hold)
    hosts.wait_for(lambda: len(engine_ports(0)) == PORTS_AT_THE_START[backend])
    assert not reached(hosts, engine_ports(0), on=0, source=2)
    hold.unlink()
    (rank_0,) = hosts.wait_for(lambda: frozen(chief))
    strangers_are_turned_away()
    for on in (0, 1):
        engines = engine_ports(on)
        assert engines or (backend, on) == ("horovod", 1)  # Gloo closes each once it is connected.
        assert reached(hosts, engines, on, source=1 - on) == engines
        assert not reached(hosts, engines, on, source=2)
    assert reached(hosts, [7700], on=0, source=2)
    rank_0.resume()
    assert hosts.trained([chief, member], replicas=2) == reference
    assert "A process on 10.77.0.3 was turned away: it has another secret" in chief.output


def test_hosts_that_share_a_home_need_no_setting(site, reference, coordinator):
    machine = site("a", "b", loopback=True)
    shared = {"NEURST_LIKE_SECRET": "", "XDG_CONFIG_HOME": machine.root / "shared"}
    command = trainer("horovod", coordinator=coordinator, hosts=2)
    for started in [machine.start(i, [*command, f"--host_index={i}"], **shared) for i in (0, 1)]:
        started.expect(0)
    assert result(machine.folders[0] / "run")["weights_sha256"] == reference
    assert [path.name for path in machine.root.glob("shared/neurst-like/*")] == ["secret"]
