"""WebDataset's shards: tar files in which `a.jpg`, `a.cls` and `a.json` are one sample.

The `webdataset` package can only stream them. Here each is indexed once, for reading in any order.
"""

import contextlib
import dataclasses
import io
import json
import posixpath
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neurst_like.errors import ConfigError
from neurst_like.readers import splits
from neurst_like.readers.files import GZIP_MAGIC, File, is_ignored
from neurst_like.readers.store import cached, key_of, local_path, read_spans


@dataclasses.dataclass(frozen=True, slots=True)
class Member(File):
    """A file within a shard. Its bytes start at `offset` in the local file `stored`."""

    stored: str
    offset: int

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        yield io.BytesIO(self.read())

    def read(self) -> bytes:
        return read_spans(self.stored, [self.offset], [self.size])[0]


class Sample(NamedTuple):
    """Its files, by their extensions in lower case, such as `jpg` or `mask.png`."""

    where: str
    fields: dict[str, Member]

    def only(self, fits: Callable[[File], bool], key: str | None, noun: str, option: str) -> Member:
        """The file whose extension is or starts with `key`, or else the only one that `fits`."""
        fitting = {name: file for name, file in self.fields.items() if fits(file)}
        found = [f for name, f in fitting.items() if not key or f"{name}.".startswith(f"{key}.")]
        if len(found) != 1:
            has = f"has {', '.join(self.fields)}, and so {len(found) or 'no'} {noun}"
            mend = f"Choose one with `{option}`." if fitting else "Add one, or remove the sample."
            raise ConfigError(f"{self.where} {has}{'s' * bool(found)}. {mend}")
        return found[0]

    def value(self, name: str) -> Any:
        """The text of the file `.name` or `.name.txt`, or else that key of the `.json`, or None."""
        file = self.fields.get(name.lower()) or self.fields.get(f"{name.lower()}.txt")
        if not (read := file or self.fields.get("json")):
            return None
        try:
            text = read.read().decode("utf-8-sig")
            record = {name: text.strip()} if file else json.loads(text)
        except ValueError as error:
            kind = "UTF-8 text" if file else "JSON"
            raise ConfigError(f"{read.path} is not {kind} ({error}). Write it again.") from error
        return record.get(name) if isinstance(record, dict) else None


def is_shard(file: File) -> bool:
    return file.suffix in (".tar", ".tgz")


def samples_of(shards: list[File], split: str | None) -> list[Sample]:
    """Those of `split`, which a shard's name or folder gives."""
    chosen = splits.table_splits(shards, split) if split else shards
    found = [sample for shard in chosen for sample in _samples(shard)]
    if chosen and not found:
        raise ConfigError(f"{chosen[0].path} has no samples. Check the path.")
    return found


def values_of(samples: list[Sample], names: Sequence[str], noun: str, option: str) -> list[str]:
    """Each sample's label or text, under the first of `names` that the first sample has."""

    def read(_: Path) -> list[str]:
        name = next((name for name in names if samples[0].value(name) is not None), names[0])
        values = [sample.value(name) for sample in samples]
        for sample, value in zip(samples, values, strict=True):
            if not isinstance(value, str | int | float):
                raise ConfigError(
                    f"{sample.where} has {', '.join(sample.fields)}, and no {noun} in a file "
                    f".{name} or under that key in a .json. Add it, or name another with "
                    f"`{option}`. If this is an archive of folders and no WebDataset, unpack it."
                )
        return list(map(str, values))

    # A shard's version is in each of its members.
    firsts = [next(iter(sample.fields.values())) for sample in samples]
    return cached("shard-values", key_of(firsts, tuple(names)), read)[1]


def _samples(shard: File) -> Iterator[Sample]:
    local = File(local_path(shard), shard.name, shard.size, shard.version)

    def build(folder: Path) -> tuple[bool, list[tuple[str, int, int]]]:
        with local.open() as stream:
            packed = stream.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        if packed:
            with shard.open_unpacked() as stream, (folder / "tar").open("wb") as copy:
                shutil.copyfileobj(stream, copy, 1 << 20)
        return packed, _index(folder / "tar" if packed else local.path, shard.path)

    folder, (packed, index) = cached("shard", key_of(shard), build)
    stored, samples = str(folder / "tar") if packed else local.path, dict[str, Sample]()
    # By key and not by neighbour, since `tar` lists a folder in any order.
    for name, offset, size in index:
        parent, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        if (key := parent + slash + stem) not in samples:
            samples[key] = Sample(f"{shard.path}, sample '{key}'", {})
        if (field := extension.lower()) in samples[key].fields:
            raise ConfigError(f"{shard.path} holds {name} twice. Give each sample its own key.")
        names = f"{shard.path}/{name}", f"{shard.name}/{name}"
        samples[key].fields[field] = Member(*names, size, shard.version, stored, offset)
    return iter(samples.values())


def _index(stored: str | Path, path: str) -> list[tuple[str, int, int]]:
    """Each file's name, offset and size."""
    index, damaged = [], f"{path} is cut off, damaged or not a tar file"
    try:
        with open(stored, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                name = posixpath.normpath(member.name)
                # WebDataset passes over a name with no extension, and over its own `__meta__`.
                is_field = "." in posixpath.basename(name) and not name.startswith("__")
                if member.isdir() or is_ignored(name) or not is_field:
                    continue
                if not member.isreg() or member.issparse():
                    raise ConfigError(
                        f"{path}: {name} is a link. Pack it with `tar -h`, as a file."
                    )
                index.append((name, member.offset_data, member.size))
            # tarfile takes a damaged header for the end, which is marked by zeros alone.
            stream.seek(archive.offset)
            if len(end := stream.read(1 << 20)) < tarfile.BLOCKSIZE or any(end):
                raise ConfigError(f"{damaged}, after {len(index):,} files. Copy it again.")
    except tarfile.TarError as error:
        raise ConfigError(f"{damaged} ({error}). Copy it again.") from error
    return index
