"""The driver and its hosts, with threads for nodes. Each host runs the real command."""

import concurrent.futures
import re

import pytest

from neurst_like.console import Console
from neurst_like.errors import ConfigError, TrainingError
from neurst_like.launch.pools import attempt
from neurst_like.launch.pools.driver import drive
from neurst_like.launch.pools.pool import Pool
from neurst_like.launch.pools.project import Project
from neurst_like.launch.pools.work import Request, Work
from neurst_like.launch.signals import StopRequests

BROKEN_HOST_1 = """
import os, sys
if "--host_index=1" in sys.orig_argv:
    os.write(2, b"libcuda.so.1 is damaged\\nand has no newline")
    os._exit(3)
"""


class Threads(Pool):
    address, cpus, resources = "127.0.0.1", 1, "a thread"

    def room(self):
        return 2

    def start(self, hosts, function):
        self._executor = concurrent.futures.ThreadPoolExecutor()
        self._calls = [self._executor.submit(function, index, "") for index in range(hosts)]

    def failure(self):
        return next((repr(call.exception()) for call in self._calls if call.done()), None)

    def end(self, lost):
        self.close()
        assert [call.result() for call in self._calls] == [None] * len(self._calls)

    def close(self):
        self._executor.shutdown()


def run(folder, hosts, command, *arguments, files=()):
    request = Request("ray", "multi_worker_mirrored", hosts)
    work = Work(request, command, arguments, Project(str(folder), dict(files)))
    attempt.Attempt(work, Threads(), hosts, Console(), StopRequests()).run()


def test_a_hosts_error_arrives_whole_and_is_not_printed_too(tmp_path, capsys):
    sent = {str(tmp_path / "only_sent.gin"): b"DATA = /a/b\n"}
    with pytest.raises(ConfigError, match=r"^On host 0 \(.*\): .*only_sent.gin, line 1") as caught:
        run(tmp_path, 1, "train", "--gin_file=only_sent.gin", files=sent)
    assert "text is in quotes" in str(caught.value)
    assert capsys.readouterr() == ("", "")


def test_a_host_that_fails_without_an_error_has_its_stderr_shown(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_HOST_1)
    (tmp_path / "script.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(attempt, "_COLLECT_SECONDS", 0)
    with pytest.raises(TrainingError, match=r"^On host 1 .*exited with 3") as caught:
        run(tmp_path, 2, "run", "script.py")
    assert caught.value.exit_status == 3
    shown = capsys.readouterr().err
    assert shown == "host 1: libcuda.so.1 is damaged\nhost 1: and has no newline\n"


@pytest.mark.parametrize(
    ("flags", "warnings"),
    [
        ({}, []),
        ({"max_restarts": 1}, ["Restarting (1 of 1)."]),
        ({"min_replicas": 1, "max_restarts": 1}, ["Restarting."] * 5 + ["Restarting (1 of 1)."]),
    ],
)
def test_a_lost_host_is_replaced_as_often_as_under_any_launcher(
    tmp_path, monkeypatch, capsys, flags, warnings
):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(Request, "pool", lambda request: Threads())
    work = Work(Request("ray", "horovod", 2, **flags), "run", [], Project(str(tmp_path), {}))
    with pytest.raises(TrainingError, match=r"Lost host .*: it died of signal 9"):
        drive(work, Console())
    assert re.findall(r"Restarting.*", capsys.readouterr().err) == warnings
