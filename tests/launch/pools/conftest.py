"""Ray and Spark run only in network namespaces with no way out: Ray probes a public address."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.commands import SMALL, alive, result, train, wait_for

MODULE = """
import pathlib, time, gin, keras

@gin.configurable
class Crawl(keras.callbacks.Callback):
    def __init__(self, until):
        super().__init__()
        self.until = pathlib.Path(until)

    def on_train_batch_end(self, batch, logs=None):
        if not self.until.exists():
            time.sleep(0.5)
"""


class Running:
    """A process on a host, with its output in a file."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            self.process = psutil.Popen(
                command,
                stdout=file,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Under nohup too.
                **options,
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, 240)
        assert condition(), self.output

    def finish(self, status=0):
        wait_for(lambda: self.process.poll() is not None, 600)
        assert self.process.returncode == status, self.output
        return self.output

    def family(self):
        return (
            [self.process, *self.process.children(recursive=True)] if alive([self.process]) else []
        )

    def hang_up(self):
        """Signals the whole process group, twice, as a terminal that closes does."""
        group = os.getpgid(self.process.pid)
        for process in alive(self.family(), lambda p: os.getpgid(p.pid) == group) * 2:
            process.send_signal(signal.SIGHUP)

    def kill(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Site:
    """A user's folder, in `home`, and the processes that a module's tests have started."""

    def __init__(self, folder, scratch):
        self.folder, self.home, self.scratch = folder, folder / "home", Path(scratch)
        self.project = self.home / "project"
        self.project.mkdir(parents=True)
        (self.project / "mine.py").write_text(MODULE)
        (self.home / "base.gin").write_text(SMALL.read_text())
        (self.project / "mine.gin").write_text("import mine\ninclude '../base.gin'\n")
        self.started = []

    def start(self, host, *command, cwd=None, **variables):
        environment = {
            **os.environ,
            "NEURST_LIKE_SECRET": "",  # The driver gives the hosts one.
            "XDG_CONFIG_HOME": str(self.folder / f"config-{len(self.started)}"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(self.scratch),  # Short, since it holds Unix sockets.
            "TMPDIR": str(self.scratch),
            "SPARK_LOCAL_IP": host.address,
            "SPARK_LOCAL_HOSTNAME": host.address,
            # Java's optimising compiler costs more than it saves in a process of a few seconds.
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            **variables,
        }
        log = self.folder / f"output-{len(self.started)}.txt"
        running = Running(host.command(*command), log, cwd=cwd or self.project, env=environment)
        self.started.append(running)
        return running

    def command(self, host, *arguments, **variables):
        return self.start(host, sys.executable, "-m", "neurst_like", *arguments, **variables)

    def reference(self, *bindings):
        """The hash of a local run in one process."""
        from neurst_like.cli.main import main

        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(self.project):
            assert main(train(folder, *bindings, gin_file="mine.gin")) == 0
            return result(folder)["weights_sha256"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        site = Site(tmp_path_factory.mktemp("site"), scratch)
        yield site
        for running in site.started:
            running.kill()
