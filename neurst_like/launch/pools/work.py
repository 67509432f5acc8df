"""What the driver has the hosts do."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from neurst_like.backends import registry
from neurst_like.errors import ConfigError, require_positive, suggest
from neurst_like.launch.job import JOIN_TIMEOUT
from neurst_like.launch.pools.pool import Demand, Pool
from neurst_like.launch.pools.project import Project
from neurst_like.launch.pools.ray import RayPool
from neurst_like.launch.pools.spark import SparkPool

POOLS = {"ray": RayPool, "spark": SparkPool}


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags that the driver acts on. `other_flags` go to each host as they are."""

    launcher: str
    backend: str
    replicas: int
    min_replicas: int | None = None
    threads_per_op: int | None = None
    max_restarts: int = 0
    join_timeout: float = JOIN_TIMEOUT
    other_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.launcher not in POOLS:
            raise ConfigError(
                f"--launcher must be {' or '.join(POOLS)}, not '{self.launcher}'."
                f"{suggest(self.launcher, POOLS)} Other launchers start this command themselves."
            )
        require_positive(
            True,
            replicas=self.replicas,
            min_replicas=self.min_replicas,
            threads_per_op=self.threads_per_op,
        )
        engine = registry.describe(self.backend)
        if engine.max_replicas is not None:  # Others may be installed on the nodes alone.
            registry.usable(self.backend, self.replicas)
        if self.min_replicas and self.min_replicas > self.replicas:
            raise ConfigError(
                f"--min_replicas={self.min_replicas} is above --replicas={self.replicas}, which "
                "is the most that the job may have."
            )
        if self.elastic and not engine.multi_process:
            raise ConfigError(f"{self.backend} runs on one node, so it can't use --min_replicas.")

    @property
    def elastic(self) -> bool:
        return self.min_replicas not in (None, self.replicas)

    @property
    def demand(self) -> Demand:
        if registry.describe(self.backend).multi_process:
            return Demand(self.min_replicas or self.replicas, self.replicas, 1, self.threads_per_op)
        return Demand(1, 1, self.replicas, self.threads_per_op)

    def pool(self) -> Pool:
        return POOLS[self.launcher](self.demand)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """The driver's copy of the run, which outlives the hosts'. `name` is the user's name for it."""

    path: Path
    name: str
    keep: int


@dataclasses.dataclass(frozen=True)
class Work:
    """`python -m neurst_like COMMAND <the request's flags> ARGUMENTS`, on each host.

    Attributes:
        run: The folder of a command that saves on a signal and resumes. A script has none.
    """

    request: Request
    command: str
    arguments: Sequence[str]
    project: Project
    run: RunFolder | None = None
    exact: bool = False

    def command_line(self, index: int, hosts: int, coordinator: str, cpus: int) -> list[str]:
        request = self.request
        flags = {
            "backend": request.backend,
            "replicas": hosts * request.demand.replicas,
            # Left alone, a host would take every CPU of its node for its own.
            "threads_per_op": request.threads_per_op or (1 if self.exact else cpus),
            "max_restarts": request.max_restarts,
            "join_timeout": request.join_timeout,
            "coordinator": coordinator,
            "host_index": index,
            "hosts": hosts,
        }
        own = [f"--{name}={value}" for name, value in flags.items()]
        return [self.command, *own, *request.other_flags, *self.arguments]
