"""Works out which recordings a data set has, and the text of each. It opens none of them."""

import dataclasses
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from neurst_like.errors import ConfigError, suggest
from neurst_like.readers import other_formats, splits, webdataset
from neurst_like.readers.audio.listings import LIBRISPEECH_ENDING, Listings, names_recording
from neurst_like.readers.audio.samples import is_audio
from neurst_like.readers.decoding import read_lines
from neurst_like.readers.files import File, Locations, find
from neurst_like.readers.labelled_files import Finder, class_folders, folder_of
from neurst_like.readers.listings import TextTable
from neurst_like.readers.summary import Findings, named_as
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import TEXT_SUFFIXES

_AUDIO_COLUMNS = (
    *("path", "audio", "audio_path", "audio_filepath", "wav", "wav_filename"),
    *("file", "file_name", "filename", "file_path", "filepath"),
)
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence", "label")
_TEXT_FIELDS = ("txt", *_TEXT_COLUMNS, "cls")
_SEGMENT_COLUMNS = ("start", "start_time", "begin", "offset")
_LOOSE = "in no class folder"


class Utterance(NamedTuple):
    file: File
    text: str


@dataclasses.dataclass
class Listing:
    """Lists utterances, and collects a warning for all that it passes over.

    The attributes are `read_audio`'s arguments.
    """

    labelled: bool
    audio_key: str | None
    text_key: str | None
    encoding: str | None
    findings: Findings = dataclasses.field(default_factory=Findings)

    @property
    def _audio_names(self) -> Sequence[str]:
        return [self.audio_key] if self.audio_key else _AUDIO_COLUMNS

    @property
    def _text_names(self) -> Sequence[str]:
        return [self.text_key] if self.text_key else _TEXT_COLUMNS

    def utterances(self, path: Locations, split: str | None) -> list[Utterance]:
        files = find(path)
        recordings = [file for file in files if is_audio(file)]
        if recordings and split is None and not self.labelled:
            return [Utterance(file, "") for file in recordings]
        # The tools that write shards leave Parquet and JSON beside them.
        is_unpacked = recordings or any(file.suffix in TEXT_SUFFIXES for file in files)
        if any(map(webdataset.is_shard, files)) and not is_unpacked:
            return self._of_shards(named_as(files, webdataset.is_shard, self.findings), split)
        transcripts = [file for file in files if file.name.lower().endswith(LIBRISPEECH_ENDING)]
        key = self.text_key or self.audio_key
        listings = Listings(files, self._audio_names, self._text_names, self.encoding)
        if (key or not transcripts) and (tables := listings.tables(wanted=bool(key))):
            return self._of_tables(tables, listings, split)
        if not recordings:
            raise ConfigError(
                f"{path} has no audio, only files such as {other_formats.described(files[0])}. "
                "Give class folders, tables of `path` and `text`, WebDataset's shards, or "
                "LibriSpeech's layout. Unpack any other archive first."
            )
        if key:
            raise ConfigError(
                f"{path} has no table to take the column '{key}' from. Add one, such as train.csv."
            )
        if transcripts:
            return self._of_librispeech(transcripts, recordings, split)
        return self._of_folders(recordings, listings.held_out(), split)

    def _of_shards(self, shards: list[File], split: str | None) -> list[Utterance]:
        samples = webdataset.samples_of(shards, split)
        files = [x.only(is_audio, self.audio_key, "recording", "audio_key") for x in samples]
        if not (samples and self.labelled):
            return [Utterance(file, "") for file in files]
        names = [self.text_key] if self.text_key else _TEXT_FIELDS
        texts = webdataset.values_of(samples, names, "text", "text_key")
        return [Utterance(f, _tidy(text, f.path)) for f, text in zip(files, texts, strict=True)]

    def _of_tables(
        self, tables: list[File], listings: Listings, split: str | None
    ) -> list[Utterance]:
        opened = splits.tables_with(tables, split)
        finders = {f: Finder(f, is_audio, "recording") for f in set(map(folder_of, opened))}
        utterances, rows = [], 0
        for file in opened:
            audio_names, text_names = self._audio_names, self._text_names
            names, header = [*audio_names, *text_names], listings.has_header(file)
            table = TextTable(file, names, self.encoding, self.findings, header=header)
            own = splits.split_in(file.name)
            parts = [own] * len(table)
            if table.split_column and own in (None, "train"):
                parts = [splits.split_in(x) or own for x in table.column(table.split_column)]
            rows += len(table)
            if own and split and split not in parts:
                continue
            if not header:
                audio_names, text_names = self._unnamed_columns(table)
            paths = _column(table, audio_names, "audio_key")
            _refuse_segments(table, paths)
            texts = _column(table, text_names, "text_key") if self.labelled else []
            for row in splits.select(range(len(table)), split, parts.__getitem__, table.where):
                where = table.where(row)
                recording = finders[folder_of(file)].find(paths[row], parts[row], where)
                utterances.append(Utterance(recording, _tidy(texts[row], where) if texts else ""))
        if self.labelled and opened == tables and len(utterances) == rows:
            # No other split can list the rest.
            listed = {utterance.file.path for utterance in utterances}
            rest = [f for finder in finders.values() for f in finder.files if f.path not in listed]
            self._left_out(sorted(set(rest), key=lambda f: f.path), "that no row lists")
        return utterances

    def _unnamed_columns(self, table: TextTable) -> tuple[Sequence[str], Sequence[str]]:
        """With no header: the column that names recordings, and the only other one."""
        audio = [name for name in table.names if names_recording(table.column(name)[0])]
        others = [name for name in table.names if name not in audio]
        is_plain = len(others) == 1 and not self.text_key
        return [
            self.audio_key
        ] if self.audio_key else audio, others if is_plain else self._text_names

    def _of_librispeech(
        self, transcripts: list[File], recordings: list[File], split: str | None
    ) -> list[Utterance]:
        """A chapter's folder has its recordings, and a file whose lines are `NAME THE TEXT`."""

        def of_split(files: list[File]) -> list[File]:
            return splits.select(
                files, split, lambda f: splits.split_in(posixpath.dirname(f.name)), lambda f: f.path
            )

        unused = {posixpath.splitext(file.path)[0]: file for file in of_split(recordings)}
        utterances = []
        for transcript in of_split(transcripts):
            if not (lines := list(self._lines(transcript))):
                raise ConfigError(f"{transcript.path} is empty. Copy it again, or remove it.")
            for name, text, where in lines:
                stem = posixpath.join(posixpath.dirname(transcript.path), name)
                if stem not in unused:
                    raise ConfigError(
                        f"{where}: there is no recording '{name[:80]}' in that folder, or an "
                        "earlier line names it too. Correct the line, or delete it."
                    )
                utterances.append(Utterance(unused.pop(stem), _tidy(text, where)))
        self._left_out(list(unused.values()), "with no line in a transcript")
        return utterances

    def _lines(self, transcript: File) -> Iterator[tuple[str, str, str]]:
        for number, line in enumerate(read_lines(transcript, self.encoding, cr_ends_line=True), 1):
            if words := line.split():
                yield words[0], " ".join(words[1:]), f"{transcript.path}, line {number}"

    def _of_folders(
        self, recordings: list[File], held_out: dict[str, str], split: str | None
    ) -> list[Utterance]:
        """`held_out` has the split of each path that a list takes out of the training set."""
        if held_out and split:
            everything = self._of_folders(recordings, {}, "train")
            listed = [x for x in everything if held_out.get(x.file.path, "train") == split]
            return listed + (self._of_folders(recordings, {}, split) if split != "train" else [])
        found = class_folders(recordings, split, lambda f: self._left_out([f], _LOOSE))
        if not self.labelled:
            return [Utterance(file, "") for file, _ in found]
        loose = [file for file, name in found if name is None]
        if loose and len(loose) == len(found):
            raise ConfigError(
                f"{loose[0].path} has no text. List the recordings in a train.csv with the "
                "columns `path` and `text`, or put them in a folder for each class."
            )
        self._left_out(loose, _LOOSE)
        return [Utterance(file, _tidy(name, file.path)) for file, name in found if name is not None]

    def _left_out(self, files: list[File], reason: str) -> None:
        for file in files:
            self.findings.add(f"Left out {{}} recording(s) {reason}, such as {{}}.", file.path)


def _column(table: TextTable, names: Sequence[str], option: str) -> list[str]:
    """The first of `names` that the table has."""
    names = [column_name(name) for name in names]
    for name in names:
        if name in table.names:
            return table.column(name)
    raise ConfigError(
        f"{table.file.path} has no column '{names[0]}'.{suggest(names[0], table.names)} Its header "
        f"has: {', '.join(table.names)[:500]}. Add the column, or name another with `{option}`."
    )


def _refuse_segments(table: TextTable, paths: list[str]) -> None:
    """Or each row of a long recording would be given the whole of it."""
    starts = [name for name in _SEGMENT_COLUMNS if name in table.names]
    if starts and len(set(paths)) < len(paths):
        raise ConfigError(
            f"{table.file.path} has the column '{starts[0]}' and lists a file twice, so its rows "
            "are parts of recordings. Cut the recordings up, with a file for each row."
        )


def _tidy(text: str, where: str) -> str:
    if not (words := unicodedata.normalize("NFC", text).split()):
        raise ConfigError(f"{where} has no text. Add what is said, or delete it.")
    return " ".join(words)
