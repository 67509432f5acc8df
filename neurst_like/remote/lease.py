"""Keeps a second job out of a remote folder, without needing a conditional write.

Each job writes a file of its own and then looks for others, so of two at once, at least one sees
the other. A job takes over from a dead one by removing its file, which is also how a job that was
only cut off learns that it has been replaced.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from neurst_like.errors import ConfigError, TrainingError
from neurst_like.remote.folder import MissingError, RemoteFolder, StoreError
from neurst_like.remote.layout import LEASES

LIFE_SECONDS = 120.0
RENEW_SECONDS = 20.0


class LostError(TrainingError):
    """Another job has the folder now."""


class Lease:
    """The caller holds the lock on `staging`, so an earlier job that worked there has ended."""

    def __init__(self, remote: RemoteFolder, staging: Path) -> None:
        self._remote = remote
        self._name = f"{LEASES}/{uuid.uuid4().hex}"
        self._holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": _start_time(os.getpid()),
            "pid_space": _pid_space(),
            "staging": str(staging),
        }
        self._renewed = 0.0
        self._lost = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._renewed = self._write()
        done = threading.Event()
        # A thread of its own, since one upload can last longer than a lease.
        heart = threading.Thread(target=self._beat, args=(done,), name="lease", daemon=True)
        try:
            for name in self._remote.names(LEASES) - {self._name}:
                self._take_over(name)
            heart.start()
            yield
        finally:
            done.set()
            with contextlib.suppress(StoreError), self._lock:  # Left behind, it expires.
                self._lost = True
                self._remote.remove(self._name)

    def check(self) -> None:
        """Raises unless the folder is ours. It asks the store only if a renewal is overdue."""
        if self._lost or self._lapsed():
            self.renew()

    def renew(self) -> None:
        with self._lock:
            self._lost = self._lost or self._name not in self._remote.names(LEASES)
            if not self._lost:
                written = self._write()
                if self._lapsed():  # A job may have taken over between our look and our write.
                    self._lost = self._remote.names(LEASES) != {self._name}
                self._renewed = written
            if self._lost:
                raise LostError(f"Another job has taken over {self._remote.url}.")

    def _lapsed(self) -> bool:
        return time.time() - self._renewed > LIFE_SECONDS / 2

    def _write(self) -> float:
        now = time.time()
        content = json.dumps({**self._holder, "expires": now + LIFE_SECONDS})
        self._remote.write(self._name, content.encode())
        return now

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            # The uploader meets the same errors, and reports them.
            with contextlib.suppress(TrainingError):
                self.renew()

    def _take_over(self, name: str) -> None:
        try:
            other = json.loads(self._remote.read(name))
            seconds_left = other["expires"] - time.time()
            who = f"process {other['pid']} on {other['host']}"
            ended = other["pid_space"] == self._holder["pid_space"] and (
                other["staging"] == self._holder["staging"]
                or _start_time(other["pid"]) != other["started"]
            )
        except MissingError:
            return
        except (ValueError, KeyError, TypeError):  # Cut short, so its writer was killed.
            seconds_left, who, ended = 0, "", True
        if seconds_left > 0 and not ended:
            raise ConfigError(
                f"Another job ({who}) is training in {self._remote.url}. Stop it, or use another "
                f"--model_dir. If it was killed, its lease ends in {seconds_left:.0f} s."
            )
        self._remote.remove(name)


def _pid_space() -> str:
    """Where a process id means what it does here. Hosts and containers can share a name."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields[19]
