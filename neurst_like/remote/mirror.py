"""A `model_dir` at a URL: the run works in a local folder, and the store is kept up to date."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from neurst_like.checkpoints import lock
from neurst_like.cluster.launchers import sagemaker
from neurst_like.errors import ConfigError, Stopped, TrainingError, require_positive
from neurst_like.remote.background import BackgroundUploader
from neurst_like.remote.copies import copy_outputs, fetched, published
from neurst_like.remote.folder import RemoteFolder, is_url, local_path
from neurst_like.remote.lease import Lease
from neurst_like.remote.staging import Staging
from neurst_like.remote.uploads import Uploads

__all__ = ["fetched", "is_url", "published", "working_folder"]


@contextlib.contextmanager
def working_folder(model_dir: str, keep: int, warn: Callable[[str], None]) -> Iterator[Path]:
    """The local folder in which to train. For a URL, the store has it all when the block ends.

    Args:
        model_dir: An fsspec URL, or a local path, which is yielded as it is. The exception is
            SageMaker's model folder, which a spot interruption loses: the run works in
            SageMaker's checkpoint folder if there is one, and its outputs are copied at the end.
        keep: How many checkpoints the store keeps.
        warn: Told of outages and waits, from any thread.
    """
    if not is_url(model_dir):
        folder = local_path(model_dir)
        durable = sagemaker.checkpoint_folder(os.environ, folder)
        yield durable or folder
        if durable:
            copy_outputs(durable, folder)
        return
    require_positive(True, keep_checkpoints=keep)
    remote = RemoteFolder(model_dir)
    staging = Staging(remote, warn)
    lease = Lease(remote, staging.folder)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.locked(staging.home))
        except ConfigError as error:
            raise ConfigError(f"Can't use the staging folder of {remote.url}. {error}") from error
        stack.enter_context(lease.held(warn))
        if remote.is_file():
            raise ConfigError(f"{remote.url} is a file. Use another --model_dir.")
        uploads = Uploads(remote, lease, staging, staging.fill(), keep)
        background = BackgroundUploader(uploads, staging.folder, warn)
        try:
            yield staging.folder
        except Stopped:
            background.finish()  # Its error wins, since `Stopped` promises a saved checkpoint.
            staging.discard()
            raise
        except BaseException:
            # The folder stays, because the error may point to a log in it.
            try:
                background.finish()
            except TrainingError as error:
                warn(str(error))
            raise
        background.finish()
        staging.discard()
