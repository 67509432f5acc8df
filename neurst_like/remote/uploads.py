"""Brings the store up to date with the staging folder, in an order that is safe to cut short."""

from collections.abc import Iterable

from neurst_like.checkpoints.format import ARRAYS, MANIFEST
from neurst_like.checkpoints.store import Store
from neurst_like.errors import TrainingError
from neurst_like.remote import layout
from neurst_like.remote.folder import MissingError, RemoteFolder
from neurst_like.remote.lease import Lease
from neurst_like.remote.staging import Staging, Stored

# These say that the run has ended, so they must not arrive before its last checkpoint.
_CLOSING = ("model.keras", "report.html", "result.json")


class Uploads:
    def __init__(
        self, remote: RemoteFolder, lease: Lease, staging: Staging, stored: Stored, keep: int
    ) -> None:
        self._remote = remote
        self._lease = lease
        self._staging = staging
        self._folder = staging.folder
        self._stored = stored
        self._keep = keep
        self._has_committed = False
        self._leftovers: set[int] = set()

    def waiting(self) -> list[int]:
        """The checkpoints that the store should have and does not, newest first."""
        new = {s for s in Store(self._folder / layout.CHECKPOINTS).steps() if self._is_new(s)}
        kept = sorted(new | self._stored.steps, reverse=True)[: self._keep]
        return [step for step in kept if step in new]

    def send(self) -> None:
        """Sends every changed file, but one checkpoint at most, so that logs never starve."""
        closing = {name: layout.version(self._folder / name) for name in _CLOSING}
        waiting = self.waiting()
        # Scanned after the checkpoint was seen, so the metrics reach at least as far as it does.
        present = layout.scan(self._folder)
        versions = self._stored.versions
        plain = {name for name in versions.keys() | present.keys() if layout.step_of(name) is None}
        gone = plain - present.keys()
        changed = {name for name in plain - gone if versions.get(name) != present[name]}
        if waiting or changed or gone:
            self._lease.renew()
        self._upload(layout.manifests_last(changed - set(_CLOSING)), present)
        if waiting and not self._commit(waiting[0]):
            return
        self._upload([n for n in _CLOSING if n in changed and closing[n] == present[n]], present)
        for name in reversed(layout.manifests_last(gone)):
            # A scan can miss a file that is being replaced.
            if not (self._folder / name).exists() and not self._staging.was_cleared():
                self._remove(name)
        self._prune()

    def _is_new(self, step: int) -> bool:
        name = layout.in_checkpoint(step, MANIFEST)
        return layout.version(self._folder / name) not in (None, self._stored.versions.get(name))

    def _upload(self, names: Iterable[str], present: dict[str, layout.Version]) -> None:
        for name in names:
            if self._upload_unless_gone(name):
                self._stored.versions[name] = present[name]

    def _upload_unless_gone(self, name: str) -> bool:
        self._lease.check()
        try:
            self._remote.upload(self._folder / name, name)
        except MissingError:
            if (self._folder / name).exists():
                raise
            return False
        return True

    def _commit(self, step: int) -> bool:
        """False if the trainer pruned the checkpoint first. Once open, its arrays can't vanish."""
        name = layout.in_checkpoint(step, MANIFEST)
        seen = layout.version(self._folder / name)
        try:
            manifest = (self._folder / name).read_bytes()
        except FileNotFoundError:
            return False
        if step in self._stored.steps | self._stored.damaged:
            self._withdraw(step)
        self._leftovers.add(step)
        if seen is None or not self._upload_unless_gone(layout.in_checkpoint(step, ARRAYS)):
            if (self._folder / name).exists():
                raise TrainingError(f"The local checkpoint {step} has lost its {ARRAYS}.")
            return False
        self._lease.renew()
        self._remote.write(name, manifest)
        self._leftovers.remove(step)
        self._stored.versions[name] = seen
        self._stored.steps.add(step)
        self._has_committed = True
        self._staging.note_uploaded(max(self._stored.steps))
        return True

    def _prune(self) -> None:
        if self._has_committed:
            # By now the trainer has set the damaged ones aside, and those copies have been sent.
            for step in [*self._stored.damaged, *sorted(self._stored.steps)[: -self._keep]]:
                self._withdraw(step)
        for step in sorted(self._leftovers):
            # The manifest too: a write of it may have arrived although its answer did not.
            names = self._remote.names(f"{layout.CHECKPOINTS}/{step}")
            for name in reversed(layout.manifests_last(names)):
                self._remove(name)
            self._leftovers.remove(step)

    def _withdraw(self, step: int) -> None:
        self._remove(layout.in_checkpoint(step, MANIFEST))
        self._stored.steps.discard(step)
        self._stored.damaged.discard(step)
        self._leftovers.add(step)

    def _remove(self, name: str) -> None:
        self._lease.check()
        self._remote.remove(name)
        self._stored.versions.pop(name, None)
