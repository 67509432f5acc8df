"""Turns a text file into lines, whichever system saved it."""

import io
import re
from collections.abc import Iterator
from typing import Any

import chardet

from neurst_like.errors import ConfigError
from neurst_like.readers import other_formats
from neurst_like.readers.files import File
from neurst_like.readers.summary import GUESSED, Findings

MAX_LINE_CHARACTERS = 1_000_000

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_IN_USE = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
_DETECTION: Any = {"encoding_era": _IN_USE, "max_bytes": 2 << 20, "compat_names": False}
# Below this, chardet's choice of a code page rests on a letter or two, and is often wrong.
_LEAST_CONFIDENCE = 0.02
# Windows-1252 is chardet's default, and decodes nearly any bytes, those of UTF-8 included.
_UTF_8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def read_lines(file: File, encoding: str | None, cr_ends_line: bool, findings: Any = None) -> Any:
    for block in read_blocks(file, encoding, findings or Findings(), cr_ends_line):
        yield from io.StringIO(block)


def read_blocks(
    file: File, stated: str | None, notes: Findings, cr: bool = True, whole_lines: bool = True
) -> Iterator[str]:
    """Blocks of whole lines. Without `cr`, a lone CR ends a line only in a file with no LF.

    Without `whole_lines`, a line may have any length, and go on in the next block.
    """
    with file.open_unpacked() as stream:
        sample = stream.read(1 << 20)
        other_formats.require_text(file, sample[: other_formats.START_BYTES])
        newline = None if cr or b"\n" not in sample else "\n"
        # Lines of ASCII tell chardet nothing, and the first accent may come late.
        goes_on = re.compile(b"[\r\n]" if whole_lines else b".")
        while sample.isascii() and b"\0" not in sample and goes_on.search(sample):
            sample = stream.read(1 << 20)
        sample += stream.read(4) or b"  "  # An accent at its very end might pass for cut-off UTF-8.
        found = _detected(sample)
        codec = str(found if found in _WITH_BOM else stated or found or "utf-8")
        guessed = not (stated or codec.startswith(("utf", "ascii")))
        notes.add(GUESSED, f"{file.path} ({codec})", guessed)
        stream.seek(0)
        try:
            text, line = io.TextIOWrapper(stream, codec, "surrogateescape", newline), 1
            while block := text.read(MAX_LINE_CHARACTERS) + text.readline(MAX_LINE_CHARACTERS + 2):
                at, fault = _fault(block, codec, guessed, whole_lines)
                line += block.count("\n", 0, at)
                if fault:
                    raise ConfigError(f"{file.path}, line {line} {fault}.")
                # Joined files carry a BOM on later lines too.
                yield re.sub("(?m)^\ufeff+", "", block) if "\ufeff" in block else block
        except (LookupError, UnicodeError) as error:
            raise ConfigError(f"{file.path} can't be read as {codec} ({error}).") from error


def _detected(sample: bytes) -> str | None:
    """chardet's verdict. An unsure one stands only if Windows-1252 gives the same text."""
    verdict = chardet.detect(sample, **_DETECTION)
    if not (found := verdict["encoding"]) or verdict["confidence"] >= _LEAST_CONFIDENCE:
        return found
    agree = sample.decode(found, "replace") == sample.decode("cp1252", "replace")
    return "cp1252" if agree else None


def _fault(block: str, codec: str, guessed: bool, whole_lines: bool) -> tuple[int, str]:
    """Where the block's fault is, and what it is; or else the block's length."""
    last = block.rfind("\n", 0, MAX_LINE_CHARACTERS) + 1  # Only the last line can be too long.
    if whole_lines and len(block[last:].rstrip("\r\n")) > MAX_LINE_CHARACTERS:
        return last, f"is over the limit of {MAX_LINE_CHARACTERS:,} characters. Break it up"
    if "\0" in block:
        return block.index("\0"), "holds a NUL byte, so it is not text. Save it as CSV or text"
    if bad := not block.isascii() and re.search("[\udc80-\udcff]", block):
        return bad.start(), f"is not valid {codec}. Save it as UTF-8, or set `encoding`"
    if garbled := guessed and codec == "cp1252" and _UTF_8_LETTER.search(block.encode(codec)):
        return garbled.start(), "is not Windows-1252, nor is all the file UTF-8: set `encoding`"
    return len(block), ""
