"""Watches a job to its end, on one machine or many, and restarts it."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.backends import registry
from neurst_like.cluster.launchers.membership import SERVER
from neurst_like.errors import Crash, Interrupted, Stopped, TrainingError
from neurst_like.launch import causes
from neurst_like.launch.channel import Message, wait_for_any
from neurst_like.launch.hosts import member
from neurst_like.launch.hosts.joining import HostLost, JoinTimeout, listed
from neurst_like.launch.hosts.rendezvous import Rendezvous
from neurst_like.launch.job import Job
from neurst_like.launch.local import kernels, plan
from neurst_like.launch.local.fork_server import ForkServer
from neurst_like.launch.local.processes import LocalProcesses
from neurst_like.launch.local.xla_cache import with_xla_cache
from neurst_like.launch.restarts import Resized, Restarts
from neurst_like.launch.signals import StopRequests
from neurst_like.launch.watchdog import Watchdog
from neurst_like.redaction import redact_file

LAUNCHED_AT = "NEURST_LIKE_LAUNCHED_AT"
"""A variable that only the workers of the chief's launcher have: when that started."""

_COLLECT_SECONDS = 0.2
_REMOTE_COLLECT_SECONDS = 1.0
_SUSPECT_SECONDS = 5.0  # After a failure, a host that is silent this long is the likely cause.
_EXIT_SECONDS = 10.0
_RESCUE_SECONDS = 120.0


def launch(job: Job, observer: Observer, stops: StopRequests | None = None) -> list[Any]:
    """Runs `job`, and returns the result of each worker that this process started.

    `LocalProcesses.start` makes the workers. Each runs `main` in worker.py, which calls the job's
    target; the rest of this module only watches them.

    In a cluster, every process that the scheduler started calls it. Rank 0's events go to the
    `observer` of the process that started rank 0.

    A caller that gives `stops` can see in it afterwards which signals came.
    """
    engine = registry.usable(job.backend, job.replicas)
    if job.cluster.is_chief and SERVER in job.cluster.helpers and not engine.server:
        observer.warn(f"{job.backend} has no use for the cluster's servers, so they stay idle.")
    stops = StopRequests() if stops is None else stops
    fork_server = ForkServer.shared or ForkServer()
    fork_server.import_with(kernels.fastest() if job.fast_kernels else {})
    run = _run_chief if job.cluster.is_chief else member.run_member
    with stops.listening(), with_xla_cache(job) as cached:
        try:
            return run(cached, observer, stops, fork_server)
        finally:
            fork_server.release()
            # A worker masks secrets in what Python prints, but not in what native code does.
            for log in job.log_dir.glob("rank-*.log") if job.cluster.is_chief else ():
                with contextlib.suppress(OSError):
                    redact_file(log)


def _run_chief(
    job: Job, observer: Observer, stops: StopRequests, fork_server: ForkServer
) -> list[Any]:
    job = dataclasses.replace(job, environment={LAUNCHED_AT: str(time.time()), **job.environment})
    fork_server.start()
    with contextlib.closing(Rendezvous(job, observer)) as rendezvous:
        restarts = Restarts(job)
        for number in itertools.count():
            attempt = _Attempt(job, observer, stops, rendezvous, restarts)
            try:
                rendezvous.gather(JoinTimeout(job, observer, stops))
                results = attempt.run(fork_server, number)
                break
            except TrainingError as error:
                restarting = None if stops else restarts.after(error, attempt.saved_step)
                rendezvous.end_attempt(error, restart=bool(restarting))
                if not restarting:
                    raise
                observer.warn(f"{str(error).splitlines()[0]}\n{restarting}")
        rendezvous.end_attempt(None)
        return results


class _Attempt:
    """One start of the job's processes, as the chief's launcher sees it.

    Attributes:
        saved_step: The latest step that it is known to have a checkpoint of.
    """

    def __init__(
        self,
        job: Job,
        observer: Observer,
        stops: StopRequests,
        rendezvous: Rendezvous,
        restarts: Restarts,
    ) -> None:
        self.saved_step = 0
        self._restarts = restarts
        self._job = job
        self._observer = observer
        self._stops = stops
        self._rendezvous = rendezvous
        self._processes = LocalProcesses(job, job.log_dir)
        self._resizing: str | None = None  # Why the job is to stop and go on at another size.
        self._names: dict[int, str] = {}
        self._listened_at = time.monotonic()
        self._done: set[int] = set()
        self._exited: set[int] = set()
        self._reports: dict[str, Message] = {}
        self._deaths: dict[str, Message] = {}
        self._suspended: list[str] = []
        self._rescued: dict[int, int | None] = {}  # The step that a rank saved after a failure.
        self._rescue_problem = ""
        self._warnings: set[str] = set()
        self._stop_announced = self._stop_sent = False
        self._saves_on_signal = job.saves_on_signal
        self._unsaved_warning = ""

    def run(self, fork_server: ForkServer, number: int) -> list[Any]:
        """`number` is how many attempts came before."""
        job = self._job
        with (
            plan.offered(job, self._rendezvous.route(), self._restarts.dropped) as offer,
            contextlib.closing(self._processes),
        ):
            offers = self._rendezvous.begin(offer, number)
            self._ranks = sum(each.workers for each in offers)
            self._watchdog = Watchdog(self._ranks, job.stall_timeout)
            self._hosts_starting = len(self._rendezvous.members)
            if job.min_replicas and self._ranks < job.replicas:
                self._observer.warn(f"Going on with {self._ranks} of {job.replicas} replicas.")
            own = plan.part(job, offers, 0, number)
            self._processes.start(own, fork_server, self._while_importing)
            try:
                self._watch()
            except Crash:
                self._rescue([topology.rank for topology, _ in own.workers])
                raise
            except Stopped:
                if self._resizing and not self._stops:
                    raise Resized(self._resizing) from None
                raise
            # Every rank has its result, so an engine that crashes as it shuts down is no failure.
            self._listen_for(_EXIT_SECONDS, until=lambda: len(self._exited) == self._ranks)
            return self._processes.results()

    def _while_importing(self) -> None:
        self._handle(self._rendezvous.receive(), remote=True)
        self._pass_on_signals()
        if self._failing():
            raise self._first_cause()

    def _watch(self) -> None:
        while not self._finished():
            if self._failing():
                self._collect_failures()
                if self._finished():
                    return
                if self._stops.forced and not self._reports:
                    self._pass_on_signals()
                raise self._first_cause()
            self._pass_on_signals()
            self._resize()
            if self._watchdog.stalled():
                raise self._stall_error()
            self._listen()

    def _rescue(self, own_ranks: list[int]) -> None:
        """Has this host's surviving workers save the last finished step, and waits for one to."""

        def settled() -> bool:
            silent = self._watchdog.silent(_SUSPECT_SECONDS)
            awaited = set(own_ranks).difference(silent, self._rescued, self._exited)
            return any(self._rescued.values()) or not awaited or self._stops.forced

        if self._ranks == 1:
            return
        for channel in self._processes.channels():
            channel.send("rescue")
        self._listen_for(_RESCUE_SECONDS, until=settled)
        if step := max(filter(None, self._rescued.values()), default=None):
            self.saved_step = step
            self._observer.notice(f"The job has failed, with its work saved up to step {step}.")
        elif self._rescue_problem or not settled():
            problem = self._rescue_problem or f"No worker finished within {_RESCUE_SECONDS:g} s."
            self._observer.warn(
                f"The steps since the last checkpoint could not be saved. {problem}"
            )

    def _finished(self) -> bool:
        return len(self._done) == self._ranks

    def _failing(self) -> bool:
        return bool(self._reports or self._deaths or self._lost_hosts(self._job.stall_timeout))

    def _first_cause(self) -> TrainingError:
        return causes.first_cause(self._reports, self._deaths, self._lost_hosts(_SUSPECT_SECONDS))

    def _listen(self) -> None:
        wait_for_any([*self._processes.channels(), *self._rendezvous.sockets()])
        before, self._listened_at = self._listened_at, time.monotonic()
        self._watchdog.advance(self._listened_at - before, starting=self._hosts_starting > 0)
        self._handle(self._processes.receive(), remote=False)
        self._handle(self._rendezvous.receive(), remote=True)

    def _listen_for(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not until():
            self._listen()

    def _collect_failures(self) -> None:
        """Waits a moment: a failure sets off others, whose reports may arrive before its own."""
        remote = bool(self._rendezvous.members)
        self._listen_for(_REMOTE_COLLECT_SECONDS if remote else _COLLECT_SECONDS)

    def _handle(self, messages: list[Message], remote: bool) -> None:
        for message in messages:
            name, rank = message.pop("source", ("", None))
            match event := message.pop("event"):
                case "heartbeat":
                    self._names[rank] = name
                    self._watchdog.record(rank, **message)
                case "signal" if remote and self._job.min_replicas:  # That host is being drained.
                    self._resizing = f"There was a signal to {name}."
                    if not self._saves_on_signal:
                        raise HostLost(self._resizing)
                case "signal":
                    self._stops.add(name, message["number"], message["time"])
                case "on_signal":  # A script has begun or ended training.
                    if rank == 0:
                        self._saves_on_signal = message["saves"]
                        self._unsaved_warning = message["warning"]
                case "started":
                    self._hosts_starting -= 1
                case "suspended":
                    self._suspended += message["names"]
                case "rescued":
                    self._rescued[rank] = self._rescued.get(rank) or message["step"]
                    self._rescue_problem = self._rescue_problem or message["problem"]
                case "done":
                    self._done.add(rank)
                case "failed":
                    moment = time.monotonic() - message["age"] if remote else message["time"]
                    self._reports[name] = message | {"time": moment, "remote": remote}
                case "ended":
                    self._record_exit(name, rank, message)
                case "warning":  # From any rank, but once.
                    if message["message"] not in self._warnings:
                        self._warnings.add(message["message"])
                        self._observer.emit(event, **message)
                case _ if rank == 0:
                    self._watchdog.training |= event == "progress"
                    if event == "start":
                        self.saved_step = message["step"]
                    self._observer.emit(event, **message)

    def _record_exit(self, name: str, rank: int | None, death: Message) -> None:
        if rank is not None:
            self._exited.add(rank)
        # A service exits once the workers are done, which we may hear before their `done`.
        expected = bool(self._done) if rank is None else rank in self._done
        if death["status"] or not expected:
            self._deaths[name] = death

    def _pass_on_signals(self) -> None:
        if not self._stops:
            return
        self._stops.raise_if_forced()
        if not self._saves_on_signal:
            raise Interrupted(f"Ended by a signal. {self._unsaved_warning}".strip())
        if not self._stop_announced:
            self._stop_announced = True
            self._observer.notice("Stopping and saving. Signal again to end at once.")
        self._ask_to_stop()

    def _resize(self) -> None:
        """Has the job save and stop, if it can and its size is to change."""
        if not self._saves_on_signal:
            return
        if host := self._rendezvous.returned:
            self._resizing = f"Taking {host} into the job."
        elif self._restarts.may_regrow:
            self._resizing = f"Trying {self._job.replicas} replicas again."
        if self._resizing:
            self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        if not self._stop_sent:
            self._stop_sent = True
            self._rendezvous.broadcast("stop")
        self._processes.ask_to_stop()

    def _lost_hosts(self, silence: float) -> HostLost | None:
        if gone := self._rendezvous.gone():
            return HostLost(f"Lost {listed(gone)}: the launcher there has gone.")
        if silent := self._rendezvous.silent(min(silence, self._job.stall_timeout)):
            return HostLost(
                f"Lost {listed(silent)}: no word from there. The machine is down, or the network "
                "between is. If it is only paused, raise --stall_timeout."
            )
        return None

    def _stall_error(self) -> Crash:
        ranks = [self._names.get(rank, f"rank {rank}") for rank in self._watchdog.stalled_ranks()]
        self._suspended += self._processes.dump_stacks()
        self._rendezvous.broadcast("dump_stacks")
        self._collect_failures()
        who = " and ".join(self._suspended or ranks)
        cause = f"{who} stalled" if who else "Every rank is waiting on the engine or the network"
        return self._lost_hosts(self._job.stall_timeout / 2) or Crash(
            f"{cause}: no progress for {self._job.stall_timeout:g} s. If that is only slow, raise "
            f"--stall_timeout. The logs in {self._job.log_dir} show where each rank was."
        )
