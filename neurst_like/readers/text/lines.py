"""Lines of text, alone or in parallel."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet
import numpy as np

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.readers.decoding import read_lines
from neurst_like.readers.files import File, Locations, find
from neurst_like.readers.indexed import Indexed, chain, objects
from neurst_like.readers.store import Blobs, cached, key_of
from neurst_like.readers.summary import BLANK, GUESSED, Findings, counted, summarise


def read_text(path: Locations, *, skip_empty: bool = False, encoding: str | None = None) -> Source:
    """Each line as a string, in an object array."""
    return _read(path, [[file] for file in find(path)], skip_empty, encoding)


def read_parallel_text(
    source: Locations, target: Locations, *, skip_empty: bool = False, encoding: str | None = None
) -> Source:
    """(source lines, target lines), paired by file order and line number."""
    sources, targets = find(source), find(target)
    if len(sources) != len(targets):
        raise ConfigError(
            f"{source} has {len(sources)} files but {target} has {len(targets)}. "
            "Give one target file for each source file."
        )
    return _read(source, [*zip(sources, targets, strict=True)], skip_empty, encoding)


class _Lines:
    """One file, tidied into the cache. `used` counts its lines, less the blank ones at the end."""

    def __init__(self, file: File, encoding: str | None) -> None:
        sha, findings, self.used, self.path = hashlib.sha256(), Findings(), 0, file.path

        def tidy_lines() -> Iterator[bytes]:
            lines = read_lines(file, encoding, cr_ends_line=False, findings=findings)
            for number, line in enumerate(lines, 1):
                if blob := unicodedata.normalize("NFC", line.strip()).encode():
                    sha.update(b"\n" * (number - self.used) + blob)
                    self.used = number
                yield blob

        def build(folder: Path) -> tuple[int, str, list[str]]:
            Blobs.write(folder / "lines", tidy_lines())
            return self.used, sha.hexdigest(), findings.examples(GUESSED)

        key = key_of(file, encoding, chardet.__version__)
        folder, (self.used, self.sha, self.guessed) = cached("lines", key, build)
        self.blobs = Blobs(folder / "lines")

    def read(self, rows: np.ndarray) -> np.ndarray:
        return objects([blob.decode() for blob in self.blobs.read(rows)])


def _read(
    path: Locations, files: Sequence[Sequence[File]], skip_empty: bool, encoding: str | None
) -> Source:
    """Each item of `files` is a file, or a file and its translation."""
    groups = [[_Lines(file, encoding) for file in group] for group in files]
    lengths = [max(lines.used for lines in group) for group in groups]
    findings, filled = Findings(), []
    for group, length in zip(groups, lengths, strict=True):
        if any(len(lines.blobs) < length for lines in group):
            counts = " but ".join(f"{lines.path} has {lines.used} lines" for lines in group)
            raise ConfigError(f"{counts}. Parallel files need the same number, in the same order.")
        for example in (example for lines in group for example in lines.guessed):
            findings.add(GUESSED, example)
        if skip_empty:
            filled.append(np.all([lines.blobs.sizes()[:length] for lines in group], axis=0))
            for blank in (blanks := np.flatnonzero(~filled[-1]))[:1]:
                findings.add(BLANK, f"{group[0].path}, line {blank + 1}", len(blanks))
    if not sum(lengths):
        raise ConfigError(f"{groups[0][0].path} has no text. Check the path.")
    sides = [chain([lines.read for lines in side], lengths) for side in zip(*groups, strict=True)]
    look_up = sides[0] if len(sides) == 1 else lambda rows: tuple(side(rows) for side in sides)
    whole = Indexed(sum(lengths), look_up, key_of([x.sha for group in groups for x in group]))
    source = whole.subset(np.flatnonzero(np.concatenate(filled))) if skip_empty else whole
    facts = counted(len(source), "line"), counted(sum(map(len, files)), "file")
    source.summaries = summarise(path, *facts, warnings=findings.warnings)
    return source
