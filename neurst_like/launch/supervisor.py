"""Watches a job to its end, finds the first cause of a failure, and restarts."""

import contextlib
import os
import select
import signal
import time
from typing import Any

from neurst_like.backends import registry
from neurst_like.contracts.observer import Observer
from neurst_like.errors import (
    EXIT_BAD_INPUT,
    EXIT_STOPPED,
    ConfigError,
    Crash,
    Interrupted,
    Stopped,
    TrainingError,
)
from neurst_like.launch.job import Job, Worker, started
from neurst_like.launch.process import Process
from neurst_like.launch.signals import Requests
from neurst_like.launch.template import Template
from neurst_like.launch.watchdog import Watchdog

_POLL_SECONDS = 0.1
_AFTERSHOCK_SECONDS = 0.2
_EXIT_SECONDS = 10.0
_LEAST_IMPORT_SECONDS = 120.0


def launch(job: Job, observer: Observer) -> list[Any]:
    """Runs `job`, and returns each worker's result. The chief's events go to `observer`."""
    registry.usable(job.backend, job.replicas)
    requests = Requests()
    restarts = 0
    with requests.listening(), contextlib.closing(Template()) as own_template:
        while True:
            attempt = _Attempt(job, observer, requests)
            try:
                with started(job, Template.shared or own_template, attempt.poll) as processes:
                    if restarts == job.max_restarts:
                        own_template.close()
                    return attempt.watch(processes)
            except Crash as crash:
                if requests or restarts == job.max_restarts:
                    raise
                restarts += 1
                cause = str(crash).splitlines()[0]
                observer.warn(f"{cause}\nRestarting ({restarts} of {job.max_restarts}).")


class _Attempt:
    def __init__(self, job: Job, observer: Observer, requests: Requests) -> None:
        self._job = job
        self._observer = observer
        self._requests = requests
        self._began = time.monotonic()
        self._processes: list[Process] = []
        self._workers: list[Worker] = []
        self._watchdog = Watchdog(0, job.stall_timeout)
        self._results: dict[Process, Any] = {}
        self._reports: dict[Process, dict[str, Any]] = {}
        self._warnings: set[str] = set()
        self._announced = False

    def poll(self) -> None:
        """Called while TensorFlow is being imported."""
        self._pass_on_signals()
        if time.monotonic() - self._began > max(self._job.stall_timeout, _LEAST_IMPORT_SECONDS):
            raise Crash(
                "Importing TensorFlow stalled. If that is only slow, raise --stall_timeout."
            )

    def watch(self, processes: list[Process]) -> list[Any]:
        self._processes = processes
        self._workers = [process for process in processes if isinstance(process, Worker)]
        self._watchdog = Watchdog(len(self._workers), self._job.stall_timeout)
        last = time.monotonic()
        while True:
            select.select([worker.link for worker in self._workers], [], [], _POLL_SECONDS)
            # Before reading: whatever a dead process had to say is then already here.
            anyone_ended = any(process.status() is not None for process in processes)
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
        if not self._requests:
            return
        if self._requests.insisted:
            raise Interrupted("Ended at once by a second signal, without a new checkpoint.")
        if not self._job.saves_on_signal:
            raise Interrupted("Ended by a signal.")
        if not self._announced:
            self._announced = True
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
        ended = [process for process in self._processes if process.status() is not None]
        self._read()
        # An engine aborts when it loses a peer, so any other death is the likelier cause.
        unexplained = sorted(
            (process for process in ended if process not in self._reports),
            key=lambda process: process.status() == -signal.SIGABRT,
        )
        first = min(self._reports.items(), key=lambda item: item[1]["time"], default=None)
        if first is None or (unexplained and first[1]["from_engine"]):
            return Crash(unexplained[0].fate())
        worker, report = first
        if not report["foreseen"]:
            return Crash(f"{worker.name} failed: {report['message']}")
        kind = {EXIT_BAD_INPUT: ConfigError, EXIT_STOPPED: Stopped}
        return kind.get(report["exit_status"], TrainingError)(report["message"])

    def _stall(self) -> Crash:
        culprits = [process for process in self._processes if process.is_suspended()]
        culprits = culprits or [self._workers[rank] for rank in self._watchdog.culprits()]
        for worker in self._workers:
            os.kill(worker.pid, signal.SIGUSR1)
        time.sleep(_AFTERSHOCK_SECONDS)
        who = " and ".join(process.name for process in culprits)
        cause = f"{who} stalled" if who else "Every rank is waiting on the engine or the network"
        return Crash(
            f"{cause}: no progress for {self._job.stall_timeout:g} s. If that is only slow, raise "
            f"--stall_timeout. The logs in {self._job.log_dir} show where each rank was."
        )
