"""What it takes to turn an engine's source release into a wheel, as plain data."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from neurst_like.errors import TrainingError

NATIVE = Path(__file__).parent / "native"

# The engines' build files predate CMake 4 and setuptools 80, which dropped features that they use.
BUILD_TOOLS = ("cmake==3.25.2", "setuptools==79.0.1")


@dataclasses.dataclass(frozen=True)
class Edit:
    """Replaces `old`, which must occur exactly `count` times in the release's file `path`."""

    path: str
    old: str
    new: str
    reason: str
    count: int = 1

    def apply(self, source: Path) -> None:
        file = source / self.path
        text = file.read_text(encoding="utf-8") if file.is_file() else ""
        found = text.count(self.old)
        if found != self.count:
            raise TrainingError(
                f"An edit to {self.path} no longer applies: expected {self.count} of "
                f"{self.old!r}, found {found}. Its reason: {self.reason}"
            )
        file.write_text(text.replace(self.old, self.new), encoding="utf-8")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One build of one engine.

    `commands` run in the unpacked release and must leave one wheel in its `dist` folder, with
    `{label}` as the local part of its version. They and the values of `environment` may name
    `{python}`, `{jobs}`, `{label}` and `{tools}`, the folder that `tools` are installed in.

    `variant` and `found` are left out of the digest, so that a machine that only runs a build
    need not have what it was built with.
    """

    engine: str  # Also the release's name on the package index.
    version: str
    sha256: str
    distribution: str  # The name that the wheel installs under.
    commands: tuple[tuple[str, ...], ...]
    edits: tuple[Edit, ...] = ()
    files: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # Ours, by place in it.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tools: tuple[str, ...] = BUILD_TOOLS
    variant: tuple[str, ...] = ()  # Words that tell this build from the plain one, for the label.
    found: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Paths, by variable.
    flags: tuple[str, ...] = ()  # Those with which `install` makes it.

    def digest(self, *target: str) -> str:
        """A hash of all that shapes the wheel when it is built for `target`, and nothing else."""
        facts = [
            target,
            self.sha256,
            self.commands,
            self.tools,
            dict(self.environment),
            [(edit.path, edit.old, edit.new) for edit in self.edits],
            {place: file.read_text(encoding="utf-8") for place, file in self.files.items()},
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
