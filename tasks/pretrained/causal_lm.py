"""A pretrained language model that goes on learning: from text, or from prompts and answers."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers import read_text, splits
from neurst_like.readers.files import Locations, find
from neurst_like.readers.indexed import Indexed, summaries_of
from neurst_like.readers.listings import TextTable
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import holds_tables, table_files
from neurst_like.readers.text.columns import read_text_columns
from neurst_like.tasks.common import json_asset, json_bytes, split_of
from neurst_like.tasks.inference import CUT, Columns, Outputs, Predictor, traced, unmarked
from neurst_like.tasks.pretrained.base import PretrainedTask
from neurst_like.tasks.pretrained.presets import keras_hub
from neurst_like.tasks.pretrained.tokenizer import between, padded
from neurst_like.tasks.settings import require_counts

_ASSET = "format.json"
# What a token is there for. Padding is 0.
_GIVEN, _PREDICTED = 1, 2


class CausalLMTask(PretrainedTask):
    """Cross-entropy and perplexity over each text or answer, and its end mark.

    Args:
        path: Text files, with an example a line, or tables. File names give the splits.
        backbone: A KerasHub preset, an `hf://` name or a folder.
        text, prompt, answer: A table's columns: `prompt` and `answer`, or else `text`.
        separator: What comes between a prompt and its answer.
        max_length: In tokens: of an example, and of a prompt with what is generated from it.
        max_new_tokens: The most to generate.
        validation_fraction: The share to hold out, if there are no validation files.
        encoding: Of the files, if it can't be detected.
    """

    def __init__(
        self,
        path: Locations,
        backbone: str | os.PathLike[str],
        text: str = "text",
        prompt: str = "prompt",
        answer: str = "answer",
        separator: str = "\n",
        max_length: int = 256,
        max_new_tokens: int = 64,
        validation_fraction: float = 0.05,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, backbone, max_length, validation_fraction, encoding)
        require_counts("CausalLMTask", max_new_tokens=max_new_tokens)
        self._text, self._prompt, self._answer = text, prompt, answer
        self._separator = separator
        self._new_tokens = max_new_tokens
        spec = tf.RaggedTensorSpec([None, None], tf.int32)
        self._on_tokens = Predictor(lambda m: traced(functools.partial(self._generate, m), spec))

    @functools.cached_property
    def has_prompts(self) -> bool:
        if not holds_tables(self.path):
            return False
        columns = (self._text, self._prompt, self._answer)
        table = TextTable(table_files(self.path)[0], columns, encoding=self.encoding)
        return any(column_name(name) in table.names for name in columns[1:])

    def build_model(self) -> keras.Model:
        model = self.load("CausalLM")
        model.preprocessor.sequence_length = self.max_length
        return model

    def data(self, split: str) -> Source | None:
        if (text := split_of(self._read, split, self.fraction)) is None:
            return None
        tokenizer = self.tokenizer
        if self.has_prompts:
            prompts = tokenizer.encoded(text, self._prompt, self._separator)
            parts = [prompts, tokenizer.encoded(text, self._answer)]
            if prompts.lengths.min() + len(tokenizer.start) >= self.max_length:
                raise ConfigError(
                    f"No prompt of the {split} set leaves room for an answer. Raise "
                    f"CausalLMTask.max_length, which is {self.max_length}."
                )
        else:
            parts = [tokenizer.encoded(text, self._text if holds_tables(self.path) else None)]

        def look_up(rows: np.ndarray) -> Batch:
            ids, roles = [], []
            for *prompt, answer in zip(*(part.read(rows) for part in parts), strict=True):
                given, predicted = sum(prompt, tokenizer.start), answer + tokenizer.end
                ids.append(given + predicted)
                roles.append([_GIVEN] * len(given) + [_PREDICTED] * len(predicted))
            return tuple(padded([row[: self.max_length] for row in side]) for side in (ids, roles))

        lengths = np.sum([part.lengths for part in parts], 0) + len(tokenizer.start + tokenizer.end)
        given, key = parts[0].lengths + len(tokenizer.start), [part.fingerprint for part in parts]
        return self.sequences(text, split, look_up, lengths, given, *key)

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        ids, roles = batch
        x = {"token_ids": ids[:, :-1], "padding_mask": tf.cast(roles[:, :-1] > 0, tf.int32)}
        return x, ids[:, 1:], tf.cast(tf.equal(roles[:, 1:], _PREDICTED), tf.float32)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.reduce_sum(_cross_entropy(y, prediction) * weight), tf.reduce_sum(weight)

    def metrics(self) -> Sequence[keras.Metric]:
        return [Perplexity(name="perplexity")]

    def inputs(self, path: str) -> Source:
        """Tokenised here, since raw text would be given to the model's own preprocessor."""
        column = self._prompt if self.has_prompts else self._text
        text, in_table = self.raw_inputs(path, column), holds_tables(path)
        start = self.tokenizer.start
        prompts = self.tokenizer.encoded(text, column if in_table else None, self._suffix)

        most = self.max_length + 1  # So that `_generate` sees which prompts are too long.

        def look_up(rows: np.ndarray) -> Batch:
            ids = [(start + prompt)[:most] for prompt in prompts.read(rows)]
            places = {"row": text.read(rows)["row"]} if in_table else {}
            return {"ids": padded(ids), "length": np.array(list(map(len, ids))), **places}

        lengths = (prompts.lengths + len(start)).clip(max=most)
        return Indexed(
            len(text), look_up, prompts.fingerprint, lengths, summaries=summaries_of(text)
        )

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        if isinstance(batch, dict):
            prompts = tf.RaggedTensor.from_tensor(batch["ids"], batch["length"])
            places = {"row": batch["row"]} if "row" in batch else {}
            return places | self._on_tokens(model, prompts)
        ids, roles = batch
        lengths = (roles == _GIVEN if self.has_prompts else roles > 0).sum(1)
        if not self.has_prompts:  # Less the end mark, which a text that was cut has lost.
            lengths -= ids[np.arange(len(ids)), lengths - 1] == self.tokenizer.end[0]
        return unmarked(self._on_tokens(model, tf.RaggedTensor.from_tensor(ids, lengths)))

    def serving(self, model: keras.Model) -> Any:
        def generate(text: tf.Tensor) -> Outputs:
            ids = self.tokenizer.encode(text + self._suffix)
            return self._generate(model, between(self.tokenizer.start, ids, []))

        return self.on_text(generate)

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: json_bytes({"has_prompts": self.has_prompts}), **super().assets()}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self.has_prompts = json_asset(assets, _ASSET)["has_prompts"]
        super().use_assets(assets)

    @property
    def _suffix(self) -> str:
        """What follows the text that a generation starts from."""
        return self._separator if self.has_prompts else ""

    def _read(self, split: str) -> Source | None:
        if holds_tables(self.path):
            columns = [self._prompt, self._answer] if self.has_prompts else [self._text]
            return read_text_columns(self.path, columns, split, encoding=self.encoding)
        paths = [file.path for file in splits.corpus_files(find(self.path), split)]
        return read_text(paths, skip_empty=True, encoding=self.encoding) if paths else None

    def _generate(self, model: keras.Model, prompts: tf.RaggedTensor) -> Outputs:
        """Greedy, with a limit for each prompt, so that its neighbours don't change its result."""
        cut, prompts = prompts.row_lengths() > self.max_length, prompts[:, : self.max_length]
        starts = tf.cast(prompts.row_lengths(), tf.int32)[:, tf.newaxis]
        limits = tf.minimum(starts + self._new_tokens, self.max_length)
        places = tf.range(tf.reduce_max(limits))
        ids = prompts.to_tensor(shape=tf.stack([-1, tf.size(places)]))
        model.sampler = keras_hub().samplers.GreedySampler()
        given = {"token_ids": ids, "padding_mask": places < starts}
        ids = model.generate_step(given, stop_token_ids=self.tokenizer.end)["token_ids"]
        is_new = (places >= starts) & (places < limits)
        ends = tf.cast(is_new & tf.equal(ids, self.tokenizer.end[0]), tf.int32)
        kept = is_new & tf.equal(tf.cumsum(ends, 1), 0)
        return {
            "generation": self.tokenizer.decode(tf.ragged.boolean_mask(ids, kept)),
            "at_limit": tf.equal(tf.reduce_sum(ends, 1), 0),
            CUT: cut,
        }


class Perplexity(keras.metrics.Mean):
    """Over tokens. KerasHub's own averages the batches' means, so it follows how they are cut."""

    def update_state(self, y: tf.Tensor, logits: tf.Tensor, sample_weight: Any = None) -> None:
        # Flat, since Keras would average each row first, and so weigh a token by its row's width.
        weight = None if sample_weight is None else tf.reshape(sample_weight, [-1])
        super().update_state(tf.reshape(_cross_entropy(y, logits), [-1]), weight)

    def result(self) -> tf.Tensor:
        return tf.exp(super().result())


def _cross_entropy(y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, tf.cast(logits, tf.float32))
