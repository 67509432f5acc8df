"""A language model's own tokenizer.json, run by the library that transformers runs it with.

KerasHub splits text by GPT-2's rules whatever the model, and so gives other ids for blank lines,
indentation and numbers than the model was trained on.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.indexed import objects
from neurst_like.tasks.pretrained.encoded import Encoded
from neurst_like.tasks.pretrained.huggingface.byte_pairs import BytePairs
from neurst_like.tasks.pretrained.huggingface.hub import parsed

FILE = "tokenizer.json"


class PublishedTokenizer:
    """Offers what `Tokenizer` does, from the files that `hub.published_files` gives.

    Attributes:
        start, end: The ids that go before and after a plain text.
        stops: Every id that ends a generation.
        marks: Special tokens by their roles, such as `eos_token`.
        added: The ids of the tokens that are never split, with their texts.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.assets: dict[str, bytes] = {}  # The task keeps `files` for it.
        self.resources: list[Any] = []
        self.key = [hashlib.sha256(files[name]).hexdigest() for name in sorted(files)]
        tokenizers = require("tokenizers", "pretrained")
        try:
            self._library = tokenizers.Tokenizer.from_buffer(files[FILE])
        except ValueError as error:
            raise ConfigError(f"Can't read the backbone's {FILE}: {error}") from error
        self._library.no_padding()
        self._library.no_truncation()
        self.added = {i: t.content for i, t in self._library.get_added_tokens_decoder().items()}

        model, generation, old_style, settings = (
            parsed(files.get(f"{name}.json", b"{}"), f"The backbone's {name}.json")
            for name in ("config", "generation_config", "special_tokens_map", "tokenizer_config")
        )
        if str(settings.get("tokenizer_class")).startswith("GPT2Tokenizer"):
            # transformers 5 gives this class GPT-2's splitting, whatever the file says.
            has_space = bool(settings.get("add_prefix_space"))
            self._library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(has_space)
        by_id = {
            key: self.added.get(_first(model, f"{key}_id")) for key in ("bos_token", "eos_token")
        }
        self.marks = _marks(by_id | old_style | settings)
        if (end := self._library.token_to_id(self.marks.get("eos_token", ""))) is None:
            raise ConfigError(
                "The backbone names no eos_token, so it is no language model. Give one such as "
                "hf://distilbert/distilgpt2, or set that in its tokenizer_config.json."
            )
        self.end: list[int] = [end]
        others = keras.tree.flatten([each.get("eos_token_id") for each in (model, generation)])
        self.stops = sorted({end, *(i for i in others if i in self.added)})
        # One that has a single mark between its texts, as GPT-2 has, has always seen it first.
        is_between = self.marks.get("bos_token") == self.marks["eos_token"]
        self.start: list[int] = self.end if is_between else self._ids_before_a_text()

    def split(self, texts: Sequence[str]) -> list[Any]:
        """Each text's `ids` and their `offsets`, with no marks around them."""
        return self._library.encode_batch(texts, add_special_tokens=False)

    def text_of(self, token: int) -> str:
        return self._library.id_to_token(token)

    def encoded(self, source: Source, column: str | None, suffix: str = "") -> Encoded:
        def encode(batch: Batch) -> list[list[int]]:
            texts = (batch[column] if column else batch) + suffix
            return [tokens.ids for tokens in self.split(texts.tolist())]

        return Encoded.of(source, encode, column, suffix, self.key)

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        """In a graph, but not in an export's."""

        def texts(values: np.ndarray, splits: np.ndarray) -> np.ndarray:
            rows = [row.tolist() for row in np.split(values, splits[1:-1])]
            return objects(self._library.decode_batch(rows, skip_special_tokens=False))

        found = tf.numpy_function(texts, [ids.values, ids.row_splits], tf.string)
        return tf.ensure_shape(found, [None])

    def for_export(self, most_tokens: int) -> BytePairs:
        return BytePairs(parsed(self._library.to_str().encode(), FILE), most_tokens)

    def _ids_before_a_text(self) -> list[int]:
        tokens = self._library.encode("a")
        return tokens.ids[: [*tokens.special_tokens_mask, 0].index(0)]


def _first(config: Mapping[str, Any], key: str) -> Any:
    """Some configs give one id, and some a list."""
    return next(iter(keras.tree.flatten(config.get(key))), None)


def _marks(settings: Mapping[str, Any]) -> dict[str, str]:
    """A token is given as its text, or as an object with `content`."""
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}
