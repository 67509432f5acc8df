"""Chats, as tables hold them, and as tokens that say which of them are to be learned."""

import json
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers.indexed import in_order
from neurst_like.readers.store import Blobs, cached, key_of
from neurst_like.tasks.pretrained.huggingface.chat_template import Chat, ChatTemplate, Span

# What a token is there for. Padding is 0. Answers are learned, and `predict` gives the last anew.
GIVEN, LAST_ANSWER, EARLIER_ANSWER = 1, 2, 3

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORM = 'Give a list such as [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}].'
_ROWS_AT_ONCE = 256

ChatOf = Callable[[Batch, int], Chat]
"""Gives the chat in one row of a batch."""


def listed_in(column: str, tools: str | None = None) -> ChatOf:
    """For a table whose `column` has a list of messages, as JSON."""

    def chat_of(batch: Batch, index: int) -> Chat:
        if not (messages := [*map(_message, _list_in(batch[column][index], column))]):
            raise ConfigError(f"'{column}' is empty. {_FORM}")
        offered = _list_in(batch[tools][index], tools) if tools and batch[tools][index] else None
        return Chat(messages, offered or None)

    return chat_of


def one_turn(prompt: str | None, answer: str | None = None) -> ChatOf:
    """For a table with a user's message and any answer to it, or for lines if `prompt` is None."""

    def chat_of(batch: Batch, index: int) -> Chat:
        messages = [{"role": "user", "content": (batch[prompt] if prompt else batch)[index]}]
        if answer:
            messages.append({"role": "assistant", "content": batch[answer][index]})
        return Chat(messages)

    return chat_of


class Chats:
    """The chats of a source, tokenised once a host.

    Args:
        path: Where the source was read, for messages.
        to_answer: Whether to make prompts of them: without any last answer, and open for one.

    Attributes:
        first_answers, last_answers: Where in each chat's tokens those begin, or else its length.
    """

    def __init__(
        self,
        source: Source,
        path: object,
        chat_of: ChatOf,
        template: ChatTemplate,
        to_answer: bool = False,
    ) -> None:
        def rendered(batch: Batch, index: int, place: int) -> tuple[str, list[Span]]:
            try:
                return (_prompt if to_answer else _example)(chat_of(batch, index), template)
            except ConfigError as error:
                row = batch["row"][index] if isinstance(batch, dict) else place + 1
                raise ConfigError(f"{path}, row {row}: {error}") from error

        def examples() -> Iterator[np.ndarray]:
            for rows in in_order(len(source), _ROWS_AT_ONCE):
                batch = source.read(rows)
                texts, spans = zip(*(rendered(batch, *row) for row in enumerate(rows)), strict=True)
                yield from map(_ids_and_roles, template.tokenizer.split(texts), spans)

        def build(folder: Path) -> None:
            starts = []

            def noted(example: np.ndarray) -> bytes:
                roles = example[1]
                starts.append([_first(roles > GIVEN), _first(roles == LAST_ANSWER)])
                return example.tobytes()

            Blobs.write(folder / "tokens", map(noted, examples()))
            np.save(folder / "starts.npy", np.array(starts))

        self.fingerprint = key_of(source.fingerprint(), template.key, to_answer)
        folder, _ = cached("chats", self.fingerprint, build)
        self._blobs = Blobs(folder / "tokens")
        self.lengths = self._blobs.sizes() // 8
        self.first_answers, self.last_answers = np.load(folder / "starts.npy").T

    def read(self, rows: np.ndarray) -> list[list[list[int]]]:
        """For each row, its ids and their roles."""
        return [np.frombuffer(b, np.int32).reshape(2, -1).tolist() for b in self._blobs.read(rows)]


def _example(chat: Chat, template: ChatTemplate) -> tuple[str, list[Span]]:
    text, answers = template.with_answers(chat)
    if not answers:
        raise ConfigError("The chat has no answer of the `assistant` to learn from.")
    return text, answers


def _prompt(chat: Chat, template: ChatTemplate) -> tuple[str, list[Span]]:
    is_answered = chat.messages[-1]["role"] == "assistant"
    return template.prompt(Chat(chat.messages[: -1 if is_answered else None], chat.tools)), []


def _ids_and_roles(tokens: Any, answers: list[Span]) -> np.ndarray:
    """A token that has any of an answer's characters belongs to it, as in transformers."""
    starts, ends = np.reshape(tokens.offsets, (-1, 2)).T
    roles = np.full(len(starts), GIVEN)
    for number, (start, end) in enumerate(answers, 1):
        role = LAST_ANSWER if number == len(answers) else EARLIER_ANSWER
        roles[(starts < end) & (ends > start)] = role
    return np.array([tokens.ids, roles], np.int32)


def _first(flags: np.ndarray) -> int:
    return int(np.argmax([*flags, True]))


def _list_in(cell: str, column: str) -> list[Any]:
    try:
        found = json.loads(cell)
        json.dumps(found, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"'{column}' has half of a character. Remove that escape.") from error
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise ConfigError(f"'{column}' is {cell[:60]!r}, which is not a list in JSON. {_FORM}")
    return found


def _message(found: Any) -> dict[str, Any]:
    """Without the nulls that Parquet and some APIs add, and with its content as one NFC string."""
    if not isinstance(found, dict) or "role" not in found:
        raise ConfigError(f"The message {json.dumps(found)[:60]} has no `role`. {_FORM}")
    message = {key: value for key, value in found.items() if value is not None}
    message["role"] = str(found["role"]).strip().lower()
    if message["role"] not in _ROLES:
        raise ConfigError(f"The role {found['role']!r} is none of {', '.join(_ROLES)}.")
    if "content" in message:
        message["content"] = unicodedata.normalize("NFC", _text(message["content"]))
    elif not message.get("tool_calls"):
        raise ConfigError(f"A message of the {found['role']} has no `content`. {_FORM}")
    return message


def _text(content: Any) -> str:
    """Most templates would show any content but a string as Python writes it."""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    elif not isinstance(content, dict):
        return content if isinstance(content, str) else json.dumps(content)
    raise ConfigError(f"The content {json.dumps(content)[:60]} is not text. Give a string.")
