"""The flags that several commands share."""

import os
import socket
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.backends import launchers, registry
from neurst_like.cluster import network
from neurst_like.cluster.launchers import sagemaker
from neurst_like.cluster.launchers.detection import ByHand, detect
from neurst_like.cluster.launchers.membership import Membership
from neurst_like.config import files
from neurst_like.errors import ConfigError
from neurst_like.launch.job import (
    JOIN_TIMEOUT,
    MAX_REPLICAS_A_HOST,
    STALL_TIMEOUT,
    Job,
    require_room,
)

# Limits against slips of the keyboard, far beyond what any job needs.
MOST_SECONDS = 2_000_000  # 23 days. Engines count a timeout's milliseconds in 32 bits.
MOST_HOSTS = 65_536
_MOST_THREADS = 1024
_MOST_RESTARTS = 1_000_000


def define_gin(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("gin_file", [], "A gin file; later ones override", values)
    flags.DEFINE_multi_string("gin_param", [], "A binding that overrides the files", values)


def define_job(values: flags.FlagValues) -> None:
    names = ", ".join(registry.names())
    flags.DEFINE_string("backend", registry.REFERENCE, f"One of {names}.", values)
    flags.DEFINE_integer(
        "replicas",
        None,
        "How many replicas the whole job has. By default one for each process that was started.",
        lower_bound=1,
        upper_bound=MOST_HOSTS * MAX_REPLICAS_A_HOST,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "threads_per_op",
        None,
        "Threads that one op may use. By default a replica's share of the CPUs; 1 in exact mode.",
        lower_bound=1,
        upper_bound=_MOST_THREADS,
        flag_values=values,
    )
    flags.DEFINE_float(
        "stall_timeout",
        STALL_TIMEOUT,
        "Seconds without progress after which the job is ended or restarted.",
        lower_bound=2,
        upper_bound=MOST_SECONDS,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "max_restarts",
        0,
        "How often to restart after a process dies or stalls.",
        lower_bound=0,
        upper_bound=_MOST_RESTARTS,
        flag_values=values,
    )
    define_cluster(values)
    flags.DEFINE_float(
        "join_timeout",
        JOIN_TIMEOUT,
        "Seconds to wait for the other hosts of a cluster.",
        lower_bound=1,
        upper_bound=MOST_SECONDS,
        flag_values=values,
    )


def define_cluster(values: flags.FlagValues) -> None:
    flags.DEFINE_string("coordinator", None, "HOST:PORT at which host 0 is to listen.", values)
    flags.DEFINE_integer(
        "host_index",
        None,
        "This host's index in a cluster started by hand.",
        0,
        MOST_HOSTS - 1,
        values,
    )
    flags.DEFINE_integer(
        "hosts",
        None,
        "How many hosts are started by hand. With 1, any launcher is ignored.",
        lower_bound=1,
        upper_bound=MOST_HOSTS,
        flag_values=values,
    )
    flags.DEFINE_string(
        "interface",
        None,
        "The network interface for the engine. By default the one that leads to the coordinator.",
        values,
    )


def read_config(values: flags.FlagValues) -> files.Config:
    """Adds to `values.gin_param` the data folders that the platform gives and the config lacks."""
    if not values.gin_file:
        raise ConfigError("Name a config, for example --gin_file=configs/digits.gin.")
    config = files.read(values.gin_file, values.gin_param)
    used = [leaf for binding in config.bindings for leaf in files.leaves(binding.value)]
    supplied = [
        f"{name} = {folder!r}"
        for name, folder in sorted(sagemaker.macros(os.environ).items())
        if files.Macro(name) in used and config.value(name) is None
    ]
    if not supplied:
        return config
    values["gin_param"].value = [*values.gin_param, *supplied]
    return files.read(values.gin_file, values.gin_param)


def environment() -> dict[str, str]:
    """The variables from which a launcher is detected. Not every shell exports HOSTNAME."""
    return {"HOSTNAME": socket.gethostname(), **os.environ}


def cluster(values: flags.FlagValues) -> Membership:
    by_hand = ByHand(values.coordinator, values.host_index, values.hosts, values.interface)
    return detect(environment(), by_hand, launchers.ALL)


def is_chief(values: flags.FlagValues) -> bool:
    """Whether this process starts rank 0. Only that one may lock, write or show the run."""
    return cluster(values).is_chief


def check_job(values: flags.FlagValues) -> None:
    """Refuses a job that can't be run, before any file is made, and fills in `values.replicas`."""
    found = cluster(values)
    if values.replicas is None:
        values["replicas"].value = found.hosts
    engine = registry.describe(values.backend)
    if not found.alone and not engine.multi_process:
        able = [name for name in registry.names() if registry.describe(name).multi_process]
        raise ConfigError(
            f"The {values.backend} backend runs in one process, and this is one of "
            f"{len(found.roles)} ({found.evidence}). Use --backend with one of {', '.join(able)}, "
            "or pass --hosts=1 to have each train alone."
        )
    registry.usable(values.backend, values.replicas)
    require_room(values.replicas, found.hosts)
    if found.per_rank and engine.multi_process and values.replicas != found.hosts:
        raise ConfigError(
            f"--replicas={values.replicas}, but the launcher started {found.hosts} process(es), "
            f"one for each replica ({found.evidence}). Leave out --replicas."
        )
    if values.replicas % found.hosts:
        raise ConfigError(
            f"--replicas={values.replicas} is the total for the job, and must be a multiple of its "
            f"{found.hosts} hosts ({found.evidence})."
        )
    if found.interface:
        network.interface_address(found.interface)
    if least := _min_replicas(values):
        _check_elastic(least, values.replicas, values.backend, found)


def _min_replicas(values: flags.FlagValues) -> int | None:
    """Only the commands that train have the flag."""
    return values.min_replicas if "min_replicas" in values else None


def _check_elastic(least: int, replicas: int, backend: str, found: Membership) -> None:
    if least > replicas:
        raise ConfigError(f"--min_replicas={least} is above --replicas={replicas}.")
    if not registry.describe(backend).multi_process:
        raise ConfigError(f"{backend} runs in one process, so it can't use --min_replicas.")
    if found.per_rank:
        raise ConfigError(
            f"--min_replicas can't work here ({found.evidence}): this launcher ends the job when "
            "it loses a process. Use --max_restarts, or start one command on each host."
        )


def job(values: flags.FlagValues, target: str, log_dir: Path, exact: bool, **fields: Any) -> Job:
    """Only the chief's `log_dir` is used. The other hosts send their logs there."""
    found = cluster(values)
    return Job(
        backend=values.backend,
        replicas=values.replicas or found.hosts,
        target=target,
        log_dir=log_dir,
        # How an op splits its work changes its rounding, so it must not follow the replica count.
        threads_per_op=values.threads_per_op or (1 if exact else None),
        stall_timeout=values.stall_timeout,
        max_restarts=values.max_restarts,
        cluster=found,
        join_timeout=values.join_timeout,
        min_replicas=_min_replicas(values),
        **fields,
    )
