"""The chief's side of a cluster: admits the other hosts' launchers, and keeps a channel to each."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from neurst_like.api.observer import Observer
from neurst_like.cluster import network
from neurst_like.cluster.launchers.membership import WORKER
from neurst_like.cluster.topology import LOOPBACK
from neurst_like.errors import TrainingError
from neurst_like.launch.channel import POLL_SECONDS, Channel, Message, wait_for_any
from neurst_like.launch.hosts.directory import Directory
from neurst_like.launch.hosts.joining import JoinTimeout, Refusals, difference, listed, terms
from neurst_like.launch.job import Job
from neurst_like.launch.listener import HELLO_SECONDS, Listener
from neurst_like.launch.local.plan import ABSENT, Offer
from neurst_like.launch.local.processes import open_log

_LEAVE_SECONDS = 10.0
_GRACE_SECONDS = 5.0  # How long a job that has enough replicas waits for the rest.


@dataclasses.dataclass
class Member:
    """Another launcher. `left` says that it has sent the last of an attempt's logs."""

    title: str
    channel: Channel
    offer: Offer
    left: bool = False


class Rendezvous:
    """The launchers that have joined this one.

    Attributes:
        members: By index in `cluster.roles`. A job on one host has none, and opens no port.
        returned: A host that the running attempt does without, and that has asked to join.
    """

    delayed_closes: ClassVar[contextlib.ExitStack | None] = None

    def __init__(self, job: Job, observer: Observer) -> None:
        self.members: dict[int, Member] = {}
        self.returned: str | None = None
        self._job = job
        self._directory = Directory(job)
        self._terms: dict[str, Any] = {}
        self._listener: Listener | None = None
        self._running = False
        self._refusals = Refusals(observer.warn)

    def gather(self, timeout: JoinTimeout) -> None:
        """Returns once every process of the job has a channel to this one, or else enough have."""
        cluster = self._job.cluster
        self._terms = {} if cluster.alone else terms(self._job)
        while not self._listener and not cluster.alone:
            try:
                key, server = self._directory.secret, self._directory.listen_as_chief()
                self._listener = Listener(
                    server, key, self._admit, cluster.job, self._refusals.wrong_secret
                )
            except OSError as error:
                timeout.check("the other processes", str(error))
                time.sleep(POLL_SECONDS)
        while missing := [p for p in range(1, len(cluster.roles)) if p not in self.members]:
            assert self._listener
            if timeout.waited > _GRACE_SECONDS and self._can_do_without(missing):
                break
            host, port = self._listener.address
            address = f"{cluster.coordinator or host}:{port}"
            detail = "; ".join(
                filter(None, [f"the coordinator is at {address}", self._refusals.last])
            )
            timeout.check(listed([cluster.title(place) for place in missing]), detail)
            wait_for_any(self.sockets())
            self.receive()
            for place, member in list(self.members.items()):
                if member.channel.closed or member.channel.silence > HELLO_SECONDS:
                    self.members.pop(place).channel.close()
        if self._listener:
            self._directory.withdraw_secret()
        self._running, self.returned = True, None

    def route(self) -> str:
        """The address at which the members reached this host."""
        addresses = (member.channel.own_address for _, member in sorted(self.members.items()))
        return next((a for a in addresses if not network.is_loopback(a)), LOOPBACK)

    def begin(self, own: Offer, restarts: int) -> list[Offer]:
        """Tells every member what all have offered."""
        places = range(1, len(self._job.cluster.roles))
        offers = [own, *(self.members[p].offer if p in self.members else ABSENT for p in places)]
        plain = [dataclasses.asdict(offer) for offer in offers]
        for place, member in self.members.items():
            member.channel.send("begin", offers=plain, place=place, restarts=restarts)
        return offers

    def broadcast(self, event: str, **fields: Any) -> None:
        for member in self.members.values():
            member.channel.send(event, **fields)

    def sockets(self) -> list[Any]:
        channels = [m.channel for m in self.members.values() if not m.channel.closed]
        return channels + (self._listener.sockets() if self._listener else [])

    def receive(self) -> list[Message]:
        """What the members have sent, but for their logs, which go to the job's folder."""
        if self._listener:
            self._listener.poll()
        messages = []
        for member in self.members.values():
            for message in member.channel.receive():
                if message["event"] == "log":
                    self._keep_log(message["name"], message["payload"])
                elif message["event"] == "left":
                    member.left = True
                else:
                    messages.append(message)
        return messages

    def gone(self) -> list[str]:
        return [m.title for _, m in sorted(self.members.items()) if m.channel.closed]

    def silent(self, seconds: float) -> list[str]:
        return [m.title for _, m in sorted(self.members.items()) if m.channel.silence > seconds]

    def end_attempt(self, error: TrainingError | None, restart: bool = False) -> None:
        """Tells the members how the attempt ended, and takes the last of their logs."""
        status, cause = (error.exit_status, str(error).partition("\n")[0]) if error else (0, "")
        self.broadcast("outcome", status=status, cause=cause, restart=restart)
        deadline = time.monotonic() + _LEAVE_SECONDS
        while time.monotonic() < deadline and not all(
            member.left or member.channel.closed or member.channel.silence > _LEAVE_SECONDS
            for member in self.members.values()
        ):
            wait_for_any(self.sockets())
            self.receive()
        if restart:
            while self.members:
                self.members.popitem()[1].channel.close()
            self._running = False

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        with contextlib.ExitStack() as now:
            for member in self.members.values():
                (Rendezvous.delayed_closes or now).callback(member.channel.close)

    def _can_do_without(self, missing: list[int]) -> bool:
        job, roles = self._job, self._job.cluster.roles
        left = job.replicas - len(missing) * job.replicas // job.cluster.hosts
        only_workers = all(roles[place] == WORKER for place in missing)
        return only_workers and left >= (job.min_replicas or job.replicas)

    def _keep_log(self, name: str, data: bytes) -> None:
        # If the disk is full, the next save will say so.
        with contextlib.suppress(OSError, TrainingError), open_log(self._job.log_dir, name) as log:
            log.write(data)

    def _admit(self, caller: Channel, hello: Message) -> bool:
        cluster, offer = self._job.cluster, Offer(**hello["offer"])
        # Address translation may hide a host's own addresses from the others.
        offer = dataclasses.replace(offer, sources=[*offer.sources, caller.peer_address])
        role, index = hello["role"], hello["index"]
        if difference(self._terms, hello["terms"]):
            self._terms = terms(self._job)  # Files that the hosts share may have been edited since.
        if reason := difference(self._terms, hello["terms"]):
            return self._refusals.send(caller, offer.label, reason)
        places = [place for place, has in enumerate(cluster.roles) if place and has == role]
        places = [places[places.index(index)]] if role == WORKER else places
        free = [place for place in places if place not in self.members]
        if not free:
            reason = f"the job already has {self.members[places[0]].title}"
            if self._running:  # It may replace that host, and a restart will then admit it.
                caller.send("later", reason=reason)
                return False
            return self._refusals.send(caller, offer.label, reason)
        if self._running:
            self.returned = cluster.title(free[0], offer.label)
            caller.send("later", reason="the job is running without this host")
            return False
        self.members[free[0]] = Member(cluster.title(free[0], offer.label), caller, offer)
        caller.send("welcome")
        return True


@contextlib.contextmanager
def keeping_members() -> Iterator[None]:
    """Keeps the other hosts' launchers from exiting until the block ends.

    Most schedulers kill a job once one process exits with a failure, which must not cut short
    what the chief does after `launch`, such as uploading the last checkpoint.
    """
    with contextlib.ExitStack() as Rendezvous.delayed_closes:
        try:
            yield
        finally:
            Rendezvous.delayed_closes = None
