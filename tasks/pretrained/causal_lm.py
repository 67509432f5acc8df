"""A pretrained language model that goes on learning: from text, prompts and answers, or chats."""

import datetime
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers.decoding import read_lines
from neurst_like.readers.files import Locations, find
from neurst_like.readers.indexed import Indexed, summaries_of
from neurst_like.readers.listings import TextTable
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import holds_tables, table_files
from neurst_like.readers.text.columns import read_text_columns
from neurst_like.tasks.common import json_asset, json_bytes, split_of
from neurst_like.tasks.inference import CUT, Columns, Outputs, Predictor, traced, unmarked
from neurst_like.tasks.pretrained import chats
from neurst_like.tasks.pretrained.base import PretrainedTask
from neurst_like.tasks.pretrained.chats import GIVEN, LAST_ANSWER, Chats
from neurst_like.tasks.pretrained.huggingface import chat_template, hub
from neurst_like.tasks.pretrained.huggingface.chat_template import ChatTemplate
from neurst_like.tasks.pretrained.huggingface.tokenizer import PublishedTokenizer
from neurst_like.tasks.pretrained.presets import keras_hub
from neurst_like.tasks.pretrained.tokenizer import Tokenizer, between, padded
from neurst_like.tasks.settings import require_counts
from neurst_like.tasks.text.corpus import lines_of

_ASSET = "format.json"
_TOOLS, _COMPLETION = "tools", "completion"
_A_CHAT_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


class CausalLMTask(PretrainedTask):
    """Cross-entropy and perplexity over each text or answer, and its end mark.

    Args:
        path: Text files, with an example a line, or tables. File names give the splits.
        backbone: A KerasHub preset, `hf://org/model[@revision]` or a folder.
        text, prompt, answer, messages: A table's columns: `prompt` and `answer`, or else
            `messages`, or else `text`.
        separator: What comes between a prompt and its answer. By default they are a chat of one
            turn, or have a line break between them if the backbone has no chat template.
        max_length: In tokens: of an example, and of a prompt with what is generated from it.
        max_new_tokens: The most to generate.
        validation_fraction: The share to hold out, if there are no validation files.
        encoding: Of the files, if it can't be detected.
        chat_template: A Jinja file, to use in place of any that the backbone has.
    """

    def __init__(
        self,
        path: Locations,
        backbone: str | os.PathLike[str],
        text: str = "text",
        prompt: str = "prompt",
        answer: str = "answer",
        separator: str | None = None,
        max_length: int = 256,
        max_new_tokens: int = 64,
        validation_fraction: float = 0.05,
        encoding: str | None = None,
        messages: str = "messages",
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(path, backbone, max_length, validation_fraction, encoding)
        require_counts("CausalLMTask", max_new_tokens=max_new_tokens)
        self._text, self._prompt, self._answer = text, prompt, answer
        self._messages = "" if messages in (text, prompt, answer) else messages
        self._separator, self._template_file = separator, chat_template
        self._new_tokens = max_new_tokens

        def on_tokens(model: keras.Model) -> Any:
            spec = tf.RaggedTensorSpec([None, None], tf.int32)
            return traced(functools.partial(self._generate, model, self.tokenizer.decode), spec)

        self._on_tokens = Predictor(on_tokens)

    @functools.cached_property
    def published(self) -> dict[str, bytes]:
        files = hub.published_files(self.base.pinned)
        if self._template_file:
            lines = read_lines(find(self._template_file)[0], None, cr_ends_line=True)
            files[chat_template.FILE] = "".join(lines).encode()
        return files

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | PublishedTokenizer:
        """The backbone's own, unless KerasHub runs its SentencePiece model, which exports."""
        family = hub.parsed(self.published.get("config.json", b"{}"), "config.json").get(
            "model_type"
        )
        has_sentencepiece = "tokenizer.model" in self.published and family != "llama"
        if self._format["is_chat"] or (
            "tokenizer.json" in self.published and not has_sentencepiece
        ):
            return PublishedTokenizer(self.published)
        return Tokenizer.of_preset(self.base.pinned)

    @property
    def has_prompts(self) -> bool:
        return self._format["has_prompts"]

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        """What makes text of the examples, if they are chats."""
        if not self._format.get("is_chat"):
            return None
        source = chat_template.template_in(self.published)
        if not source or not isinstance(self.tokenizer, PublishedTokenizer):
            raise ConfigError("The run's assets/huggingface lacks its chat template. Restore it.")
        return ChatTemplate(
            source, self.tokenizer, datetime.date.fromisoformat(self._format["date"])
        )

    def build_model(self) -> keras.Model:
        if isinstance(self.tokenizer, PublishedTokenizer):
            try:
                Tokenizer.of_preset(self.base.pinned)
            except (
                ConfigError
            ):  # With a tokenizer that KerasHub can't reopen, no model.keras would.
                return self.load("CausalLM", preprocessor=None)
        model = self.load("CausalLM")
        model.preprocessor.sequence_length = self.max_length
        return model

    def data(self, split: str) -> Source | None:
        if (text := split_of(self._read, split, self.fraction)) is None:
            return None
        if not self.template:
            return self._plain_examples(text, split)
        if self._messages in self._columns:
            chat_of = chats.listed_in(*self._columns)
        else:
            chat_of = chats.one_turn(*self._columns)
        found = Chats(text, self.path, chat_of, self.template)
        self._require_room(found.first_answers, split)

        def look_up(rows: np.ndarray) -> Batch:
            return self._batch(found.read(rows))

        given = found.last_answers
        return self.sequences(text, split, look_up, found.lengths, given, found.fingerprint)

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        ids, roles = batch
        x = {"token_ids": ids[:, :-1], "padding_mask": tf.cast(roles[:, :-1] > 0, tf.int32)}
        return x, ids[:, 1:], tf.cast(roles[:, 1:] > GIVEN, tf.float32)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.reduce_sum(_cross_entropy(y, prediction) * weight), tf.reduce_sum(weight)

    def metrics(self) -> Sequence[keras.Metric]:
        return [Perplexity(name="perplexity")]

    def inputs(self, path: str) -> Source:
        """Tokenised here, since raw text would be given to the model's own preprocessor."""
        in_table, listed = holds_tables(path), self._listed_columns(path) if self.template else []
        column = self._prompt if self.has_prompts else self._text
        text = self._table(path, listed, None) if listed else self.raw_inputs(path, column)
        assert text is not None
        start = [] if self.template else self.tokenizer.start
        prompts: Any
        if self.template:
            question = chats.one_turn(column if in_table else None)
            chat_of = chats.listed_in(*listed) if listed else question
            prompts = Chats(text, path, chat_of, self.template, to_answer=True)
        else:
            prompts = self.tokenizer.encoded(text, column if in_table else None, self._suffix)

        most = self.max_length + 1  # So that `_generate` sees which prompts are too long.

        def look_up(rows: np.ndarray) -> Batch:
            ids = [(row[0] if self.template else start + row)[:most] for row in prompts.read(rows)]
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
        if self.has_prompts:
            lengths = ((roles > 0) & ((roles == LAST_ANSWER).cumsum(1) == 0)).sum(1)
        else:  # Less the end mark, which a text that was cut has lost.
            lengths = (roles > 0).sum(1)
            lengths -= ids[np.arange(len(ids)), lengths - 1] == self.tokenizer.end[0]
        return unmarked(self._on_tokens(model, tf.RaggedTensor.from_tensor(ids, lengths)))

    def serving(self, model: keras.Model) -> Any:
        tokenizer = self.tokenizer.for_export(self.max_length + 1)
        before, after = self.template.around_a_question() if self.template else ("", self._suffix)
        start = [] if self.template else self.tokenizer.start

        def generate(text: tf.Tensor) -> Outputs:
            ids = between(start, tokenizer.encode(before + text + after), [])
            return self._generate(model, tokenizer.decode, ids)

        return self.on_text(generate)

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: json_bytes(self._format), **super().assets()}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self._format = json_asset(assets, _ASSET)
        super().use_assets(assets)

    def tokenizer_in(self, assets: Mapping[str, bytes]) -> Any:
        keras_hub()  # Before the run's model is opened.
        if Tokenizer.is_in(assets) or "tokenizer.json" not in self.published:
            return Tokenizer(assets)
        return PublishedTokenizer(self.published)

    @functools.cached_property
    def _format(self) -> dict[str, Any]:
        """How the training data became text, and so how a prompt does."""
        has_prompts = bool(self._columns) and self._columns != [self._text]
        can_chat = "tokenizer.json" in self.published and chat_template.template_in(self.published)
        if not can_chat and (self._messages in self._columns or self._template_file):
            raise ConfigError(
                f"Chats need a backbone with a chat template and transformers' tokenizer.json, "
                f"and {self.backbone} lacks one. Give a backbone such as {_A_CHAT_MODEL}, or a "
                "Jinja file as CausalLMTask.chat_template."
            )
        is_pair_a_chat = has_prompts and can_chat and self._separator is None
        if self._messages in self._columns or is_pair_a_chat:
            return {"has_prompts": True, "is_chat": True, "date": datetime.date.today().isoformat()}
        return {"has_prompts": has_prompts, "is_chat": False}

    @functools.cached_property
    def _columns(self) -> list[str]:
        """Those of the data that are read. Text files have none."""
        if not (names := self._header(self.path)):
            return []
        has_prompt, has_answer = (column_name(n) in names for n in (self._prompt, self._answer))
        if not (has_prompt and has_answer) and (listed := self._listed_columns(self.path)):
            return listed
        if not has_answer and self._answer == "answer" and _COMPLETION in names:
            return [self._prompt, _COMPLETION]
        return [self._prompt, self._answer] if has_prompt or has_answer else [self._text]

    def _listed_columns(self, path: Locations) -> list[str]:
        """The columns of a table of chats, or none if it is not one."""
        names = self._header(path)
        if column_name(self._messages) not in names:
            return []
        return [self._messages, _TOOLS] if _TOOLS in names else [self._messages]

    def _header(self, path: Locations) -> list[str]:
        if not holds_tables(path):
            return []
        expected = [*filter(None, (self._text, self._prompt, self._answer, self._messages))]
        return TextTable(table_files(path)[0], expected, encoding=self.encoding).names

    @property
    def _suffix(self) -> str:
        """What follows the text that a generation starts from, where that is no chat."""
        if not self.has_prompts:
            return ""
        return "\n" if self._separator is None else self._separator

    def _read(self, split: str) -> Source | None:
        if self._columns:
            return self._table(self.path, self._columns, split)
        return lines_of(self.path, split, self.encoding)

    def _table(self, path: Locations, columns: list[str], split: str | None) -> Source | None:
        nested = self._messages in columns
        return read_text_columns(path, columns, split, encoding=self.encoding, nested=nested)

    def _plain_examples(self, text: Source, split: str) -> Source:
        """Texts, or prompts and answers with the separator between them."""
        tokenizer = self.tokenizer
        if self.has_prompts:
            prompt, answer = self._columns
            parts = [tokenizer.encoded(text, prompt, self._suffix), tokenizer.encoded(text, answer)]
            self._require_room(parts[0].lengths + len(tokenizer.start), split)
        else:
            parts = [tokenizer.encoded(text, self._text if self._columns else None)]

        def look_up(rows: np.ndarray) -> Batch:
            examples = []
            for *prompt, answer in zip(*(part.read(rows) for part in parts), strict=True):
                given, predicted = sum(prompt, tokenizer.start), answer + tokenizer.end
                roles = [GIVEN] * len(given) + [LAST_ANSWER] * len(predicted)
                examples.append([given + predicted, roles])
            return self._batch(examples)

        lengths = np.sum([part.lengths for part in parts], 0) + len(tokenizer.start + tokenizer.end)
        given, key = parts[0].lengths + len(tokenizer.start), [part.fingerprint for part in parts]
        return self.sequences(text, split, look_up, lengths, given, *key)

    def _batch(self, examples: list[list[list[int]]]) -> Batch:
        """Cuts and pads the ids and the roles of some examples."""
        return tuple(
            padded([each[side][: self.max_length] for each in examples]) for side in (0, 1)
        )

    def _require_room(self, prompt_lengths: np.ndarray, split: str) -> None:
        if prompt_lengths.min() >= self.max_length:
            raise ConfigError(
                f"No prompt of the {split} set leaves room for an answer. Raise "
                f"CausalLMTask.max_length, which is {self.max_length}."
            )

    def _generate(
        self, model: keras.Model, decode: Callable[[Any], tf.Tensor], prompts: tf.RaggedTensor
    ) -> Outputs:
        """Greedy, with a limit for each prompt, so that its neighbours don't change its result."""
        cut, prompts = prompts.row_lengths() > self.max_length, prompts[:, : self.max_length]
        stops = (self.template or self.tokenizer).stops
        # An empty prompt, of a model that has no start mark, is given an end mark to go on from.
        starts = tf.maximum(tf.cast(prompts.row_lengths(), tf.int32), 1)[:, tf.newaxis]
        limits = tf.minimum(starts + self._new_tokens, self.max_length)
        places = tf.range(tf.reduce_max(limits))
        # The sampler takes an end token in the padding for one that the model gave.
        padding = min({*range(len(stops) + 1)} - {*stops})
        ids = prompts.to_tensor(padding, shape=tf.stack([-1, tf.size(places)]))
        is_empty = tf.equal(prompts.row_lengths(), 0)[:, tf.newaxis] & tf.equal(places, 0)
        ids = tf.where(is_empty, self.tokenizer.end[0], ids)
        model.sampler = keras_hub().samplers.GreedySampler()
        given = {"token_ids": ids, "padding_mask": places < starts}
        ids = model.generate_step(given, stop_token_ids=stops)["token_ids"]
        is_new = (places >= starts) & (places < limits)
        ends = tf.cast(is_new & tf.reduce_any(tf.equal(ids[..., tf.newaxis], stops), -1), tf.int32)
        kept = is_new & tf.equal(tf.cumsum(ends, 1), 0)
        return {
            "generation": decode(tf.ragged.boolean_mask(ids, kept)),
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
