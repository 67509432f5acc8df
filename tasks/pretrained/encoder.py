"""What the tasks on a pretrained encoder share: from a text to the mean of its tokens' vectors."""

import abc
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.tasks.inference import CUT, Columns, Outputs, Predictor, traced
from neurst_like.tasks.pretrained.base import PretrainedTask
from neurst_like.tasks.pretrained.tokenizer import between, padded

_INPUTS = ("token_ids", "padding_mask")


class EncoderTask(PretrainedTask):
    """A task whose model takes `token_ids` and `padding_mask`, and gives a row for each text."""

    @abc.abstractmethod
    def outputs(self, model: keras.Model, x: Any) -> Outputs:
        """What both `predict` and an export give for the model's input `x`."""

    def mean_of_tokens(self) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
        """A model's inputs, and the mean of the backbone's outputs over all but the padding."""
        backbone = self.load("Backbone")
        names = set(backbone.input) if isinstance(backbone.input, dict) else set()
        if names - {"segment_ids"} != set(_INPUTS):
            raise ConfigError(f"{self.backbone} is no text encoder. Give one such as BERT.")
        inputs = {name: keras.Input([None], dtype="int32", name=name) for name in _INPUTS}
        given = inputs | {"segment_ids": keras.ops.zeros_like(inputs["token_ids"])}
        x = backbone({name: given[name] for name in names})
        x = x["sequence_output"] if isinstance(x, dict) else x
        mean = keras.layers.GlobalAveragePooling1D(name="mean")
        return inputs, mean(x, mask=inputs["padding_mask"])

    @property
    def marks(self) -> int:
        """The number of tokens that go around each text."""
        return len(self.tokenizer.start + self.tokenizer.end)

    def model_input(self, texts: list[list[int]]) -> dict[str, np.ndarray]:
        """Cuts, marks and pads the ids of some texts."""
        start, end, room = self.tokenizer.start, self.tokenizer.end, self.max_length - self.marks
        ids = [start + text[:room] + end for text in texts]
        return {"token_ids": padded(ids), "padding_mask": padded([[1] * len(i) for i in ids])}

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        if isinstance(batch, tuple):
            return self._on_tokens(model, batch[0])
        if isinstance(batch, dict):
            (column,) = batch.keys() - {"row"}
            return {"row": batch["row"], **self._on_text(model, batch[column])}
        return self._on_text(model, batch)

    def serving(self, model: keras.Model) -> Any:
        tokenizer, room = self.tokenizer, self.max_length - self.marks

        def serve(text: tf.Tensor) -> Outputs:
            whole = tokenizer.encode(text)
            ids = between(tokenizer.start, whole[:, :room], tokenizer.end)
            x = {"token_ids": ids.to_tensor(), "padding_mask": tf.ones_like(ids).to_tensor()}
            return self.outputs(model, x) | {CUT: whole.row_lengths() > room}

        return self.on_text(serve)

    @functools.cached_property
    def _on_text(self) -> Predictor:
        return Predictor(self.serving)

    @functools.cached_property
    def _on_tokens(self) -> Predictor:
        spec = dict.fromkeys(_INPUTS, tf.TensorSpec([None, None], tf.int32))
        return Predictor(lambda model: traced(functools.partial(self.outputs, model), spec))


def without_empty_rows(x: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """The model's input, and each row's weight, which is 0 if it only fills up a length bucket.

    Such a row has no tokens, and their mean would be NaN, so it is given one.
    """
    mask = x["padding_mask"]
    filled = tf.concat([tf.ones_like(mask[:, :1]), mask[:, 1:]], 1)
    return x | {"padding_mask": filled}, tf.cast(mask[:, 0], tf.float32)
