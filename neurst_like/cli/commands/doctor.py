"""`doctor`: says what this machine has, and tries each backend on it."""

import importlib.metadata
import platform
import shutil

from absl import flags

from neurst_like.backends import driver, launchers, registry
from neurst_like.cli import options
from neurst_like.cluster.launchers.detection import described
from neurst_like.errors import EXIT_FAILED, ConfigError, TrainingError
from neurst_like.launch.local import placement
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.probe import probe


def define(values: flags.FlagValues) -> None:
    options.define_cluster(values)


@shared_fork_server()
def run(values: flags.FlagValues, arguments: list[str]) -> int:
    """Fails only for a half-described cluster, or an installed backend that doesn't work."""
    _show("python", f"{platform.python_version()} on {platform.machine()}")
    for package in ("neurst-like", "tensorflow", "keras"):
        _show(package, importlib.metadata.version(package))
    quota = placement.cpu_quota()
    _show("CPUs", f"{len(placement.given_cpus())}" + (f", quota {quota:g}" if quota else ""))
    gpus = driver.gpus()
    _show("GPUs", ", ".join(gpus) or "none that NVIDIA's driver shows")
    for tool, package in (("c++", "g++"), ("make", "make")):
        absent = f"missing: only `install` needs it (apt-get install {package})"
        _show(tool, shutil.which(tool) or absent)
    status = _show_cluster(values)
    print()
    for name in registry.names():
        if problem := registry.describe(name).problem():
            _show(name, f"not ready: {problem}")
            continue
        trials = {name: 0, "  on GPUs": len(gpus)} if gpus else {name: 0}
        for subject, count in trials.items():
            try:
                devices = probe(name, count)
                _show(subject, f"works on {', '.join(devices)}" if count else "works")
            except TrainingError as error:
                _show(subject, f"BROKEN: {error}")
                status = EXIT_FAILED
    return status


def _show_cluster(values: flags.FlagValues) -> int:
    try:
        found = options.cluster(values)
    except ConfigError as error:
        _show("launcher", f"BROKEN: {error}")
        return EXIT_FAILED
    if not found.launcher:
        _show("launcher", "none: a job starts all its processes on this machine")
        return 0
    _show("launcher", f"{found.launcher}, because of {found.evidence}")
    for other in described(options.environment(), launchers.ALL):
        if other.launcher != found.launcher:
            _show("  outranks", f"{other.launcher} ({other.evidence})")
    own = f"a {found.role}" if found.role in found.helpers else found.title(found.index)
    _show("  this process", f"{own}; {found.hosts} run workers")
    first, *_, last = *found.ports, found.ports[-1]
    known = f"{found.coordinator}:{first}" + f"-{last}" * (last != first)
    _show("  coordinator", f"looked up through {found.directory}" if found.directory else known)
    _show("  interface", found.interface or "the one that leads to the coordinator")
    return 0


def _show(subject: str, finding: str) -> None:
    print(f"{subject:<23}{finding}", flush=True)
