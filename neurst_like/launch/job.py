"""The description of a job that `supervisor.launch` takes."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from neurst_like.cluster.launchers.membership import Membership
from neurst_like.errors import ConfigError

MAX_REPLICAS_A_HOST = 256
STALL_TIMEOUT = 600.0
JOIN_TIMEOUT = 600.0

ERROR_FILE = "NEURST_LIKE_ERROR_FILE"
"""A variable by which a Ray or Spark host has its command's error written there, not printed."""


class Identity(NamedTuple):
    """Digests of what a job computes, each under the name that a refusal shows.

    Hosts must have the same `settings`. Of `code`, only what both have is compared, since a module
    may be a checkout on one host and installed on another.
    """

    settings: Mapping[str, str]
    code: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Job:
    """Calls `target(backend, observer, **arguments)` in every worker.

    Attributes:
        target: `module:function`. Its arguments and its result must be JSON values.
        threads_per_op: By default, as many as each replica has CPUs.
        placed: Whether workers get their own CPUs and threads. Baselines turn it off.
        fast_kernels: Whether we choose the CPU kernels. A Horovod script keeps TensorFlow's,
            so that it computes the same bits as under plain `python`.
        saves_on_signal: Whether the target watches `observer.stop_requested`.
        cluster: This process's place among those that launch the same job.
        min_replicas: If it is set, the job goes on with as few as this when others are lost.
        identity: Reads it from the files as they are now, which is what a restart would run.
    """

    backend: str
    replicas: int
    target: str
    log_dir: Path
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    threads_per_op: int | None = None
    stall_timeout: float = STALL_TIMEOUT
    max_restarts: int = 0
    placed: bool = True
    fast_kernels: bool = True
    saves_on_signal: bool = False
    cluster: Membership = dataclasses.field(default_factory=Membership)
    join_timeout: float = JOIN_TIMEOUT
    min_replicas: int | None = None
    identity: Callable[[], Identity] = lambda: Identity({}, {})

    def __post_init__(self) -> None:
        require_room(self.replicas, self.cluster.hosts)


def require_room(replicas: int, hosts: int) -> None:
    """Refuses a slip of the keyboard before it fills a host with processes."""
    if replicas > MAX_REPLICAS_A_HOST * hosts:
        raise ConfigError(
            f"{replicas:,} replicas on {hosts:,} host(s) is over the limit of "
            f"{MAX_REPLICAS_A_HOST} a host. Lower --replicas, or add hosts."
        )
