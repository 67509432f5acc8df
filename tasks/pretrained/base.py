"""What the tasks on a pretrained text model share: its tokenizer, and a limit on length."""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.errors import ConfigError
from neurst_like.readers.files import Locations
from neurst_like.readers.indexed import Indexed, LookUp, summaries_of
from neurst_like.readers.store import key_of
from neurst_like.readers.tables.held import held
from neurst_like.tasks import unicode
from neurst_like.tasks.inference import TEXT, Outputs, traced, with_cut_marks
from neurst_like.tasks.pretrained.huggingface import hub
from neurst_like.tasks.pretrained.presets import as_converted, from_preset
from neurst_like.tasks.pretrained.tokenizer import Tokenizer
from neurst_like.tasks.settings import require_counts, require_fractions
from neurst_like.tasks.text.corpus import rows_to_predict

PUBLISHED = "huggingface/"
_SHORTEST = 3  # A start mark, a token and an end mark.

_log = logging.getLogger(__name__)


class PretrainedTask(Task):
    """A task that tokenises its text once, as `backbone` was trained to read it."""

    def __init__(
        self,
        path: Locations,
        backbone: str | os.PathLike[str],
        max_length: int,
        validation_fraction: float,
        encoding: str | None,
    ) -> None:
        name = type(self).__name__
        require_counts(name, max_length=max_length)
        require_fractions(name, validation_fraction=validation_fraction)
        if max_length < _SHORTEST:
            raise ConfigError(f"{name}.max_length is {max_length}. Give {_SHORTEST} or more.")
        self.path = held(path)
        self.backbone = os.fspath(backbone)
        self.max_length = max_length
        self.fraction = validation_fraction
        self.encoding = encoding

    @functools.cached_property
    def base(self) -> hub.Base:
        return hub.Base.named(self.backbone)

    @functools.cached_property
    def published(self) -> dict[str, bytes]:
        """The base's own configs and tokenizer files, if it is in transformers' format."""
        return hub.published_files(self.base.pinned)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return Tokenizer.of_preset(self.base.pinned)

    def load(self, kind: str, **options: Any) -> keras.Model:
        """The preset as a `keras_hub.models.<kind>`, in the run's precision."""
        # A run whose assets lack the base's config began on KerasHub's reading of it.
        load = from_preset if self.published else as_converted
        model = load(kind, self.base.pinned, dtype=keras.config.dtype_policy().name, **options)
        limit = getattr(getattr(model, "backbone", model), "max_sequence_length", None)
        if limit and limit < self.max_length:
            raise ConfigError(
                f"{self.backbone} takes at most {limit} tokens. Lower "
                f"{type(self).__name__}.max_length, which is {self.max_length}."
            )
        return model

    def sequences(
        self,
        text: Source,
        split: str,
        look_up: LookUp,
        lengths: np.ndarray,
        given: np.ndarray,
        *key: str,
    ) -> Source:
        """The source of `text`'s tokens.

        `lengths` are those before `look_up` has cut them, and `given` is how much of each a
        prediction starts from.
        """
        if count := np.count_nonzero(lengths > self.max_length):
            setting = f"{type(self).__name__}.max_length = {self.max_length}"
            _log.warning("%d texts of the %s set are over %s, and are cut.", count, split, setting)
        fingerprint, cut = key_of(*key, self.max_length), lengths.clip(max=self.max_length)
        tokens = Indexed(len(text), look_up, fingerprint, cut, summaries=summaries_of(text))
        return with_cut_marks(tokens, lambda: given > self.max_length)

    def raw_inputs(self, path: str, column: str) -> Source:
        """A table's `column`, or else the lines of text files."""
        return rows_to_predict(path, column, self.encoding)

    def on_text(self, function: Callable[[tf.Tensor], Outputs]) -> Any:
        """What `serving` returns, for a `function` of strings as the readers give them."""
        serve = traced(lambda text: function(unicode.as_read(text)), TEXT)
        serve.resources = self.tokenizer.resources
        return serve

    def assets(self) -> Mapping[str, bytes]:
        published = {PUBLISHED + name: content for name, content in self.published.items()}
        return self.base.assets | published | self.tokenizer.assets

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self.base = hub.Base.recorded(self.backbone, assets)
        self.published = {
            name.removeprefix(PUBLISHED): content
            for name, content in assets.items()
            if name.startswith(PUBLISHED)
        }
        self.tokenizer = self.tokenizer_in(assets)

    def tokenizer_in(self, assets: Mapping[str, bytes]) -> Any:
        return Tokenizer(assets)
