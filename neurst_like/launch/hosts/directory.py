"""How a job's launchers learn the chief's address and the job's secret.

Some launchers put neither in the environment, and have a directory in which the chief can leave
them: MPI's name service, or `horovodrun`'s key-value store. Under the DMLC roles the scheduler's
process keeps the address, for callers that have the user's secret.
"""

import contextlib
import functools
import http.client
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

from neurst_like.cluster import network, secret
from neurst_like.cluster.launchers import pmi
from neurst_like.cluster.launchers.membership import SCHEDULER
from neurst_like.cluster.topology import split_address
from neurst_like.launch.channel import Channel, Message, wait_for_any
from neurst_like.launch.hosts import joining
from neurst_like.launch.job import Job
from neurst_like.launch.listener import Listener

_ADDRESS, _SECRET = "chief", "secret"
_SECONDS = 5
_LONGEST_ENTRY = 300


class Directory:
    """Until the directory is up and has what is asked for, each method raises `OSError`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cluster = cluster = job.cluster
        self._is_scheduler = bool(cluster.directory) and SCHEDULER in cluster.helpers
        self._is_store = cluster.directory.startswith("http://") and not self._is_scheduler
        # Anyone can read horovodrun's store, so it carries the secret only where nothing else can.
        has_other_way = bool(cluster.coordinator or secret.from_variable())
        self._carries_secret = cluster.directory in ("pmi", "pmix") or (
            self._is_store and not has_other_way
        )

    @functools.cached_property
    def secret(self) -> str:
        """The job's own if its launcher can pass one round, and otherwise the user's."""
        if self._cluster.secret or not self._carries_secret:
            return self._cluster.secret or secret.of_user()
        if found := self._get(_SECRET):
            return found
        if not self._cluster.is_chief:
            raise OSError("it has not said where it is")
        self._put(_SECRET, made := secret.new())
        return made

    def withdraw_secret(self) -> None:
        """On the chief, once every process has joined and so has the secret."""
        if self._is_store and self._carries_secret:
            with contextlib.suppress(OSError):
                self._put(_SECRET, "")

    def listen_as_chief(self) -> socket.socket:
        """On the chief: listens, and publishes where."""
        cluster = self._cluster
        if not cluster.directory:
            return network.listen(cluster.coordinator, cluster.ports)
        if cluster.directory == "pmix":
            pmi.first_host()  # For its side effects: every rank must set PMIx up alike.
            return network.listen(network.EVERY_INTERFACE, cluster.ports)
        host = self._own_name()
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(network.listen(host, [0]))
            self._put(_ADDRESS, f"{host}:{listener.getsockname()[1]}")
            on_failure.pop_all()
        return listener

    def find_chief(self) -> tuple[str, Sequence[int]]:
        """The chief's host, and the ports to try."""
        cluster = self._cluster
        if not cluster.directory:
            return cluster.coordinator, cluster.ports
        if cluster.directory == "pmix":
            return pmi.first_host(), cluster.ports
        if not (address := self._get(_ADDRESS)):
            raise OSError("it has not said where it is")
        host, port = split_address(address)
        return host, [port]

    @contextlib.contextmanager
    def served(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Serves the directory during the block, if this process has the scheduler's role."""
        if not (self._is_scheduler and self._cluster.role == SCHEDULER):
            yield
            return
        address, done, refusals = "", threading.Event(), joining.Refusals(warn)

        def answer(caller: Channel, request: Message) -> bool:
            nonlocal address
            if request["event"] == "put":
                if reason := joining.difference(joining.terms(self._job), request["terms"]):
                    return refusals.send(caller, caller.peer_address, reason)
                address = request["value"]
            caller.send("entry", value=address)
            return False

        def serve() -> None:
            while not done.is_set():
                wait_for_any(listener.sockets())
                listener.poll()

        key, (host, port) = self.secret, self._address()
        listener = Listener(network.listen(host, [port]), key, answer, "", refusals.wrong_secret)
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        try:
            yield
        finally:
            done.set()
            server.join()
            listener.close()

    def _get(self, name: str) -> str:
        if self._is_scheduler:
            return self._ask_scheduler("get")
        if self._is_store:
            return self._ask_store("GET", name)
        return pmi.look_up(self._cluster.directory, name)

    def _put(self, name: str, value: str) -> None:
        if self._is_scheduler:
            self._ask_scheduler("put", value=value, terms=joining.terms(self._job))
        elif self._is_store:
            self._ask_store("PUT", name, value)
        else:
            pmi.publish(self._cluster.directory, name, value)

    def _ask_scheduler(self, event: str, **fields: object) -> str:
        with self._reaching() as (host, port):
            channel = joining.call("The scheduler", host, port, self.secret, "", _SECONDS)
            with contextlib.closing(channel):
                channel.send(event, None, **fields)
                return str(joining.answer_of("The scheduler", channel, _SECONDS)["value"])

    def _ask_store(self, method: str, name: str, body: str | None = None) -> str:
        with self._reaching() as (host, port), network.connect(host, port, _SECONDS) as link:
            connection = http.client.HTTPConnection(host, port)
            connection.sock = link
            connection.request(method, f"/neurst-like/{name}", body)
            with connection.getresponse() as response:
                if response.status not in ((200, 404) if method == "GET" else (200,)):
                    raise OSError(f"HTTP status {response.status}")
                return response.read(_LONGEST_ENTRY).decode(errors="replace")

    def _own_name(self) -> str:
        cluster = self._cluster
        if cluster.coordinator:
            return cluster.coordinator
        if cluster.interface:
            return network.interface_address(cluster.interface)
        if cluster.directory == "pmi":
            return socket.gethostname()
        with self._reaching() as (host, port), network.connect(host, port, _SECONDS) as link:
            address = link.getsockname()[0]
        # Loopback means that we are on the directory's machine, so the others reach us by its name.
        return host if network.is_loopback(address) else address

    def _address(self) -> tuple[str, int]:
        return split_address(self._cluster.directory.removeprefix("http://"))

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[tuple[str, int]]:
        """Yields the directory's address, and words any failure to reach it."""
        host, port = self._address()
        try:
            yield host, port
        except (OSError, http.client.HTTPException) as error:
            scheduler = "the scheduler, which must run this command too,"
            who = scheduler if self._is_scheduler else "the launcher"
            raise OSError(f"{who} gave no answer at {host}:{port}: {error}") from None
