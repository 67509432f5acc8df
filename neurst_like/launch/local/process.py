"""Child processes that can't outlive the launcher."""

import contextlib
import ctypes
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import psutil

from neurst_like.launch.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TAIL_BYTES = 1 << 16
_TAIL_LINES = 12
_STACK_LINES = 5
_LINE_WIDTH = 400
_prctl = ctypes.CDLL(None).prctl
_adopters, _counting = 0, threading.Lock()


class Process:
    """A child that leads its own session, with the file that takes its output."""

    def __init__(self, name: str, pid: int, log: IO[bytes], log_start: int) -> None:
        self.name = name
        self.pid = pid
        self.log = log
        self._log_start = log_start

    def status(self) -> int | None:
        """The exit status, negative for a signal. The child is not reaped, so its id stays ours."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def is_suspended(self) -> bool:
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def kill(self) -> None:
        """Ends the process, and any that it started."""
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                send(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._reap()
        self.log.close()

    def describe_exit(self, out_of_memory: bool = False) -> str:
        """How the process ended, with the end of its log.

        Args:
            out_of_memory: Whether the kernel has just killed some process for memory.
        """
        status = self.status() or 0
        if status == -signal.SIGKILL and out_of_memory:
            return (
                f"{self.name} was killed (SIGKILL) by the kernel, which ran out of memory. Lower "
                "Trainer.micro_batch_size, or set Trainer.shard_optimizer = True. "
                "`tune --memory_megabytes` finds settings that fit."
            )
        if status == -signal.SIGKILL:
            return f"{self.name} was killed (SIGKILL), by someone or for want of memory."
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        descriptor = self.log.fileno()
        start = max(self._log_start, os.fstat(descriptor).st_size - _TAIL_BYTES)
        tail = os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace")
        # An engine says why it aborts just before Python's long list of every thread's stack.
        output, _, stacks = tail.partition("Fatal Python error:")
        stack = "".join(stacks.partition("Current thread")[1:]).partition("\n\n")[0]
        lines = [*output.splitlines()[-_TAIL_LINES:], *stack.splitlines()[:_STACK_LINES]]
        return "\n".join([f"{self.name} {how}.", *(line[:_LINE_WIDTH] for line in lines)])

    def _reap(self) -> None:
        os.waitpid(self.pid, 0)


class Spawned(Process):
    """A process that is started from a command line, and not by the fork server."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes],
        inherited: Sequence[int] = (),
    ) -> None:
        launcher, log_start = os.getpid(), log.tell()
        self._popen = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=inherited,
            preexec_fn=lambda: die_with(launcher),
        )
        super().__init__(name, self._popen.pid, log, log_start)

    def _reap(self) -> None:
        self._popen.wait()


def die_with(launcher: int) -> None:
    """In a new child: has the kernel kill it when the launcher goes, even by kill -9."""
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    # A worker unblocks these once it can save. A service never does: schedulers signal every
    # process, and the workers need their parameter servers in order to agree on a last step.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def take_group_along() -> None:
    """In a group's leader: has the kernel kill the group when this process goes, even by kill -9.

    If the launcher is killed too, nobody else is left to end a data loader's processes. Only this
    process holds the pipe, so it closes with it. The end that closes first signals the other's
    owner, which is the group.
    """
    ends = list(os.pipe())
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close_copies() -> None:
        while ends:
            os.close(ends.pop())

    os.register_at_fork(after_in_child=close_copies)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Makes this process the parent of any descendant whose own parent exits in the block."""
    _count_adopters(1)
    try:
        yield
    finally:
        _count_adopters(-1)


def _count_adopters(change: int) -> None:
    """The setting is the whole process's, and several of its threads may be starting jobs."""
    global _adopters
    with _counting:
        _adopters += change
        _prctl(_PR_SET_CHILD_SUBREAPER, int(_adopters > 0))
