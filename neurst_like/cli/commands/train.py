"""`train`: locks the run's folder, and launches the workers."""

import contextlib
import functools
import itertools
import os
import re
import time
import zlib
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.checkpoints import lock, store
from neurst_like.cli import options
from neurst_like.cluster.launchers import sagemaker, slurm
from neurst_like.config import trust
from neurst_like.config.files import Config
from neurst_like.console import Console
from neurst_like.data.cut import require_batch_size
from neurst_like.errors import ConfigError
from neurst_like.launch import identity
from neurst_like.launch.hosts.rendezvous import keeping_members
from neurst_like.launch.job import Job
from neurst_like.launch.signals import ignoring_repeats
from neurst_like.launch.supervisor import launch
from neurst_like.redaction import redact_gin
from neurst_like.remote.mirror import working_folder


def define(values: flags.FlagValues) -> None:
    options.define_gin(values)
    flags.DEFINE_string(
        "model_dir",
        None,
        "The run's folder or URL, where an earlier run is resumed. By default a new one in runs/.",
        values,
    )
    flags.DEFINE_string("trace", None, "FIRST-LAST: write a profile of those steps.", values)
    options.define_job(values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    options.check_job(values)
    if values.trace:
        if not (steps := re.fullmatch(r"(\d{1,18})-(\d{1,18})", values.trace)):
            raise ConfigError(f"--trace={values.trace} is not a range of steps, such as 10-15.")
        binding = f"Trainer.trace_steps = ({int(steps[1])}, {int(steps[2])})"
        values["gin_param"].value = [*values.gin_param, binding]
    config = options.read_config(values)
    require_batch_size(config.value("Trainer.global_batch_size"))
    if not options.is_chief(values):
        launch(_job(values, config, Path()), Console())  # Only rank 0 uses the folder.
        return 0
    named = values.model_dir or _schedulers_folder(values)
    model_dir = named or str(new_folder(Path(values.gin_file[0]).stem))
    keep = config.value("Trainer.keep_checkpoints", store.KEEP)
    with (
        contextlib.ExitStack() as until_uploaded,
        keeping_members(),
        contextlib.closing(Console(model_dir)) as console,
        working_folder(model_dir, keep, console.warn) as folder,
        lock.locked(folder, is_new=not named),
    ):
        trust.record(model_dir, config)
        job = _job(values, config, folder, environment=lock.held_for_workers(folder))
        console.notice(f"Training on {job.backend} with {job.replicas} replica(s), in {model_dir}.")
        if not job.cluster.launcher and (nodes := slurm.allocated_nodes(os.environ)) > 1:
            console.warn(f"Only one of the job's {nodes} nodes will train. Start this with srun.")
        try:
            launch(job, console)
        finally:  # A closed terminal or Slurm's second SIGTERM must not cut the upload short.
            until_uploaded.enter_context(ignoring_repeats())
    return 0


def _job(values: flags.FlagValues, config: Config, folder: Path, **fields: Any) -> Job:
    """Every worker of this job calls `train` in config/targets.py.

    That is named and not imported, since it imports TensorFlow and the launcher must not.
    """
    return options.job(
        values,
        "neurst_like.config.targets:train",
        folder / "logs",
        exact=config.value("Trainer.exact") is True,
        arguments={"files": values.gin_file, "params": values.gin_param, "model_dir": str(folder)},
        identity=functools.partial(identity.of_config, values.gin_file, values.gin_param),
        saves_on_signal=True,
        **fields,
    )


def _schedulers_folder(values: flags.FlagValues) -> str | None:
    stem = Path(values.gin_file[0]).stem
    if options.cluster(values).launcher == "slurm" and (job := slurm.requeued_as(os.environ)):
        # A requeued job must find its folder again, and two srun steps that train different
        # things must not share one.
        params = list(map(redact_gin, values.gin_param))  # A token may be renewed in between.
        command = zlib.crc32(repr([values.backend, values.gin_file, params]).encode())
        return f"runs/{stem}-slurm{job}-{command:08x}"
    return sagemaker.model_dir(os.environ)


def new_folder(name: str) -> Path:
    """Makes a folder in runs/ that no other job has, even one started in the same second."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        folder = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"Can't make {folder}: {error.strerror}. Set --model_dir.") from error
        break
    return folder
