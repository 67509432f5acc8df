"""The `train` and `run` commands, on Ray or Spark."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurst_like.checkpoints import lock, store
from neurst_like.config import files as gin_files
from neurst_like.config import trust
from neurst_like.console import Console
from neurst_like.errors import ConfigError, require_positive
from neurst_like.launch.job import JOIN_TIMEOUT, STALL_TIMEOUT
from neurst_like.launch.pools.driver import drive
from neurst_like.launch.pools.host import MODEL_DIR
from neurst_like.launch.pools.project import Project, located
from neurst_like.launch.pools.work import Request, RunFolder, Work
from neurst_like.launch.signals import ignoring_repeats
from neurst_like.remote.mirror import working_folder

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def train_on(
    launcher: str,
    gin_file: Paths,
    model_dir: str | os.PathLike[str],
    *,
    backend: str,
    replicas: int,
    gin_param: str | Sequence[str] = (),
    min_replicas: int | None = None,
    threads_per_op: int | None = None,
    max_restarts: int = 0,
    stall_timeout: float = STALL_TIMEOUT,
    join_timeout: float = JOIN_TIMEOUT,
    interface: str | None = None,
) -> dict[str, Any]:
    """Trains on "ray" or "spark", and returns the content of result.json.

    It uses the cluster that this process is connected to, if there is one. Each argument is the
    flag of that name.
    """
    others = [f"--stall_timeout={stall_timeout}", *[f"--interface={interface}"] * bool(interface)]
    request = Request(
        launcher,
        backend,
        replicas,
        min_replicas,
        threads_per_op,
        max_restarts,
        join_timeout,
        others,
    )
    return train(request, _listed(gin_file), _listed(gin_param), os.fspath(model_dir))


def train(
    request: Request, files: list[str], params: list[str], model_dir: str, is_new: bool = False
) -> dict[str, Any]:
    """`is_new` says that the caller has just made `model_dir`."""
    config = gin_files.read(files, params)
    keep = config.value("Trainer.keep_checkpoints", store.KEEP)
    require_positive(True, keep_checkpoints=keep or 0)
    project = Project.of_config(config)
    arguments = [
        f"--model_dir={MODEL_DIR}",
        *(f"--gin_file={located(file)}" for file in files),
        *(f"--gin_param={param}" for param in params),
    ]
    with (
        contextlib.ExitStack() as until_uploaded,
        contextlib.closing(Console(model_dir)) as console,
        working_folder(model_dir, keep, console.warn) as folder,
        lock.locked(folder, is_new),
    ):
        trust.record(model_dir, config)
        exact = config.value("Trainer.exact") is True
        run = RunFolder(folder, model_dir, keep)
        try:
            drive(Work(request, "train", arguments, project, run, exact), console)
        finally:  # A terminal that closes now must not cut the last upload short.
            until_uploaded.enter_context(ignoring_repeats())
        return json.loads((folder / "result.json").read_text())


def run_script(request: Request, script: str, arguments: Sequence[str]) -> None:
    if not os.path.isfile(script):
        raise ConfigError(f"There is no script {script}.")
    work = Work(request, "run", [located(script), *arguments], Project.of_script(Path(script)))
    with contextlib.closing(Console()) as console:
        drive(work, console)


def _listed(given: Paths) -> list[str]:
    return [os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given)]
