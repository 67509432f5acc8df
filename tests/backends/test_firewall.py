"""The engines' ports. `tests/cluster/test_strangers.py` tries them from another host."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from neurst_like.backends import firewall, multi_worker
from neurst_like.backends.interposing import LIBC, interposed
from neurst_like.errors import ConfigError
from support import namespaces
from support.groups import MULTI_PROCESS, groups, outcome

NOT_AN_ENGINE = Path(np.random.mtrand.__file__)
SERVE = """
import socket, subprocess, sys
from neurst_like.backends import firewall
others = [f"192.168.{n // 256}.{n % 256}" for n in range(300)]
for admitted in (others, ["10.77.0.2", *others], [*others, "10.77.0.2"], []):
    with socket.socket() as server:
        server.bind(("10.77.0.1", 0))
        firewall.admit_only(server.fileno(), admitted)
        server.listen()
        print(subprocess.call([*sys.argv[1:], str(server.getsockname()[1])]))
firewall.close_spare_sinks()
print(subprocess.check_output(["ss", "-Hltn"], text=True))
"""
CALL = """
import socket, sys
link = socket.socket()
link.settimeout(1.5)
sys.exit(link.connect_ex(("10.77.0.1", int(sys.argv[1]))) != 0)
"""


@groups(2, only=MULTI_PROCESS)
def test_a_job_on_one_machine_listens_only_on_loopback(backend, replicas):
    found = outcome(backend, replicas, "listening")
    assert {address for process in found for address in process} == {"127.0.0.1"}


def test_an_engine_that_cannot_be_guarded_starts_only_if_the_user_says_so(monkeypatch):
    with pytest.raises(ConfigError, match=r"an unknown way.*NEURST_LIKE_FIREWALL=off"):
        firewall.guard([NOT_AN_ENGINE], "127.0.0.1", [])
    monkeypatch.setenv("NEURST_LIKE_FIREWALL", "no")
    with pytest.raises(ConfigError, match="must be on or off"):
        firewall.guard([NOT_AN_ENGINE], "127.0.0.1", [])
    monkeypatch.setenv("NEURST_LIKE_FIREWALL", "off")
    firewall.guard([NOT_AN_ENGINE], "127.0.0.1", [])


def test_a_program_that_the_kernel_refuses_is_an_error_with_its_cause(monkeypatch):
    monkeypatch.setattr(firewall, "is_loopback", lambda address: False)
    too_many = [f"10.0.{n // 256}.{n % 256}" for n in range(5000)]
    with pytest.raises(ConfigError, match="failed for 5000 address"):
        firewall.guard([NOT_AN_ENGINE], "127.0.0.1", too_many)


def test_a_library_has_its_own_functions_back_after_the_block():
    """So a server that the user starts later, such as TensorFlow's profiler's, is left alone."""
    libraries = multi_worker._libraries()

    def calls_libc():
        with contextlib.ExitStack() as stack:
            return any(stack.enter_context(interposed(x, "listen", LIBC.listen)) for x in libraries)

    with firewall.guarded(libraries, "127.0.0.1", []):
        assert not calls_libc()
    assert calls_libc()


@pytest.mark.cluster
def test_a_host_is_admitted_wherever_it_is_in_a_long_list_and_no_sink_is_left():
    with namespaces.network(2) as (server, caller):
        call = caller.command(sys.executable, "-c", CALL)
        printed = subprocess.check_output(server.command(sys.executable, "-c", SERVE, *call))
    assert printed.split() == [b"1", b"0", b"0", b"1"]
