"""Turns what each host has to offer into every worker's topology and CPUs."""

import contextlib
import dataclasses
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from neurst_like.api.engine import Service
from neurst_like.backends import registry
from neurst_like.cluster import network
from neurst_like.cluster.launchers.membership import SERVER, WORKER
from neurst_like.cluster.ports import reserved_addresses
from neurst_like.cluster.topology import LOOPBACK, Topology, split_address
from neurst_like.launch.job import Job
from neurst_like.launch.local import placement


@dataclasses.dataclass(frozen=True)
class Offer:
    """What one launcher has for the job, which it tells the chief as it joins.

    Attributes:
        ports: A free port for the engine's rendezvous, then one for each of its workers.
        cpus: Equal for processes that run on the same CPUs of one machine.
        gpus: Equal for processes that see the same GPUs of one machine.
        boot_id: The kernel's, which tells apart machines that have the same host name.
        sources: The other addresses that its packets may come from.
    """

    name: str
    address: str
    ports: Sequence[int]
    cpus: int
    gpus: int
    boot_id: str = ""
    sources: Sequence[str] = ()

    @property
    def workers(self) -> int:
        return len(self.ports) - 1

    @property
    def label(self) -> str:
        return self.name if self.address == LOOPBACK else f"{self.name}, {self.address}"


ABSENT = Offer(name="", address="", ports=(0,), cpus=0, gpus=0)
"""Stands for a host that the job goes on without."""


@dataclasses.dataclass(frozen=True)
class HostPlan:
    """The processes that one launcher starts.

    Attributes:
        where: Follows a process's name in messages, such as " on host 1".
        log_suffix: Follows a service's name in that of its log, since every host may have one.
        last: Whether no restart can follow this attempt.
    """

    workers: Sequence[tuple[Topology, placement.CpuAffinity]]
    services: Sequence[Service]
    where: str
    log_suffix: str
    last: bool


@contextlib.contextmanager
def offered(job: Job, route: str, dropped: int = 0) -> Iterator[Offer]:
    """Holds ports for this process's workers, less the `dropped`. `route` is its address."""
    cluster = job.cluster
    each = job.replicas // cluster.hosts if registry.describe(job.backend).multi_process else 1
    address = network.interface_address(cluster.interface) if cluster.interface else route
    name, boot_id = socket.gethostname(), _boot_id()
    # Slurm may hide the other tasks' GPUs, and tell each task that it has GPU 0.
    usable = sorted(str(p) for p in Path("/dev").glob("nvidia[0-9]*") if os.access(p, os.R_OK))
    count = 1 + (each - dropped) * (cluster.role == WORKER)
    with reserved_addresses(address if cluster.alone else network.EVERY_INTERFACE, count) as held:
        yield Offer(
            name=name,
            address=LOOPBACK if network.is_loopback(address) else address,
            ports=[split_address(entry)[1] for entry in held],
            cpus=_digest(name, boot_id, placement.given_cpus()),
            gpus=_digest(name, boot_id, usable, os.environ.get("CUDA_VISIBLE_DEVICES")),
            boot_id=boot_id,
            sources=() if cluster.alone else [route, *network.interface_addresses().values()],
        )


def part(job: Job, offers: Sequence[Offer], place: int, restarts: int) -> HostPlan:
    """What the launcher at index `place` of `job.cluster.roles` starts. Each role has an offer."""
    cluster, engine = job.cluster, registry.describe(job.backend)
    # A process that reached the chief over loopback is on the chief's machine.
    hosts = [offers[0].address if o.address == LOOPBACK else o.address for o in offers]
    own = offers[place]
    addresses = [f"{h}:{port}" for h, o in zip(hosts, offers, strict=True) for port in o.ports[1:]]
    first_rank, processes = _among(offers, place, lambda offer: None)
    first_local, local_processes = _among(offers, place, lambda offer: (offer.name, offer.boot_id))
    first_gpu, sharing_gpus = _among(offers, place, lambda offer: offer.gpus)
    replicas = processes if engine.multi_process else job.replicas
    sources = {address for offer in offers for address in (offer.address, *offer.sources)}
    common = Topology(
        processes=processes,
        replicas=replicas,
        local_processes=local_processes,
        coordinator=f"{hosts[0]}:{offers[0].ports[0]}",
        addresses=tuple(addresses),
        launcher=cluster.launcher,
        servers=tuple(h for h, role in zip(hosts, cluster.roles, strict=True) if role == SERVER),
        restarts=restarts,
        admitted=tuple(sorted(a for a in sources if a and not network.is_loopback(a))),
    )
    workers = [
        (
            dataclasses.replace(
                common,
                rank=first_rank + index,
                local_rank=first_local + index,
                gpu_share=(first_gpu + index, sharing_gpus),
                threads_per_op=_threads(job, affinity, replicas=replicas // processes),
            ),
            affinity,
        )
        for index, affinity in enumerate(_affinities(offers, place))
    ]
    services: Sequence[Service] = ()
    if workers and hosts[place] not in hosts[:place]:
        services = engine.services(workers[0][0])
    elif cluster.roles[place] == SERVER and engine.server:
        services = [engine.server(common, hosts[place])]
    title = cluster.title(place, own.label)
    where = "" if cluster.alone else f" on {own.name if cluster.per_rank else title}"
    log_suffix = f" {title.partition(' (')[0]}" if place else ""
    last = restarts >= job.max_restarts and not job.min_replicas
    return HostPlan(workers, services, where, log_suffix, last)


def _among(offers: Sequence[Offer], place: int, key: Callable[[Offer], object]) -> tuple[int, int]:
    """Of the workers whose offers have the same `key`: how many come before ours, and in all."""
    counts = [offer.workers * (key(offer) == key(offers[place])) for offer in offers]
    return sum(counts[:place]), sum(counts)


def _affinities(offers: Sequence[Offer], place: int) -> list[placement.CpuAffinity]:
    if not (workers := offers[place].workers):
        return []
    first, sharing = _among(offers, place, lambda offer: offer.cpus)
    affinities = placement.affinities(sharing, placement.given_cpus(), placement.cpu_quota())
    return affinities[first : first + workers]


def _threads(job: Job, affinity: placement.CpuAffinity, replicas: int) -> int:
    return (job.threads_per_op or max(1, affinity.threads // replicas)) if job.placed else 0


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _digest(*facts: object) -> int:
    return zlib.crc32(repr(facts).encode())
