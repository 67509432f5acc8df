"""Watches a job to its end, finds the first cause of a failure, and restarts."""

import os
import select
import signal
import time
from typing import Any

from neurst_like.backends import registry
from neurst_like.contracts.observer import Observer
from neurst_like.errors import EXIT_BAD_INPUT, EXIT_STOPPED, ConfigError, Stopped, TrainingError
from neurst_like.launch.child import Child
from neurst_like.launch.job import Job, started
from neurst_like.launch.signals import Requests
from neurst_like.launch.watchdog import Watchdog

_POLL_SECONDS = 0.1
_AFTERSHOCK_SECONDS = 0.2
_EXIT_SECONDS = 10.0


class Crash(TrainingError):
    """A failure that another try may not meet: a death, a stall, or an unforeseen exception."""


class Interrupted(TrainingError):
    """A signal ended the job, and nothing was saved."""


def launch(job: Job, observer: Observer) -> list[Any]:
    """Runs `job`, and returns each worker's result. The chief's events go to `observer`."""
    registry.usable(job.backend, job.replicas)
    requests = Requests()
    restarts = 0
    with requests.listening():
        while True:
            try:
                with started(job) as children:
                    return _Attempt(job, children, observer, requests).watch()
            except Crash as crash:
                if requests or restarts == job.max_restarts:
                    raise
                restarts += 1
                cause = str(crash).splitlines()[0]
                observer.warn(f"{cause}\nRestarting ({restarts} of {job.max_restarts}).")


class _Attempt:
    def __init__(
        self, job: Job, children: list[Child], observer: Observer, requests: Requests
    ) -> None:
        self._job = job
        self._children = children
        self._workers = [child for child in children if child.rank is not None]
        self._observer = observer
        self._requests = requests
        self._watchdog = Watchdog(range(len(self._workers)), job.stall_timeout)
        self._results: dict[Child, Any] = {}
        self._reports: dict[Child, dict[str, Any]] = {}
        self._warnings: set[str] = set()
        self._stopping = False

    def watch(self) -> list[Any]:
        last = time.monotonic()
        while True:
            select.select([w.link for w in self._workers if w.link], [], [], _POLL_SECONDS)
            # Before reading: whatever a dead process had to say is then already here.
            anyone_ended = any(child.status() is not None for child in self._children)
            self._read()
            if len(self._results) == len(self._workers):
                self._let_exit()
                return [self._results[worker] for worker in self._workers]
            if anyone_ended or self._reports:
                raise self._first_cause()
            self._pass_on_signals()
            now = time.monotonic()
            self._watchdog.advance(now - last)
            last = now
            if self._watchdog.stalled():
                raise self._stall()

    def _read(self) -> None:
        for rank, worker in enumerate(self._workers):
            for message in worker.receive():
                match event := message.pop("event"):
                    case "heartbeat":
                        self._watchdog.hear(rank, **message)
                    case "signal":
                        self._requests.add(worker.name, message["time"])
                    case "done":
                        self._results[worker] = message["result"]
                    case "failed":
                        self._reports[worker] = message
                    case "warning":  # From any rank, but once.
                        if message["message"] not in self._warnings:
                            self._warnings.add(message["message"])
                            self._observer.emit(event, **message)
                    case _ if rank == 0:
                        self._watchdog.training |= event == "progress"
                        self._observer.emit(event, **message)

    def _pass_on_signals(self) -> None:
        if self._requests.insisted:
            raise Interrupted("Ended at once by a second signal, without a new checkpoint.")
        if self._requests and not self._job.saves_on_signal:
            raise Interrupted("Ended by a signal.")
        if self._requests and not self._stopping:
            self._stopping = True
            self._observer.notice("Stopping and saving. Signal again to end at once.")
            for worker in self._workers:
                worker.ask_to_stop()

    def _let_exit(self) -> None:
        """The work is done. How a worker's engine takes the others' leaving no longer matters."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and any(w.status() is None for w in self._workers):
            time.sleep(0.01)
            self._read()

    def _first_cause(self) -> TrainingError:
        """One failure sets off others within milliseconds, and they may be noticed first."""
        time.sleep(_AFTERSHOCK_SECONDS)
        statuses = {child: child.status() for child in self._children}
        self._read()
        dead = {
            child: status
            for child, status in statuses.items()
            if status is not None and child not in self._reports
        }
        # An engine aborts when it loses a peer, so any other death is the likelier cause.
        for child, status in dead.items():
            if status != -signal.SIGABRT and (status < 0 or not self._reports):
                return _death(child, status)
        if not self._reports:
            return _death(*next(iter(dead.items())))
        worker, report = min(self._reports.items(), key=lambda item: item[1]["time"])
        if not report["foreseen"]:
            if dead and "tensorflow.python.framework.errors" in report["message"].splitlines()[0]:
                return _death(*next(iter(dead.items())))
            return Crash(f"{worker.name} failed: {report['message']}\n\nIts log is {worker.log}.")
        kind = {EXIT_BAD_INPUT: ConfigError, EXIT_STOPPED: Stopped}
        return kind.get(report["exit_status"], TrainingError)(report["message"])

    def _stall(self) -> Crash:
        culprits = [child for child in self._children if child.is_suspended()]
        culprits = culprits or [self._workers[rank] for rank in self._watchdog.culprits()]
        for worker in self._workers:
            os.kill(worker.process.pid, signal.SIGUSR1)
        time.sleep(_AFTERSHOCK_SECONDS)
        who = " and ".join(child.name for child in culprits)
        cause = f"{who} stalled" if who else "Every rank is waiting on the engine or the network"
        return Crash(
            f"{cause}: no progress for {self._job.stall_timeout:g} s. If that is only slow, raise "
            f"--stall_timeout. The logs in {self._job.log_dir} show where each rank was."
        )


def _death(child: Child, status: int) -> Crash:
    if status == -signal.SIGKILL:
        return Crash(f"{child.name} was killed (SIGKILL), by someone or for want of memory.")
    how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited ({status}) early"
    return Crash(f"{child.name} {how}. Its log, {child.log}, ends:\n{child.log_tail()}")
