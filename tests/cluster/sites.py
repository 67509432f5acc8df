"""Hosts with their own names and folders, and the processes that a test starts on them."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile

import psutil

from support import namespaces
from support.commands import SMALL, alive, result, wait_for

SECRET = "only for tests"
ENDLESS = ("Trainer.train_steps = 10000000", "Trainer.checkpoint_steps = 50")


def trainer(backend, *bindings, model_dir="run", **flags):
    """The one command that every launcher is given."""
    flags |= {"backend": backend, "gin_file": SMALL, "model_dir": model_dir}
    return [
        *(sys.executable, "-m", "trainer"),
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
        *(f"--gin_param={binding}" for binding in bindings),
    ]


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal())


def frozen(started):
    return [child for child in alive(started.children()) if child.status() == "stopped"]


class Started(psutil.Popen):
    def __init__(self, command, log, **options):
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
            super().__init__(list(map(str, command)), **streams, **options)
        self.log = log

    @property
    def output(self):
        return self.log.read_text()

    def expect(self, status):
        """Waits for the end, and returns the output."""
        with contextlib.suppress(psutil.TimeoutExpired):
            self.wait(240)
        assert self.returncode == status, self.output
        return self.output


class Site:
    """Each name is a host in a network namespace, or with `loopback` only a folder.

    As on Debian, a host's own name means 127.0.1.1 to it. Without `short_names`, hosts know each
    other by their full names only, as Kubernetes' pods do. All have `SECRET`, and none has
    another's configuration folder.
    """

    def __init__(self, folder, names, loopback=False, short_names=True):
        self._short_names = short_names
        self.root, self.names, self.loopback = folder, names, loopback
        self.folders = [folder / name for name in names]
        self.hosts = []
        self._started = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        # Short, since MPI puts sockets in it.
        self._temporary = self._stack.enter_context(tempfile.TemporaryDirectory())
        for folder in self.folders:
            folder.mkdir()
        if not self.loopback:
            self.hosts = self._stack.enter_context(namespaces.network(len(self.names)))
            for index in range(len(self.names)):
                self._write_entrance(index)
        return self

    def __exit__(self, *_):
        with self._stack:
            for started in alive(self._started):
                for process in [*started.children(recursive=True), started]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                started.wait()

    def start(self, index, command, **environment):
        entrance = [] if self.loopback else [self.root / f"enter-{self.names[index]}"]
        log = self.root / f"output-{len(self._started)}.txt"
        own = {"NEURST_LIKE_SECRET": SECRET, "XDG_CONFIG_HOME": self._config_folder(index)}
        environment = os.environ | {name: str(value) for name, value in (own | environment).items()}
        environment["TMPDIR"] = self._temporary
        started = Started([*entrance, *command], log, cwd=self.folders[index], env=environment)
        self._started.append(started)
        return started

    def by_hand(self, command, coordinator=None, on=None):
        """Starts a host on each of `on`, the chief last."""
        on = on or range(len(self.names))
        coordinator = coordinator or f"{self.hosts[on[0]].address}:7700"
        flags = [f"--coordinator={coordinator}", f"--hosts={len(on)}"]
        places = reversed(list(enumerate(on)))
        return [self.start(at, [*command, *flags, f"--host_index={i}"]) for i, at in places][::-1]

    def remote_shell(self):
        """Takes ssh's place for an MPI launcher."""
        path = self.root / "remote-shell"
        enter = f'{shlex.quote(str(self.root))}/"enter-$host"'
        return _script(path, f'host=$1; shift; exec {enter} sh -c "$*"')

    def trained(self, started, replicas, chief=0, model_dir="run"):
        """Waits for the job, checks that only the chief wrote files, and returns the hash."""
        for process in started:
            process.expect(0)
        folder = self.folders[chief] / model_dir
        assert result(folder)["replicas"] == replicas
        for rank in range(replicas):
            assert "record:" in (folder / f"logs/rank-{rank}.log").read_text()
        assert [f for f in self.folders if any(f.iterdir())] == [self.folders[chief]]
        return result(folder)["weights_sha256"]

    def wait_for(self, condition):
        """Fails at once if a process fails meanwhile."""

        def met():
            for started in self._started:
                assert started.returncode is not None or not started.poll(), started.output
            return condition()

        return wait_for(met, seconds=240)

    def _config_folder(self, index):
        return self.root / f"config-{self.names[index]}"

    def _write_entrance(self, index):
        name, lines = self.names[index], ["127.0.0.1 localhost"]
        for other, host in zip(self.names, self.hosts, strict=True):
            address = "127.0.1.1" if other == name else host.address
            short = other.partition(".")[0] if self._short_names or other == name else ""
            lines.append(f"{address} {other} {short}")
        hosts_file = self.root / f"hosts-{name}"
        hosts_file.write_text("\n".join(lines) + "\n")
        inside = (
            f"hostname {name.partition('.')[0]} && export HOSTNAME=$(hostname) && "
            f"export XDG_CONFIG_HOME={shlex.quote(str(self._config_folder(index)))} && "
            f"mount --bind {shlex.quote(str(hosts_file))} /etc/hosts && "
            f'cd {shlex.quote(str(self.folders[index]))} && exec "$@"'
        )
        command = self.hosts[index].command("unshare", "--uts", "--mount", "sh", "-c", inside, "sh")
        for known_as in (name, name.partition(".")[0], self.hosts[index].address):
            _script(self.root / f"enter-{known_as}", f'exec {shlex.join(command)} "$@"')


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
