"""Recordings with their text, as a source."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError, require_positive
from neurst_like.readers import splits
from neurst_like.readers.audio.layouts import Listing, Utterance
from neurst_like.readers.audio.samples import Recording, content_of, decode
from neurst_like.readers.files import File, Locations
from neurst_like.readers.indexed import Indexed, in_order, objects
from neurst_like.readers.store import cached, key_of
from neurst_like.readers.summary import counted, summarise

_THREADS = 8


def read_audio(
    path: Locations,
    split: str | None = "train",
    *,
    sample_rate: int = 16000,
    max_seconds: float = 40.0,
    labelled: bool = True,
    audio_key: str | None = None,
    text_key: str | None = None,
    encoding: str | None = None,
) -> "AudioSource | None":
    """One split of the recordings at `path`, or None if the data has no such split.

    The layout may be tables of `path` and `text`, LibriSpeech's, WebDataset's shards, or class
    folders, whose names are the text. Data without splits is all "train", and a `split` of None
    takes whatever is there. With `labelled=False` every text is empty.
    """
    splits.check_split(split)
    require_positive(True, sample_rate=sample_rate or 0)
    require_positive(False, max_seconds=max_seconds or 0)
    listing = Listing(labelled, audio_key, text_key, encoding)
    if not (utterances := listing.utterances(path, split)):
        return None
    source = AudioSource(utterances, sample_rate, max_seconds)
    facts = counted(len(source), "recording"), f"{source.lengths.sum() / sample_rate / 60:,.1f} min"
    source.summaries = summarise(path, *facts, warnings=listing.findings.warnings)
    return source


def read_transcripts(
    path: Locations,
    split: str,
    audio_key: str | None = None,
    text_key: str | None = None,
    encoding: str | None = None,
) -> Source | None:
    """What `read_audio(...).texts()` gives, without the wait for every recording to be decoded."""
    utterances = Listing(True, audio_key, text_key, encoding).utterances(path, split)
    return _text_source(objects([each.text for each in utterances])) if utterances else None


def _text_source(texts: np.ndarray) -> Source:
    return Indexed(len(texts), texts.__getitem__, key_of(texts.tolist()))


class AudioSource(Indexed):
    """Gives (float32 samples [n, longest], texts [n]). Its `lengths` count samples.

    Every file is decoded once beforehand, so that a broken one can't end a run hours in.
    """

    lengths: np.ndarray

    def __init__(
        self, utterances: Sequence[Utterance], sample_rate: int, max_seconds: float
    ) -> None:
        self.sample_rate = sample_rate
        self._max_seconds = max_seconds
        self._files = [utterance.file for utterance in utterances]
        self._texts = objects([utterance.text for utterance in utterances])
        folder, sha = cached("audio", key_of(self._files, sample_rate, max_seconds), self._check)
        fingerprint = key_of(sha, sample_rate, self._texts.tolist())
        super().__init__(len(utterances), self._batch, fingerprint, np.load(folder / "lengths.npy"))

    @property
    def names(self) -> np.ndarray:
        """Each recording's path below the data's folder, or below its table's."""
        return self._kept(objects([file.name for file in self._files]))

    def texts(self) -> Source:
        """The text alone, for `train_vocabulary` and `tokenize`. Reading it opens no file."""
        return _text_source(self._kept(self._texts))

    def recordings(self, indices: np.ndarray) -> list[Recording]:
        """The sound at `indices`, each at its file's own rate."""
        rows = indices if self._rows is None else self._rows[indices]
        files = [self._files[row] for row in rows]
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(lambda f: decode(content_of(f), f.path, self._max_seconds), files))

    def _load(self, file: File) -> tuple[np.ndarray, bytes]:
        """A file's samples, and the hash of its bytes."""
        content = content_of(file)
        samples = decode(content, file.path, self._max_seconds).resampled(self.sample_rate)
        if not samples.size:
            raise ConfigError(f"{file.path} has a header but no sound. Replace or remove it.")
        return samples, hashlib.sha256(content).digest()

    def _load_many(self, rows: np.ndarray) -> list[tuple[np.ndarray, bytes]]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(self._load, [self._files[row] for row in rows]))

    def _check(self, folder: Path) -> str:
        sha, lengths = hashlib.sha256(), []
        for rows in in_order(len(self._files), 4 * _THREADS):
            for samples, hashed in self._load_many(rows):
                sha.update(hashed)
                lengths.append(len(samples))
        np.save(folder / "lengths.npy", np.array(lengths, np.int64))
        return sha.hexdigest()

    def _batch(self, rows: np.ndarray) -> Batch:
        return padded([samples for samples, _ in self._load_many(rows)]), self._texts[rows]


def padded(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Sequences of any lengths, as float32 rows with zeros up to the longest."""
    longest = max(sequences, key=len, default=np.zeros(0))
    batch = np.zeros((len(sequences), *longest.shape), np.float32)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return batch
