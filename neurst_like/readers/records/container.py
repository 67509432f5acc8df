"""The TFRecord container: an index of checked records, for reading in any order."""

import functools
import gzip
import hashlib
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers.files import GZIP_MAGIC, File
from neurst_like.readers.indexed import Indexed, chain, objects
from neurst_like.readers.records.framing import FOOTER, HEADER, checksum
from neurst_like.readers.store import cached, key_of, local_path, read_spans

MAX_RECORD_BYTES = 256 << 20

_CHUNK = 1 << 16
_NAME = re.compile(r"\.(tfrecords?|tfrec|tfr|records?)(\.(gz|gzip|zlib|zz|z))?$|-\d+-of-\d+[^/]*$")


def is_tfrecord(file: File) -> bool:
    others = (".parquet", ".csv", ".arrow", ".tar", ".tgz")  # Their shards are numbered alike.
    return bool(_NAME.search(file.name.lower())) and file.suffix not in others


class Records(Indexed):
    """The payloads of TFRecord files, as bytes."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        shards = [_shard(file) for file in files]
        lengths = [len(shard) for shard in shards]
        if not sum(lengths):
            raise ConfigError(f"{files[0].path} has no records. Check the path.")
        self._starts = np.cumsum([0, *lengths])
        super().__init__(
            sum(lengths),
            chain([shard.read for shard in shards], lengths),
            key_of([shard.fingerprint() for shard in shards]),
        )

    def where(self, row: int) -> str:
        shard = int(np.searchsorted(self._starts, row, side="right")) - 1
        return f"{self._files[shard].path}, record {row - self._starts[shard] + 1}"


def _shard(file: File) -> Indexed:
    stored = local_path(file)

    def build(folder: Path) -> tuple[bool, str]:
        with File(stored, file.name, file.size, file.version).open() as stream:
            head = stream.read(HEADER.size)
        packed = _is_packed(head)
        if packed:
            _unpack(stored, folder / "records", head, file.path)
        sha = hashlib.sha256()
        with open(folder / "records" if packed else stored, "rb") as stream:
            ends = itertools.chain([0], _scan(stream, file.path, sha))
            np.fromiter(ends, np.int64).tofile(folder / "offsets")
        return packed, sha.hexdigest()

    folder, (packed, sha) = cached("records", key_of(file), build)
    path = folder / "records" if packed else stored
    offsets = np.fromfile(folder / "offsets", np.int64)

    def look_up(rows: np.ndarray) -> np.ndarray:
        starts = offsets[rows] + HEADER.size
        spans = read_spans(path, starts.tolist(), (offsets[rows + 1] - starts).tolist())
        payloads = [span[: -FOOTER.size] for span in spans]
        for row, span, payload in zip(rows, spans, payloads, strict=True):
            if span[-FOOTER.size :] != FOOTER.pack(checksum(payload)):
                raise ConfigError(f"{file.path}, record {row + 1} changed while in use. Run again.")
        return objects(payloads)

    return Indexed(len(offsets) - 1, look_up, sha)


def _is_header(data: bytes) -> bool:
    return len(data) == HEADER.size and HEADER.unpack(data)[1] == checksum(data[:8])


def _is_packed(head: bytes) -> bool:
    # Test for a plain header first, since its length can look like gzip's or zlib's magic number.
    if _is_header(head) or len(head) < 2:
        return False
    is_zlib = head[0] & 0x0F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return is_zlib or head.startswith(GZIP_MAGIC)


def _unpack(path: str, to: Path, head: bytes, where: str) -> None:
    with open(path, "rb") as stream, to.open("wb") as plain:
        try:
            if head.startswith(GZIP_MAGIC):
                read = functools.partial(gzip.GzipFile(fileobj=stream).read, _CHUNK)
                plain.writelines(iter(read, b""))
                return
            inflater = zlib.decompressobj()
            while chunk := stream.read(_CHUNK):
                plain.write(inflater.decompress(chunk))
            if not inflater.eof:
                raise EOFError("the compressed stream has no end")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ConfigError(f"{where} is cut off or damaged ({error}). Copy it again.") from error


def _scan(stream: Any, path: str, sha: Any) -> Iterator[int]:
    """Checks each record, and yields where it ends."""
    number = 0

    def fault(cause: str) -> ConfigError:
        return ConfigError(f"{path}, record {number} {cause}. Copy or write the file again.")

    while header := stream.read(HEADER.size):
        number += 1
        if len(header) < HEADER.size:
            raise fault("is cut off")
        if not _is_header(header):
            raise fault("has a bad checksum: the file is damaged, or not a TFRecord")
        length = HEADER.unpack(header)[0]
        if length > MAX_RECORD_BYTES:
            raise fault(f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
        payload, footer = stream.read(length), stream.read(FOOTER.size)
        if len(footer) < FOOTER.size:
            raise fault("is cut off")
        if footer != FOOTER.pack(checksum(payload)):
            raise fault("has a bad checksum")
        sha.update(header)
        sha.update(payload)
        yield stream.tell()
