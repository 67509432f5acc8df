"""What the chief and the other hosts both need while they wait for each other."""

import importlib.metadata
import os
import time
from collections.abc import Callable
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.backends import registry
from neurst_like.cluster import secret
from neurst_like.errors import ConfigError, Crash, Interrupted, TrainingError
from neurst_like.launch.channel import Channel, Message
from neurst_like.launch.job import Job
from neurst_like.launch.listener import WrongKey, connect
from neurst_like.launch.signals import StopRequests

_FIRST_NOTICE_SECONDS = 10.0
_NOTICE_SECONDS = 60.0
_MOST_NAMED = 12
_MOST_REFUSALS_SHOWN = 20


class HostLost(Crash):
    """Another host's launcher has gone, or can't be heard."""


def terms(job: Job) -> dict[str, Any]:
    """What every process of a job must agree on."""
    flags = {
        "version": importlib.metadata.version("neurst-like"),
        "command": job.target,
        "--backend": job.backend,
        "number of hosts": job.cluster.hosts,
        "number of other processes": len(job.cluster.helpers),
        "--replicas": job.replicas,
        "--min_replicas": job.min_replicas,
    }
    for name in registry.describe(job.backend).variables:
        flags[name] = os.environ.get(name) or "not set"
    return {"flags": flags, **job.identity()._asdict()}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Why a process whose `terms` are `theirs` is not of this job. It shows no binding's value."""
    for name, value in ours["flags"].items():
        if theirs["flags"][name] != value:
            return f"its {name} is {theirs['flags'][name]}, and the job's is {value}"
    compared = {
        "settings": ours["settings"].keys() | theirs["settings"].keys(),
        "code": ours["code"].keys() & theirs["code"].keys(),
    }
    for part, names in compared.items():
        for name in sorted(names):
            if ours[part].get(name) != theirs[part].get(name):
                return f"its {name} differs from the job's"
    return None


def call(who: str, host: str, port: int, key: str, job: str, seconds: float) -> Channel:
    """Opens a channel to the chief or the scheduler. Raises `OSError` if it is worth a retry."""
    try:
        return connect(host, port, key, seconds, job)
    except WrongKey:
        raise ConfigError(
            f"{who} at {host}:{port} turned this process away: the two have different secrets. "
            f"{secret.ADVICE}, or leave it unset and give every host the same {secret.file()}. If "
            "that address is someone else's job, choose another."
        ) from None


def answer_of(who: str, channel: Channel, seconds: float) -> Message:
    answer = channel.wait(seconds)
    if answer["event"] == "refusal":
        raise ConfigError(
            f"{who} turned this process away: {answer['reason']}. Every host must run the same "
            "command, config and code with an index of its own, and every job needs its own "
            "--coordinator."
        )
    return answer


class Refusals:
    """Turns callers away, and warns of each once.

    Attributes:
        last: The last one, for the error of a job whose hosts never all join.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.last = ""
        self._warn = warn
        self._shown: set[str] = set()

    def send(self, caller: Channel, where: str, reason: str) -> bool:
        """Returns False, as a `Listener`'s `admit` does for a caller that it does not take."""
        caller.send("refusal", reason=reason)
        self._note(where, reason)
        return False

    def wrong_secret(self, address: str) -> None:
        self._note(address, f"it has another secret (see {secret.VARIABLE})")

    def _note(self, where: str, reason: str) -> None:
        self.last = f"a process on {where} was turned away: {reason}"
        if self.last not in self._shown and len(self._shown) < _MOST_REFUSALS_SHOWN:
            self._shown.add(self.last)
            self._warn(f"A{self.last[1:]}.")


def listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class JoinTimeout:
    """Bounds a wait by --join_timeout, and says now and then what is awaited."""

    def __init__(self, job: Job, observer: Observer, stops: StopRequests) -> None:
        self._timeout = job.join_timeout
        self._observer = observer
        self._stops = stops
        self._began = time.monotonic()
        self._next_notice = _FIRST_NOTICE_SECONDS

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def check(self, awaited: str, detail: str) -> None:
        """Raises if the time is up or a signal has come. Call it while waiting for `awaited`."""
        if self._stops:
            raise Interrupted(f"Ended by a signal, while waiting for {awaited}.")
        waited = self.waited
        if waited > self._timeout:
            raise TrainingError(
                f"{awaited} did not join within {self._timeout:g} s ({detail}). If that is only "
                "slow, raise --join_timeout."
            )
        if waited > self._next_notice:
            self._next_notice += _NOTICE_SECONDS
            self._observer.notice(f"Waiting for {awaited} ({detail}).")
