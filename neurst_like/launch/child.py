"""One process of a job, which can't outlive the launcher."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from neurst_like import files

LINK = "NEURST_LIKE_LINK"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_PR_SET_PDEATHSIG = 1
_TAIL_BYTES = 4096
_TAIL_LINES = 12


class Child:
    """A worker, which has a rank and a link to the launcher, or a service, which has neither."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_dir: Path,
        rank: int | None = None,
        cpus: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.rank = rank
        self.log = log_dir / f"{name.replace(' ', '-')}.log"
        self.link: socket.socket | None = None
        self._unread = b""
        environment = {**os.environ, **environment}
        prctl, launcher = ctypes.CDLL(None).prctl, os.getpid()

        def prepare() -> None:
            # The kernel kills the child when the launcher goes, even by kill -9.
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != launcher:
                os._exit(1)
            # Held back until a worker is ready to save. A service never takes them: schedulers
            # signal every process, and the workers need the servers to agree on a last step.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            if cpus:
                os.sched_setaffinity(0, cpus)
                # An engine's threads then wait their turn instead of breaking into the step.
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

        with contextlib.ExitStack() as stack:
            with files.writing(self.log):
                log_dir.mkdir(parents=True, exist_ok=True)
                log = stack.enter_context(self.log.open("ab"))
            self._log_start = log.tell()
            inherited = []
            if rank is not None:
                self.link, theirs = socket.socketpair()
                inherited.append(stack.enter_context(theirs).fileno())
                environment[LINK] = str(theirs.fileno())
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=inherited,
                start_new_session=True,
                preexec_fn=prepare,
            )

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived. It never waits."""
        while self.link:
            try:
                data = self.link.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            if not data:
                self.link.close()
                self.link = None
            self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def ask_to_stop(self) -> None:
        if self.link:
            with contextlib.suppress(OSError):
                self.link.send(b"stop\n", socket.MSG_DONTWAIT)

    def status(self) -> int | None:
        """The exit status, negative for a signal. The child is not reaped, so its id stays ours."""
        ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def is_suspended(self) -> bool:
        stat = Path(f"/proc/{self.process.pid}/stat").read_text()
        return stat.rpartition(")")[2].split()[0] in "Tt"

    def kill(self) -> None:
        """Ends the process, and any that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        if self.link:
            self.link.close()

    def log_tail(self) -> str:
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
