"""A launcher other than the chief's. It starts its own processes; the chief takes the decisions."""

import contextlib
import dataclasses
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.cluster.launchers.membership import WORKER
from neurst_like.errors import (
    EXIT_FAILED,
    Crash,
    Interrupted,
    Stopped,
    TrainingError,
    error_of,
)
from neurst_like.launch.channel import POLL_SECONDS, Channel, Message, wait_for_any
from neurst_like.launch.hosts import joining
from neurst_like.launch.hosts.directory import Directory
from neurst_like.launch.hosts.joining import HostLost, JoinTimeout
from neurst_like.launch.job import Job
from neurst_like.launch.local import plan
from neurst_like.launch.local.fork_server import ForkServer
from neurst_like.launch.local.processes import LocalProcesses
from neurst_like.launch.signals import StopRequests

_RELAYED = ("heartbeat", "signal", "done", "failed", "warning", "ended")
_CHIEF = "The chief"
_ANSWER_SECONDS = 5.0
_RETRY_SECONDS = 0.2
_LOG_CHUNK = 1 << 16


def run_member(
    job: Job, observer: Observer, stops: StopRequests, fork_server: ForkServer
) -> list[Any]:
    """Takes part in each attempt, and returns the results of this host's workers."""
    if job.cluster.role == WORKER:
        fork_server.start()
    logs, directory = _Logs(), Directory(job)
    restarts = 0
    with contextlib.closing(logs), directory.served(observer.warn):
        while True:
            try:
                with _joined(job, directory, JoinTimeout(job, observer, stops)) as channel:
                    attempt = _MemberAttempt(job, stops, channel, logs)
                    outcome = attempt.run(fork_server)
            except HostLost as lost:
                # Only a scheduler that replaces single hosts will bring the chief back.
                # But this may be the host that was lost, which an elastic job takes back.
                waits = restarts < job.max_restarts or job.min_replicas
                if stops or job.cluster.per_rank or not waits:
                    raise HostLost(f"{lost}{logs.keep()}") from None
                outcome = {"status": EXIT_FAILED, "cause": str(lost), "restart": True}
            if not outcome["status"]:
                return attempt.processes.results()
            if stops and job.min_replicas and outcome["restart"]:
                raise Stopped("Stopped by a signal. The job goes on without this host.")
            if not outcome["restart"]:
                raise error_of(outcome["status"], outcome["cause"])
            restarts += 1
            if not job.cluster.per_rank:  # Under mpirun or srun, the chief's warning is enough.
                observer.warn(f"{outcome['cause']}\nRestarting.")


@contextlib.contextmanager
def _joined(job: Job, directory: Directory, timeout: JoinTimeout) -> Iterator[Channel]:
    """Calls the chief until it admits this launcher, and yields the channel to it."""
    chief, name = job.cluster.title(0), job.cluster.job
    while True:
        try:
            key, (host, ports) = directory.secret, directory.find_chief()
        except OSError as error:
            ports, detail = (), str(error)
        for port in ports:
            with contextlib.ExitStack() as stack:
                try:
                    channel = joining.call(_CHIEF, host, port, key, name, _ANSWER_SECONDS)
                    stack.callback(channel.close)
                    offer = stack.enter_context(plan.offered(job, channel.own_address))
                    _ask_to_join(job, channel, offer)
                except OSError as error:
                    if port == ports[0]:
                        detail = f"{host}:{port}: {error.strerror or error}"
                else:
                    yield channel
                    return
            timeout.check(chief, detail)
        timeout.check(chief, detail)
        time.sleep(_RETRY_SECONDS)


def _ask_to_join(job: Job, channel: Channel, offer: plan.Offer) -> None:
    """Raises `OSError` if it is worth asking again."""
    channel.send(
        "hello",
        terms=joining.terms(job),
        role=job.cluster.role,
        index=job.cluster.index,
        offer=dataclasses.asdict(offer),
    )
    answer = joining.answer_of(_CHIEF, channel, _ANSWER_SECONDS)
    if answer["event"] != "welcome":
        raise OSError(answer.get("reason"))


class _Logs:
    """This host's logs. They go to the chief as they grow, so no folder need be shared."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="neurst-like-logs-"))
        self._sent: dict[Path, int] = {}
        self._kept = False

    def send(self, channel: Channel) -> bool:
        """Sends what the channel has room for, and says whether that was all."""
        whole = True
        for path in self.folder.glob("*.log"):
            sent = self._sent.get(path, 0)
            if path.stat().st_size > sent:
                whole = False
                if not channel.backlog:
                    with path.open("rb") as log:
                        log.seek(sent)
                        data = log.read(_LOG_CHUNK)
                    self._sent[path] = sent + len(data)
                    channel.send("log", name=path.stem, payload=data)
        return whole

    def keep(self) -> str:
        """Keeps the folder, for when the chief is lost, and returns a sentence that names it."""
        self._kept = any(self.folder.glob("*.log"))
        return f" This host's logs are in {self.folder}." * self._kept

    def close(self) -> None:
        if not self._kept:
            shutil.rmtree(self.folder, ignore_errors=True)


class _AttemptEnded(Exception):
    """The chief has sent the attempt's outcome."""


class _MemberAttempt:
    """This host's part in one attempt."""

    def __init__(self, job: Job, stops: StopRequests, channel: Channel, logs: _Logs) -> None:
        self.processes = LocalProcesses(job, logs.folder)
        self._job = job
        self._stops = stops
        self._channel = channel
        self._logs = logs
        self._from_chief: dict[str, Message] = {}  # The last message of each kind.
        self._signals_sent = 0
        self._chief = job.cluster.title(0, job.cluster.coordinator)

    def run(self, fork_server: ForkServer) -> Message:
        with contextlib.suppress(_AttemptEnded), contextlib.closing(self.processes):
            while "begin" not in self._from_chief:
                wait_for_any([self._channel])
                self._listen()
            self._start(fork_server)
            while True:
                wait_for_any([self._channel, *self.processes.channels()])
                self._relay()
                self._listen()
                if "stop" in self._from_chief:
                    self.processes.ask_to_stop()
                if self._from_chief.pop("dump_stacks", None):
                    self._channel.send("suspended", names=self.processes.dump_stacks())
        self._leave()
        return self._from_chief["outcome"]

    def _start(self, fork_server: ForkServer) -> None:
        begin = self._from_chief["begin"]
        offers = [plan.Offer(**offer) for offer in begin["offers"]]
        own = plan.part(self._job, offers, begin["place"], begin["restarts"])
        try:
            self.processes.start(own, fork_server, self._listen)
        except (HostLost, Interrupted):
            raise
        except TrainingError as error:
            self._channel.send(
                "failed",
                source=(f"The launcher{own.where}", None),
                age=0,
                expected=not isinstance(error, Crash),
                from_engine=False,
                exit_status=error.exit_status,
                message=str(error),
            )
            return
        self._channel.send("started")

    def _relay(self) -> None:
        for message in self.processes.receive():
            if message["event"] == "failed":  # Send an age, since the hosts' clocks differ.
                message["age"] = time.monotonic() - message.pop("time")
            if message["event"] in _RELAYED:
                self._channel.send(**message)
        self._logs.send(self._channel)

    def _listen(self) -> None:
        self._from_chief |= {message["event"]: message for message in self._channel.receive()}
        if "outcome" in self._from_chief:
            raise _AttemptEnded
        if self._stops and "begin" not in self._from_chief:
            raise Interrupted("Ended by a signal, while waiting for the other hosts.")
        for number, moment in self._stops.own[self._signals_sent :]:
            self._signals_sent += 1
            source = (f"launcher {self._from_chief['begin']['place']}", None)
            self._channel.send("signal", source=source, number=number, time=moment)
        self._stops.raise_if_forced()
        if self._channel.closed:
            raise HostLost(f"Lost {self._chief}: its launcher has gone.")
        if self._channel.silence > self._job.stall_timeout + _ANSWER_SECONDS:
            raise HostLost(
                f"Lost {self._chief}: no word from it for {self._job.stall_timeout:g} s. It is "
                "down, or the network between is."
            )

    def _leave(self) -> None:
        """Sends the rest of the logs, and waits for the chief to hang up: see `keeping_members`."""
        logs_sent = False
        while not self._channel.closed and not self._stops.forced:
            if not logs_sent and self._logs.send(self._channel):
                logs_sent = True
                self._channel.send("left")
            if logs_sent:
                wait_for_any([self._channel])
            else:
                time.sleep(POLL_SECONDS / 10)
            self._channel.receive()
