"""The local folder in which a remote run works, and how it is filled when a job starts."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from neurst_like import files
from neurst_like.cache import private_folder
from neurst_like.checkpoints import format
from neurst_like.checkpoints.store import Store
from neurst_like.remote import downloads, layout
from neurst_like.remote.folder import RemoteFolder, StoreError


@dataclasses.dataclass
class Stored:
    """What the store holds. Under the lease nobody else changes it, so it is listed only once.

    Attributes:
        versions: For each file that has been copied either way, the version of the local one.
        steps: The committed checkpoints, other than those known to be damaged.
        damaged: The committed checkpoints that failed their checksums.
    """

    versions: dict[str, layout.Version]
    steps: set[int]
    damaged: set[int]


class Staging:
    def __init__(self, remote: RemoteFolder, warn: Callable[[str], None]) -> None:
        self.home = _home(remote)
        self.folder = self.home / "run"
        self._remote = remote
        self._warn = warn
        self._upload_record = self.home / "uploaded.json"
        self._incoming = self.home / "incoming"
        self._run_id = ""

    def fill(self) -> Stored:
        """Downloads the run. It does so aside, since the folder may hold work not yet uploaded."""
        names = self._tidy_store()
        with files.writing(self.folder):
            _remove(self._incoming)
            self._incoming.mkdir()
            damaged, whole = set(), None
            for step, is_whole in downloads.checkpoints(self._remote, names, self._incoming):
                if is_whole:
                    whole = step
                    break
                damaged.add(step)
            wanted = [name for name in names if not name.startswith(f"{layout.CHECKPOINTS}/")]
            downloads.files(self._remote, wanted, self._incoming)
            versions = layout.scan(self._incoming)
            if (ahead := self._ahead_of(whole)) is not None:
                url = self._remote.url
                self._warn(f"Checkpoint {ahead} never reached {url}. Using the local copy.")
                self._merge(ahead)
            else:
                _remove(self.folder)
                self._incoming.rename(self.folder)
        self.note_uploaded(whole)
        return Stored(versions, set(layout.committed(names)) - damaged, damaged)

    def note_uploaded(self, step: int | None) -> None:
        files.write_text(self._upload_record, json.dumps({"run": self._run_id, "step": step}))

    def abort_multipart_uploads(self) -> None:
        """Call it under the lease, when nobody else can be uploading to the run's folder."""
        try:
            self._remote.abort_multipart_uploads()
        except StoreError as error:  # It needs permissions that training does not.
            self._warn(f"{error} The parts of any upload that was cut off stay in the bucket.")

    def was_cleared(self) -> bool:
        """Whether the cache was emptied while we ran. Then a missing file is no removal to copy."""
        return not (self.home / ".lock").exists()

    def discard(self) -> None:
        with files.writing(self.folder):
            self._upload_record.unlink(missing_ok=True)
            _remove(self.folder)

    def _tidy_store(self) -> set[str]:
        names = self._remote.names()
        if layout.RUN_ID not in names:
            self._remote.write(layout.RUN_ID, uuid.uuid4().hex.encode())
        self._run_id = self._remote.read(layout.RUN_ID).decode(errors="replace")
        self.abort_multipart_uploads()
        unfinished = layout.unfinished(names)
        for name in unfinished:
            self._remote.remove(name)
        return {name for name in names - unfinished if not layout.is_private(name)}

    def _ahead_of(self, stored: int | None) -> int | None:
        """The newest whole local checkpoint of this run that never reached the store.

        One that did reach it, and is not there now, was removed on purpose. So was the whole run,
        if the store has another id.
        """
        path = self._upload_record
        record = json.loads(path.read_bytes()) if path.exists() else {}
        if record.get("run") != self._run_id:
            return None
        reached = max((step for step in (stored, record["step"]) if step is not None), default=-1)
        for step in reversed(Store(self.folder / layout.CHECKPOINTS).steps()):
            if step > reached and layout.is_whole(self.folder / layout.in_checkpoint(step)):
                # A job elsewhere may have begun the run afresh, with another config.
                same = stored is None or _is_same_run(self.folder, step, self._incoming, stored)
                return step if same else None
        return None

    def _merge(self, ahead: int) -> None:
        """Keeps the local checkpoint `ahead` and the files beside it, and adds the store's rest."""
        for step in Store(self.folder / layout.CHECKPOINTS).steps():
            if step != ahead:
                _remove(self.folder / layout.in_checkpoint(step))
        for name in layout.scan(self._incoming):
            stored, path = layout.step_of(name), self.folder / name
            if (stored is None or stored < ahead) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                os.rename(self._incoming / name, path)
        _remove(self._incoming)


def _home(remote: RemoteFolder) -> Path:
    """Named after the URL without its password, so that work is found after that has changed."""
    home, earlier = (
        private_folder("remote") / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]
        for url in (remote.url, remote.full_url)
    )
    # An earlier release took the whole URL, and may have left a checkpoint there in an outage.
    return earlier if (earlier / "uploaded.json").exists() else home


def _is_same_run(first: Path, first_step: int, second: Path, second_step: int) -> bool:
    """Compares the facts that both checkpoints have, since a later release may record more."""
    ours, theirs = (
        format.read_manifest(run / layout.in_checkpoint(step))["facts"].get("identity", {})
        for run, step in ((first, first_step), (second, second_step))
    )
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return ours == theirs
    return all(theirs.get(key, value) == value for key, value in ours.items())


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
