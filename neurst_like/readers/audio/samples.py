"""Decodes an audio file to one channel at one rate."""

import io
import re
from typing import NamedTuple

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.files import File

MAX_FILE_BYTES = 256 << 20

_SUFFIXES = {".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"}
_SUFFIXES |= {".m4a", ".aac", ".wma", ".webm"}  # Listed so that they are refused, not ignored.
# libsndfile reads a WAV or AIFF file that is cut off as if it were whole, and only logs this.
_CUT_OFF = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_OGG_PAGE_HEADER = 27
# A frame's header, up to 34 bytes of checksum and side information, and the tag.
_MP3_LENGTH = re.compile(rb"\xff[\xe0-\xff].{11,36}(?:Xing|Info)", re.DOTALL)
# ffmpeg, sox and arecord can't know the size when they write to a pipe, and put 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F000000


class Recording(NamedTuple):
    """One channel of float32 samples, with full scale at 1, and how many there are a second."""

    samples: np.ndarray
    rate: int

    def resampled(self, rate: int) -> np.ndarray:
        if rate == self.rate:
            return self.samples
        return require("soxr", "audio").resample(self.samples, self.rate, rate)


def is_audio(file: File) -> bool:
    return file.suffix in _SUFFIXES


def content_of(file: File) -> bytes:
    if file.size > MAX_FILE_BYTES:
        raise ConfigError(
            f"{file.path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Cut it up or remove it."
        )
    return file.read()


def decode(content: bytes, where: str, max_seconds: float) -> Recording:
    """The mean of the file's channels."""
    soundfile = require("soundfile", "audio")
    if not content:
        raise ConfigError(f"{where} is empty. Replace or remove it.")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            rate, frames, log = sound.samplerate, sound.frames, sound.extra_info
            if (seconds := frames / rate) > max_seconds:
                raise ConfigError(
                    f"{where} lasts {seconds:,.2f} s, over the limit of {max_seconds:g} s. "
                    "Cut it up, remove it, or raise `max_seconds`."
                )
            channels = sound.read(frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ConfigError(
            f"{where} is damaged, or is not audio that can be read "
            f"({error.error_string.rstrip('.')}). Save it again as WAV or FLAC, or remove it."
        ) from error
    if (sizes := _CUT_OFF.search(log)) and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        raise ConfigError(
            f"{where} is cut off: it has {int(sizes[2]):,} of {int(sizes[1]):,} bytes of sound. "
            "Copy it again, or remove it."
        )
    # An MP3 file says its length only in a Xing or Info header. Without one, `frames` is a guess.
    is_short = len(channels) < frames and _MP3_LENGTH.search(content)
    if is_short or _ends_within_ogg_page(content):
        raise ConfigError(f"{where} is cut off. Copy it again, or remove it.")
    if not np.isfinite(channels).all():
        raise ConfigError(f"{where} has samples that are NaN or infinite. Replace or remove it.")
    return Recording(channels.mean(axis=1), rate)


def _ends_within_ogg_page(content: bytes) -> bool:
    """The mark on a stream's last page can't tell, since some recorders never set it."""
    end = 0
    while content.startswith(b"OggS", end):
        # A page's header ends with its number of segments. A byte for the size of each follows.
        end += _OGG_PAGE_HEADER
        count = sum(content[end - 1 : end])
        end += count + sum(content[end : end + count])
    return end > len(content)
