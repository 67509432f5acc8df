"""Reads the variables of SageMaker's training toolkit."""

import json
from collections.abc import Mapping
from pathlib import Path

from neurst_like.cluster.launchers.membership import Membership, Variables
from neurst_like.errors import ConfigError

CHECKPOINTS = Path("/opt/ml/checkpoints")

_CHANNEL = "SM_CHANNEL_"


def read(environment: Mapping[str, str]) -> Membership | None:
    variables = Variables(environment, "SM_HOSTS", "SM_CURRENT_HOST")
    if not variables:
        return None
    names, own = hosts(environment), variables.text("SM_CURRENT_HOST")
    if own not in names:
        raise variables.error("SM_CURRENT_HOST is not one of SM_HOSTS")
    return Membership(
        "sagemaker",
        variables.evidence,
        names.index(own),
        len(names),
        coordinator=names[0],
        job=",".join(names),
        names=names,
    )


def hosts(environment: Mapping[str, str]) -> tuple[str, ...]:
    variables = Variables(environment, "SM_HOSTS", "SM_CURRENT_HOST")
    text = variables.text("SM_HOSTS")
    try:
        names = json.loads(text)
    except ValueError:
        names = None
    if not names or not isinstance(names, list) or not all(isinstance(n, str) for n in names):
        raise variables.error("SM_HOSTS is not a JSON list of names")
    return tuple(names)


def macros(environment: Mapping[str, str]) -> dict[str, str]:
    """Gin macros: each channel's folder by its variable's name, and the training one as DATA."""
    folders = {name: path for name, path in environment.items() if name.startswith(_CHANNEL)}
    named = [folders[n] for n in (f"{_CHANNEL}TRAIN", f"{_CHANNEL}TRAINING") if n in folders]
    candidates = named or list(folders.values())
    if folders:
        _require_whole_files(environment)
    return folders | ({"DATA": candidates[0]} if len(candidates) == 1 else {})


def model_dir(environment: Mapping[str, str]) -> str | None:
    """The folder that SageMaker uploads when the job ends."""
    return environment.get("SM_MODEL_DIR")


def checkpoint_folder(environment: Mapping[str, str], run_folder: Path) -> Path | None:
    """Where to train instead, if `run_folder` is in the model folder and the job keeps checkpoints.

    SageMaker makes this folder for a job with a `CheckpointConfig`, syncs it to S3, and restores
    it after a spot interruption. It restores no other.
    """
    if not (model := model_dir(environment)) or not CHECKPOINTS.is_dir():
        return None
    run_folder, model_folder = run_folder.resolve(), Path(model).resolve()
    if not run_folder.is_relative_to(model_folder):
        return None
    return CHECKPOINTS / run_folder.relative_to(model_folder)


def _require_whole_files(environment: Mapping[str, str]) -> None:
    try:
        channels = json.loads(environment.get("SM_INPUT_DATA_CONFIG", "{}"))
        settings = {name: list(channel.values()) for name, channel in channels.items()}
    except (ValueError, AttributeError):
        raise ConfigError("SM_INPUT_DATA_CONFIG is not a JSON object of channels.") from None
    for name, values in settings.items():
        for unfit, fit in (("ShardedByS3Key", "FullyReplicated"), ("Pipe", "File or FastFile")):
            if unfit in values:
                raise ConfigError(
                    f"The channel '{name}' is set to {unfit}, but every host must be able to read "
                    f"every example. Use {fit}."
                )
