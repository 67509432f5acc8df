"""One-off copies from and to a store, for the commands that do not train."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from neurst_like import files
from neurst_like.cache import private_folder
from neurst_like.errors import ConfigError, TrainingError
from neurst_like.remote import downloads, layout
from neurst_like.remote.folder import RemoteFolder, StoreError, is_url, local_path

_NOT_FETCHED = ("logs/", "tensorboard/", f"{layout.CHECKPOINTS}/")


@contextlib.contextmanager
def fetched(
    model_dir_or_file: str,
    checkpoints: bool = False,
    *,
    newest: int | None = None,
    only: Collection[str] | None = None,
) -> Iterator[Path]:
    """A local path from which to read a run folder or a file, until the block ends.

    Args:
        model_dir_or_file: A URL, or a local path, which is yielded as it is.
        checkpoints: Whether to download `checkpoints/`. Logs and events never are.
        newest: Stop once this many whole checkpoints have been downloaded.
        only: Of the other files and folders at the top of the run, download just these.
    """
    if not is_url(model_dir_or_file):
        yield local_path(model_dir_or_file)
        return
    remote = RemoteFolder(model_dir_or_file)
    with _scratch(private_folder("remote")) as scratch:
        copy = scratch / remote.name
        if remote.is_file():
            remote.download("", copy)
            yield copy
            return
        names = {name for name in remote.names() if not layout.is_private(name)}
        if not names:
            raise ConfigError(f"There is nothing at {remote.url}. Check the URL.")
        names -= layout.unfinished(names)
        copy.mkdir()
        whole = 0
        for _, is_whole in downloads.checkpoints(remote, names, copy) if checkpoints else ():
            whole += is_whole
            if whole == newest:
                break
        wanted = [name for name in names if not name.startswith(_NOT_FETCHED)]
        downloads.files(
            remote, [n for n in wanted if only is None or n.split("/")[0] in only], copy
        )
        yield copy


@contextlib.contextmanager
def published(path: str) -> Iterator[Path]:
    """A path at which to make a file or a folder, which goes to `path` if the block succeeds.

    Files of the same name are replaced. Nothing else in a folder that is already there is removed.
    """
    if not is_url(path):
        target = local_path(path).resolve()
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise ConfigError(f"{path} is neither a file nor a folder. Name another output.")
        # On the target's own file system, so that a rename can finish the job.
        with _scratch(target if target.is_dir() else target.parent) as scratch:
            made = scratch / (target.name or "output")
            yield made
            _move(_checked(made, path), target)
        return
    remote = RemoteFolder(path)
    if not remote.is_file():
        remote.names()  # A bad bucket or bad credentials show now, and not after the work.
    with _scratch(private_folder("remote")) as scratch:
        made = scratch / remote.name
        yield made
        names = [""] if _checked(made, path).is_file() else layout.manifests_last(layout.scan(made))
        try:
            for name in names:
                remote.upload(made / name, name)
        finally:  # Also after a success, for the sake of an earlier try that was killed.
            with contextlib.suppress(StoreError):
                remote.abort_multipart_uploads(only=names)


def copy_outputs(run: Path, to: Path) -> None:
    """Copies a run's files, other than its checkpoints, into another local folder."""
    with files.writing(to):
        for name in layout.scan(run):
            # SageMaker's agent marks the files that it syncs with empty ones beside them.
            if not name.startswith(f"{layout.CHECKPOINTS}/") and ".sagemaker-upload" not in name:
                (to / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run / name, to / name)


def _checked(made: Path, path: str) -> Path:
    if not made.exists():
        raise TrainingError(f"Nothing was written for {path}.")
    return made


def _move(made: Path, target: Path) -> None:
    if target.is_dir() and not made.is_dir():
        raise ConfigError(f"{target} is a folder. Name a file to write.")
    try:
        if not target.is_dir():
            os.replace(made, target)
            return
    except OSError as error:
        raise ConfigError(f"Can't write {target}: {error.strerror}.") from error
    for name in layout.manifests_last(os.listdir(made)):
        _move(made / name, target / name)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=files.UNFINISHED, dir=parent)
    except OSError as error:
        raise ConfigError(f"Can't write in {parent}: {error.strerror}.") from error
    with scratch as name:
        yield Path(name)
