"""What the launcher knows of a backend: plain data, with no TensorFlow behind it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from neurst_like.cluster.topology import Topology

ENGINE_TIMEOUT_SECONDS = 7 * 24 * 3600
"""Each engine's own timeouts are put this far off, so that the launcher's is the only one."""


@dataclasses.dataclass(frozen=True)
class Service:
    """A process that an engine needs beside its workers, such as a parameter server."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Engine:
    """Describes a backend without importing it.

    Attributes:
        adapter: `module:Class` of the `Backend`, imported only in workers.
        multi_process: Whether each replica is a process. If not, one process holds them all.
        max_replicas: The most replicas that it can run, if there is a limit.
        services: The processes to start at an address, given its first worker's topology.
        problem: Why the engine can't run here and how to mend that, or None if it can.
        server: The process to start on one of `Topology.servers`, given that machine's address.
        variables: The environment variables that must be alike on all of a job's hosts.
    """

    adapter: str
    multi_process: bool = True
    max_replicas: int | None = None
    services: Callable[[Topology], Sequence[Service]] = lambda topology: ()
    problem: Callable[[], str | None] = lambda: None
    server: Callable[[Topology, str], Service] | None = None
    variables: Sequence[str] = ()
