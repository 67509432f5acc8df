"""Finds a backend by name. Importing this module imports no engine and no TensorFlow."""

import importlib.metadata
import os
import pkgutil
import warnings
from typing import TYPE_CHECKING

from neurst_like.api.engine import Engine
from neurst_like.backends import builds, byteps_processes, driver, launchers
from neurst_like.cluster.launchers.detection import ByHand, detect
from neurst_like.cluster.topology import Topology
from neurst_like.errors import ConfigError, suggest

if TYPE_CHECKING:
    from neurst_like.api.backend import Backend

ENTRY_POINTS = "neurst_like.backends"
VARIABLE = "NEURST_LIKE_BACKEND"
REFERENCE = "single"
"""The backend with no engine: the default, and what the others are compared with."""

_BUILT_IN = {
    REFERENCE: Engine("neurst_like.backends.single:Single", multi_process=False, max_replicas=1),
    "horovod": Engine(
        "neurst_like.backends.horovod:Horovod",
        problem=lambda: builds.problem("horovod"),
        variables=("HOROVOD_CONTROLLER", "HOROVOD_DYNAMIC_PROCESS_SETS"),
    ),
    "byteps": Engine(
        "neurst_like.backends.byteps:BytePS",
        services=byteps_processes.services,
        server=byteps_processes.server,
        problem=lambda: builds.problem("byteps"),
        variables=("BYTEPS_PARTITION_BYTES", "BYTEPS_KEY_HASH_FN"),
    ),
    "mirrored": Engine("neurst_like.backends.mirrored:Mirrored", multi_process=False),
    "multi_worker_mirrored": Engine(
        "neurst_like.backends.multi_worker:MultiWorkerMirrored",
        variables=("NEURST_LIKE_COLLECTIVES",),
    ),
}


def names() -> list[str]:
    """Every backend, installed or not: ours, then those that other packages add."""
    added = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    return [*_BUILT_IN, *sorted(added - _BUILT_IN.keys())]


def describe(name: str) -> Engine:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS, name=name):
        return entry.load()
    known = names()
    raise ConfigError(
        f"There is no backend called '{name}'.{suggest(name, known)} "
        f"The backends are {', '.join(known)}."
    )


def usable(name: str, replicas: int) -> Engine:
    """Describes a backend, or says why it can't run `replicas` replicas here."""
    engine = describe(name)
    if replicas < 1:
        raise ConfigError(f"--replicas must be at least 1, not {replicas}.")
    if engine.max_replicas is not None and replicas > engine.max_replicas:
        others = [other for other in names() if describe(other).max_replicas is None]
        raise ConfigError(
            f"The {name} backend can't run {replicas} replicas. "
            f"Use --backend with one of {', '.join(others)}."
        )
    if problem := engine.problem():
        raise ConfigError(problem)
    return engine


def get_backend(name: str | None = None, replicas: int | None = None) -> "Backend":
    """Starts this process's backend, or returns it if it has been started.

    Call it before anything runs a TensorFlow op. Under our launcher, both arguments default to
    what the launcher was given. Without it, only backends that need one process can start.
    """
    from neurst_like.api.backend import Backend

    if Backend.current is None:
        Backend.current = _start(name, replicas)
    backend = Backend.current
    if name not in (None, backend.name) or replicas not in (None, backend.size):
        raise ConfigError(
            f"This process runs the {backend.name} backend with {backend.size} replica(s), "
            "and can't start another. `neurst_like.spawn` runs a function on any, in new processes."
        )
    return backend


def _start(name: str | None, replicas: int | None) -> "Backend":
    launched = Topology.from_environment(os.environ)
    if launched:
        name, topology = os.environ[VARIABLE], launched
    else:
        name, topology = name or REFERENCE, Topology(replicas=replicas or 1)
    engine = usable(name, topology.replicas)
    if not launched and not (cluster := detect(os.environ, ByHand(), launchers.ALL)).alone:
        raise ConfigError(
            f"This is one of {len(cluster.roles)} processes ({cluster.evidence}), which would each "
            "train alone. Have the launcher start `python -m neurst_like run --backend=NAME "
            "SCRIPT`."
        )
    if not launched and engine.multi_process:
        raise ConfigError(
            f"The {name} backend needs its processes started for it. Put the work in a function "
            f"and call `neurst_like.spawn(function, backend={name!r}, replicas={replicas or 2})`, "
            f"or use `neurst-like run --backend={name} --replicas={replicas or 2} script.py`."
        )
    # The class that `_BUILT_IN` or an entry point names, such as `Horovod` in horovod.py.
    backend: Backend = pkgutil.resolve_name(engine.adapter)(topology)
    backend.name = name
    backend.peers.require_rank_order()
    if not launched and (warning := driver.unusable_gpu_warning()):  # A worker tells its launcher.
        warnings.warn(warning, stacklevel=3)
    return backend
