"""What to run, and the processes that it takes on this machine."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from neurst_like.backends import registry
from neurst_like.cluster.ports import reserved_addresses
from neurst_like.cluster.topology import LOOPBACK, Topology
from neurst_like.launch import placement
from neurst_like.launch.child import Child

STALL_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class Job:
    """Calls `target(backend, observer, **arguments)` in every worker.

    Attributes:
        target: `module:function`. Its arguments and its result must suit JSON.
        threads_per_op: By default, as many as each replica has CPUs.
        saves_on_signal: Whether the target watches `observer.stop_requested`.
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
    saves_on_signal: bool = False


@contextlib.contextmanager
def started(job: Job) -> Iterator[list[Child]]:
    """Yields the job's processes, and leaves none of them behind."""
    engine = registry.describe(job.backend)
    processes = job.replicas if engine.multi_process else 1
    seats = placement.seats(processes, placement.given_cpus(), placement.cpu_quota())
    # Replicas in one process share one pool of threads, which helps only if each can have two.
    threads = seats[0].threads if seats[0].threads * processes >= 2 * job.replicas else 1
    children: list[Child] = []
    with reserved_addresses(LOOPBACK, processes + 1) as (coordinator, *addresses):
        first = Topology(
            processes=processes,
            replicas=job.replicas,
            local_processes=processes,
            coordinator=coordinator,
            addresses=tuple(addresses),
            threads_per_op=job.threads_per_op or threads,
        )
        try:
            for service in engine.services(first):
                children.append(
                    Child(service.name, service.command, service.environment, job.log_dir)
                )
            for rank, seat in enumerate(seats):
                topology = dataclasses.replace(first, rank=rank, local_rank=rank)
                children.append(_worker(job, topology, seat))
            yield children
        finally:
            for child in children:
                child.kill()
            for child in children:
                child.close()


def _worker(job: Job, topology: Topology, seat: placement.Seat) -> Child:
    defaults = {
        "OMP_NUM_THREADS": str(topology.threads_per_op),
        "PYTHONHASHSEED": "0",  # Or else ranks would order a set of class names differently.
        "PYTHONUNBUFFERED": "1",
    }
    environment = {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        "KERAS_BACKEND": "tensorflow",
        registry.VARIABLE: job.backend,
        **topology.to_environment(),
        **job.environment,
    }
    command = [
        sys.executable,
        *("-m", "neurst_like.launch.worker"),
        *(job.target, json.dumps(job.arguments)),
    ]
    rank = topology.rank
    return Child(f"rank {rank}", command, environment, job.log_dir, rank, seat.cpus)
