"""`train`."""

import contextlib
import itertools
import time
from pathlib import Path

from absl import flags

from neurst_like.checkpoints import lock, store
from neurst_like.cli import options
from neurst_like.console import Console
from neurst_like.errors import ConfigError
from neurst_like.launch.supervisor import launch
from neurst_like.remote.mirror import working_folder


def define(values: flags.FlagValues) -> None:
    options.define_gin(values)
    flags.DEFINE_string(
        "model_dir",
        None,
        "The run's folder or URL, where an earlier run is resumed. By default a new one in runs/.",
        values,
    )
    options.define_job(values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    options.check_job(values)
    config = options.read_config(values)
    model_dir = values.model_dir or str(_new_folder(values.gin_file[0]))
    keep = config.value("Trainer.keep_checkpoints", store.KEEP)
    with (
        contextlib.closing(Console(model_dir)) as console,
        working_folder(model_dir, keep, console.warn) as folder,
        lock.locked(folder),
    ):
        given = {"files": values.gin_file, "params": values.gin_param, "model_dir": str(folder)}
        job = options.job(
            values,
            "neurst_like.config.targets:train",
            folder / "logs",
            exact=config.value("Trainer.exact") is True,
            arguments=given,
            environment=lock.held_for_workers(folder),
            saves_on_signal=True,
        )
        console.notice(f"Training on {job.backend} with {job.replicas} replica(s), in {model_dir}.")
        launch(job, console)
    return 0


def _new_folder(gin_file: str) -> Path:
    stem = f"{Path(gin_file).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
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
