"""The flags that several commands share."""

import os
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.backends import registry
from neurst_like.cluster.tf_config import read_tf_config
from neurst_like.config import files
from neurst_like.errors import ConfigError
from neurst_like.launch.job import STALL_TIMEOUT, Job


def define_gin(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("gin_file", [], "A gin file; later ones override", values)
    flags.DEFINE_multi_string("gin_param", [], "A binding that overrides the files", values)


def define_job(values: flags.FlagValues) -> None:
    names = ", ".join(registry.names())
    flags.DEFINE_string("backend", registry.REFERENCE, f"One of {names}.", values)
    flags.DEFINE_integer("replicas", 1, "How many replicas to start.", flag_values=values)
    flags.DEFINE_integer(
        "threads_per_op",
        None,
        "Threads that one op may use. By default a replica's share of the CPUs; 1 in exact mode.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_float(
        "stall_timeout",
        STALL_TIMEOUT,
        "Seconds without progress after which the job is ended or restarted.",
        lower_bound=2,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "max_restarts",
        0,
        "How often to restart after a process dies or stalls.",
        lower_bound=0,
        flag_values=values,
    )


def read_config(values: flags.FlagValues) -> files.Config:
    if not values.gin_file:
        raise ConfigError("Name a config, for example --gin_file=configs/digits.gin.")
    return files.read(values.gin_file, values.gin_param)


def check_job(values: flags.FlagValues) -> None:
    """Refuses a backend or a replica count that can't be run, before any file is made."""
    registry.usable(values.backend, values.replicas)
    if read_tf_config(os.environ):
        raise ConfigError(
            "TF_CONFIG describes a cluster, and this command starts its own processes on one "
            "machine. Unset TF_CONFIG."
        )


def job(values: flags.FlagValues, target: str, log_dir: Path, exact: bool, **fields: Any) -> Job:
    return Job(
        backend=values.backend,
        replicas=values.replicas,
        target=target,
        log_dir=log_dir,
        # How an op splits its work changes its rounding, so it must not follow the replica count.
        threads_per_op=values.threads_per_op or (1 if exact else None),
        stall_timeout=values.stall_timeout,
        max_restarts=values.max_restarts,
        **fields,
    )
