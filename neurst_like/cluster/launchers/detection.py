"""Decides which launcher started this process. It reads nothing but its arguments."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from neurst_like.cluster.launchers import kubernetes, mpi, sagemaker, slurm, tf_config, volcano
from neurst_like.cluster.launchers.membership import Membership
from neurst_like.cluster.topology import split_address
from neurst_like.errors import ConfigError

Reader = Callable[[Mapping[str, str]], Membership | None]

READERS: tuple[Reader, ...] = (
    mpi.read,
    tf_config.read,
    slurm.read,
    kubernetes.read,
    volcano.read,
    sagemaker.read,
)
"""In order of precedence: a launcher comes before those that it can run inside."""


@dataclasses.dataclass(frozen=True)
class ByHand:
    """The flags that describe a cluster."""

    coordinator: str | None = None
    host_index: int | None = None
    hosts: int | None = None
    interface: str | None = None


def detect(environment: Mapping[str, str], flags: ByHand, readers: Sequence[Reader]) -> Membership:
    if flags.host_index is None and flags.hosts not in (None, 1):
        flags = dataclasses.replace(flags, host_index=kubernetes.pod_index(environment))
    if flags.hosts is not None or flags.host_index is not None:
        found = _by_hand(flags)
    else:
        found = _first(environment, readers)
    for name in ("coordinator", "interface"):
        if getattr(flags, name) is not None and not found.launcher:
            raise ConfigError(
                f"--{name} is for a cluster, and no launcher started this process. To start one "
                "by hand, give --coordinator, --host_index and --hosts."
            )
    if flags.coordinator is not None:
        host, port = split_address(flags.coordinator)
        found = dataclasses.replace(found, coordinator=host, port=port, directory="")
    if not (found.alone or found.coordinator or found.directory):
        raise ConfigError(
            f"The launcher ({found.evidence}) does not say where rank 0 is. Give every process "
            "--coordinator=HOST:PORT, with rank 0's host and a free port."
        )
    return dataclasses.replace(found, interface=flags.interface or found.interface)


def described(environment: Mapping[str, str], readers: Sequence[Reader]) -> list[Membership]:
    """Every launcher whose variables are whole, in order of precedence."""
    found = []
    for read in readers:
        try:
            found.append(read(environment))
        except ConfigError:
            continue
    return [membership for membership in found if membership]


def _first(environment: Mapping[str, str], readers: Sequence[Reader]) -> Membership:
    found = next(filter(None, (read(environment) for read in readers)), Membership())
    if not found.launcher:
        kubernetes.refuse_jobset_of_unknown_size(environment)
    for other in described(environment, readers) if found.alone else []:
        if not other.alone:
            raise ConfigError(
                f"{found.launcher} describes a job of one process ({found.evidence}), but "
                f"{other.launcher} started {len(other.roles)}, which would each train alone. "
                "Unset the first, or pass --hosts=1 if that is what you mean."
            )
    return found


def _by_hand(flags: ByHand) -> Membership:
    needed = () if flags.hosts == 1 else ("coordinator", "host_index", "hosts")
    if missing := [f"--{name}" for name in needed if getattr(flags, name) is None]:
        raise ConfigError(
            "A cluster started by hand needs --coordinator, --host_index and --hosts. "
            f"Add {' and '.join(missing)}."
        )
    index, hosts = flags.host_index or 0, flags.hosts or 0
    if not 0 <= index < hosts:
        raise ConfigError(f"--host_index must be from 0 to {hosts - 1}, not {index}.")
    return Membership("flags", f"--host_index={index} --hosts={hosts}", index, hosts)
