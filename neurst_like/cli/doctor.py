"""`doctor`."""

import importlib.metadata
import platform
import shutil

from absl import flags

from neurst_like.backends import registry
from neurst_like.errors import EXIT_FAILED, TrainingError
from neurst_like.launch import placement
from neurst_like.launch.probe import probe
from neurst_like.launch.template import shared_template


def define(values: flags.FlagValues) -> None:
    """It has no flags."""


@shared_template()
def run(values: flags.FlagValues, arguments: list[str]) -> int:
    """Fails only for a backend that is installed and doesn't work."""
    _show("python", f"{platform.python_version()} on {platform.machine()}")
    for package in ("neurst-like", "tensorflow", "keras"):
        _show(package, importlib.metadata.version(package))
    quota = placement.cpu_quota()
    _show("CPUs", f"{len(placement.given_cpus())}" + (f", quota {quota:g}" if quota else ""))
    for tool, package in (("c++", "g++"), ("make", "make")):
        absent = f"missing: only `install` needs it (apt-get install {package})"
        _show(tool, shutil.which(tool) or absent)
    print()
    status = 0
    for name in registry.names():
        if problem := registry.describe(name).problem():
            _show(name, f"not ready: {problem}")
            continue
        try:
            probe(name)
            _show(name, "works")
        except TrainingError as error:
            _show(name, f"BROKEN: {error}")
            status = EXIT_FAILED
    return status


def _show(subject: str, finding: str) -> None:
    print(f"{subject:<23}{finding}", flush=True)
