"""JSON Lines, and JSON files with a list of records, as columns of text."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers.decoding import read_blocks, read_lines
from neurst_like.readers.files import File
from neurst_like.readers.summary import Findings
from neurst_like.readers.tables import cells

_ADVICE = "Give one object for each row, as pandas does with orient='records'."
_LIST_OF_RECORDS = re.compile(r"\s*\[\s*(?:[{\]]|$)")
# Numbers stay as they are spelt, so that they follow the same rules as a CSV's.
_DECODER = json.JSONDecoder(
    parse_float=cells.Number, parse_int=cells.Number, parse_constant=cells.Number
)
_KEYS_DECODER = json.JSONDecoder(parse_float=len, parse_int=len)  # It is spared making numbers.


class JsonRecords:
    """One file. It offers what `Delimited` does. A key that a record lacks is an empty cell."""

    has_header = True
    separator = ""

    def __init__(self, file: File, encoding: str | None, nested: bool) -> None:
        self._file, self._encoding, self._nested = file, encoding, nested
        self._is_list = bool(_LIST_OF_RECORDS.match(next(self._blocks(), "")))
        records = self._records(_KEYS_DECODER)
        self.header = list(dict.fromkeys(itertools.chain.from_iterable(x for _, x in records)))
        if not self.header:
            raise ConfigError(f"{file.path} is empty. Check the path.")
        self.names = [cells.column_name(name) for name in self.header]

    def where(self, number: int) -> str:
        return f"{self._file.path}, {'record' if self._is_list else 'line'} {number}"

    def batches(self, indices: Sequence[int], _: bool) -> Iterator[tuple[Any, list[Any]]]:
        keys, records = [self.header[index] for index in indices], self._records(_DECODER)
        while batch := dict(itertools.islice(records, 200 + 400_000 // len(self.header))):
            yield np.array([*batch]), [self._column(key, batch) for key in keys]

    def _blocks(self) -> Iterator[str]:
        """Most programs write a list on one line, however long."""
        return read_blocks(self._file, self._encoding, Findings(), cr=False, whole_lines=False)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(read_lines(self._file, self._encoding, cr_ends_line=False), 1)

    def _records(self, decoder: json.JSONDecoder) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._is_list:
            found: Any = enumerate(self._parsed("".join(self._blocks()), 1, decoder), 1)
        else:
            found = (
                (n, self._parsed(line.strip(), n, decoder))
                for n, line in self._lines()
                if line.strip()
            )
        for number, record in found:
            if not isinstance(record, dict):
                raise ConfigError(f"{self.where(number)} is not a JSON object. {_ADVICE}")
            yield number, record

    def _parsed(self, text: str, first_line: int, decoder: json.JSONDecoder) -> Any:
        try:
            return decoder.decode(text)
        except (json.JSONDecodeError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", "it is nested too deeply")
            raise ConfigError(
                f"{self._file.path}, line {line} is not JSON, or is cut off ({cause}). {_ADVICE}"
            ) from error

    def _column(self, key: str, batch: dict[int, dict[str, Any]]) -> list[str]:
        values: list[Any] = [record.get(key) for record in batch.values()]
        if set(map(type, values)) == {cells.Number}:
            return values
        return [self._cell(number, key, record) for number, record in batch.items()]

    def _cell(self, number: int, key: str, record: dict[str, Any]) -> str:
        value = record.get(key)
        if isinstance(value, cells.Number):
            return value
        if isinstance(value, dict | list):
            if self._nested:
                return json.dumps(_with_numbers(value))
            raise ConfigError(
                f"{self.where(number)}: '{key}' holds a JSON list or object, which is neither a "
                f"number nor text. Flatten it, or list it in `exclude`. {_ADVICE}"
            )
        text = "" if value is None else str(value)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"{self.where(number)}: '{key}' has half of a character, as where an emoji was "
                "cut in two. Remove that escape."
            ) from error
        return text


def _with_numbers(value: Any) -> Any:
    """What `json.loads` would have given."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, cells.Number) else value
