"""What a worker does for the commands that start from gin files."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer, Observers
from neurst_like.checkpoints.identity import require_same_on_all_ranks
from neurst_like.config import files as gin_files
from neurst_like.config import load, unused
from neurst_like.config.record import ConfigRecorder
from neurst_like.training.startup import announced
from neurst_like.training.trainer import Trainer


def configured_trainer(backend: Backend, config: gin_files.Config) -> Trainer:
    """Has gin build the `Trainer` that `config` describes, with its task and its optimizer."""
    require_same_on_all_ranks(backend, config.comparable())
    # The user's modules may shuffle or split data as they are imported and called.
    seed = config.value("Trainer.seed", 0)
    keras.utils.set_random_seed(seed if isinstance(seed, int) and 0 <= seed < 2**32 else 0)
    load.load(config)
    unused.require_effect(config)
    return load.build("neurst_like.Trainer")


def train(
    backend: Backend, observer: Observer, files: list[str], params: list[str], model_dir: str
) -> dict[str, Any]:
    """The `train` command in one worker. It returns the content of result.json."""
    config = gin_files.read(files, params)
    with (
        announced(observer, "loading the config and the data that it names"),
        warnings_to(observer),
    ):
        trainer = configured_trainer(backend, config)
    recorder = ConfigRecorder(observer, config, Path(model_dir) if backend.is_chief else None)
    with load.plain_errors(), warnings_to(observer):
        return trainer.train(model_dir, backend, _observer=Observers(observer, recorder)).as_dict()


@contextlib.contextmanager
def warnings_to(observer: Observer) -> Iterator[None]:
    """Passes logged warnings to the observer, since tasks and readers can only log."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            observer.warn(record.getMessage())

    logger, handler = logging.getLogger("neurst_like"), Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
