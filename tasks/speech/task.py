"""From a recording to what is said in it, or to that in another language."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError, require_kind
from neurst_like.extras import require
from neurst_like.readers.audio.source import AudioSource, read_audio, read_transcripts
from neurst_like.readers.files import Locations
from neurst_like.readers.indexed import Indexed, in_order, summaries_of
from neurst_like.readers.store import key_of
from neurst_like.tasks.common import split_of
from neurst_like.tasks.inference import Columns, Outputs, Predictor, traced
from neurst_like.tasks.settings import require_counts, require_instance
from neurst_like.tasks.speech import ctc
from neurst_like.tasks.speech.augment import SpecAugment
from neurst_like.tasks.speech.features import FRAMES_A_SECOND, LogMel
from neurst_like.tasks.speech.model import (
    SpeechEncoder,
    encoder_of,
    recognition_model,
    translation_model,
)
from neurst_like.tasks.text.base import TextTask
from neurst_like.tasks.text.beam_search import beam_search
from neurst_like.tasks.text.bleu import bleu
from neurst_like.tasks.text.decoding import CachedDecoder
from neurst_like.tasks.text.tokenizer import END, START
from neurst_like.tasks.text.transformer import Builder, Transformer

_LOWEST_SAMPLE_RATE = 4000
_MOST_TOKENS_A_SECOND = 25

_log = logging.getLogger(__name__)


class SpeechTask(TextTask):
    """CTC, with `wer` and `cer`. With `translate`, an encoder-decoder, with sacreBLEU as `bleu`.

    Args:
        path: Recordings and their text, in any layout that `read_audio` takes.
        transformer: The sizes of the encoder, and of the decoder if there is one.
        encoder: The features and convolutions before the Transformer.
        translate: Whether the text is a translation. It is then the column `translation`, unless
            `text_key` names another.
        augment: Masks the features in training.
        vocabulary_size: The most pieces in the vocabulary.
        max_length: In tokens. Longer training text is refused.
        label_smoothing: In translation, the share of each target spread over the vocabulary.
        beam_size: In translation. 1 is greedy.
        validation_fraction: The share to hold out, if the data has no validation set.
        sample_rate, max_seconds, audio_key, text_key, encoding: As for `read_audio`.
    """

    def __init__(
        self,
        path: Locations,
        transformer: Transformer,
        encoder: SpeechEncoder,
        translate: bool = False,
        augment: SpecAugment | None = None,
        vocabulary_size: int = 1000,
        max_length: int = 512,
        label_smoothing: float = 0.1,
        beam_size: int = 4,
        validation_fraction: float = 0.05,
        sample_rate: int = 16000,
        max_seconds: float = 40.0,
        audio_key: str | None = None,
        text_key: str | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(
            path, transformer, vocabulary_size, max_length, validation_fraction, label_smoothing
        )
        require_instance("SpeechTask.encoder", encoder, SpeechEncoder)
        require_kind("SpeechTask.augment", augment, SpecAugment)
        require_counts("SpeechTask", beam_size=beam_size, sample_rate=sample_rate)
        if sample_rate < _LOWEST_SAMPLE_RATE:
            raise ConfigError(f"SpeechTask.sample_rate is {sample_rate}. Give it in Hz, as 16000.")
        if not isinstance(translate, bool):
            raise ConfigError(
                f"SpeechTask.translate must be True or False, not {translate!r}. To name the "
                "column of translations, set SpeechTask.text_key."
            )
        self._encoder = encoder
        self._translate = translate
        self._augment = augment
        self._beam_size = beam_size
        self._max_seconds = max_seconds
        self._log_mel = LogMel(sample_rate, encoder.mels)
        self._read_audio = functools.partial(
            read_audio, sample_rate=sample_rate, max_seconds=max_seconds, encoding=encoding
        )
        self._audio_key = audio_key
        text_key = text_key or ("translation" if translate else None)
        keys: dict[str, Any] = {"audio_key": audio_key, "text_key": text_key}
        self._audio = functools.cache(functools.partial(self._read_audio, path, **keys))
        self._transcripts = functools.cache(
            functools.partial(read_transcripts, path, encoding=encoding, **keys)
        )
        spec = {
            "features": tf.TensorSpec([None, None, encoder.mels]),
            "frames": tf.TensorSpec([None], tf.int32),
        }
        self._predictor = Predictor(lambda model: traced(self.outputs(model), spec))

    def read(self, split: str) -> Source | None:
        # The chief learns the vocabulary from this while the other ranks wait for it. Decoding a
        # large corpus here would look like a stalled job.
        return self._transcripts(split)

    def build_model(self) -> keras.Model:
        build = Builder(self.transformer, len(self.pieces), self.max_length)
        if self._translate:
            return translation_model(self._encoder, build)
        return recognition_model(self._encoder, build, len(self.pieces))

    def data(self, split: str) -> Source | None:
        audio = split_of(self._audio, split, self._fraction)
        if not isinstance(audio, AudioSource):
            return None
        if split == "train":
            self._check_training_text(audio)
        sound = self._log_mel.of_source(audio)
        targets = self.tokens(audio.texts(), f"the {split} set")
        frames = np.asarray(sound.lengths)
        if self._translate:
            require("sacrebleu", "text")  # Fail now, not at the first validation.
        else:
            targets = self._ctc_labels(targets, frames, audio.names, split)
        return Indexed(
            len(audio),
            lambda rows: {**sound.read(rows), "target": targets.read(rows)},
            key_of(sound.fingerprint(), targets.fingerprint()),
            np.maximum(frames, np.asarray(targets.lengths)),
            summaries=summaries_of(audio),
        )

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        features, frames, target = batch["features"], batch["frames"], batch["target"]
        if training and self._augment:
            features = self._augment(features, frames, seed)
        x = {"features": features, "frames": frames}
        if not self._translate:
            return x, (target, self._encoder.positions(frames)), None
        # A length bucket pads the text to as many tokens as there are frames. This bound drops most
        # of that, and unlike the batch's longest text, it doesn't depend on the other examples.
        target = target[:, : self._longest_training_text if training else self.max_length]
        before = tf.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=START)
        return {**x, "target": before}, target, tf.cast(target > 0, tf.float32)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if self._translate:
            return super().loss(y, prediction, weight)
        labels, positions = y
        return ctc.summed_loss(labels, prediction, positions)

    def outputs(self, model: keras.Model) -> Any:
        def recognise(x: Mapping[str, tf.Tensor]) -> Outputs:
            ids = ctc.best_path(model(x, training=False), self._encoder.positions(x["frames"]))
            return {"text": tf.strings.regex_replace(self.pieces.decode(ids), " +", " ")}

        if not self._translate:
            return recognise
        encoder = encoder_of(model)

        def encode(x: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            memory = encoder(x, training=False)
            positions = self._encoder.positions(x["frames"])
            return memory, tf.sequence_mask(positions, tf.shape(memory)[1])

        def translate(x: Mapping[str, tf.Tensor]) -> Outputs:
            most = _MOST_TOKENS_A_SECOND * x["frames"] // FRAMES_A_SECOND + 10
            limits = tf.minimum(most, self.max_length)
            found = beam_search(CachedDecoder(model, encode), x, limits, self._beam_size, 1.0)
            return self.translations(found, limits)

        return translate

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        found = self._predictor(model, {name: batch[name] for name in ("features", "frames")})
        return {"file": batch["file"], **found} if "file" in batch else found

    def score(self, split: str, predictions: Mapping[str, Sequence[Any]]) -> Mapping[str, float]:
        if (text := self.text(split)) is None:
            raise ConfigError(f"{self.path} has no {split} text to score against. Add it.")
        references = text.read(np.arange(len(text))).tolist()
        if not self._translate:
            return ctc.error_rates(predictions["text"], references)
        return {"bleu": bleu(predictions["translation"], references)}

    def inputs(self, path: str) -> Source:
        audio = self._read_audio(path, None, labelled=False, audio_key=self._audio_key)
        if audio is None:
            raise ConfigError(f"{path} has no recordings. Check the path.")
        sound, names = self._log_mel.of_source(audio), audio.names
        return Indexed(
            len(audio),
            lambda rows: {**sound.read(rows), "file": names[rows]},
            sound.fingerprint(),
            sound.lengths,
        )

    def serving(self, model: keras.Model) -> Any:
        outputs = self.outputs(model)
        return traced(
            lambda audio: outputs(self._log_mel.of_wav_files(audio, self._max_seconds)),
            tf.TensorSpec([None], tf.string, "audio"),
        )

    @functools.cached_property
    def _longest_training_text(self) -> int:
        """In tokens."""
        text = self.text("train")
        assert text is not None
        return int(np.max(np.asarray(self.overlong(text).lengths)))

    def _check_training_text(self, audio: AudioSource) -> None:
        text = audio.texts()
        first, *others = text.read(np.arange(len(text)))
        if set(others) == {first}:  # As when a folder's name was taken for want of a table.
            raise ConfigError(
                f"Every recording of {self.path} has the text '{first}'. List them in a train.csv "
                "with the columns `path` and `text`, or put them in a folder for each class."
            )
        if not (fits := self.fits(text)).all():
            raise ConfigError(
                f"The text of {audio.names[fits.argmin()]} has more tokens than "
                f"SpeechTask.max_length = {self.max_length}. Raise that, or correct the text."
            )

    def _ctc_labels(
        self, tokens: Source, frames: np.ndarray, names: np.ndarray, split: str
    ) -> Source:
        """`tokens` without end marks. A row that CTC can't align has none, and so has no loss."""

        def labels(rows: np.ndarray) -> np.ndarray:
            ids = tokens.read(rows)
            return np.where(ids == END, 0, ids)

        needed = [ctc.positions_needed(labels(rows)) for rows in in_order(len(tokens), 4096)]
        fits = np.concatenate(needed) <= self._encoder.positions(frames)
        if not fits.all():
            problem = (
                f"{np.count_nonzero(~fits):,} of the {split} set's {len(fits):,} recordings, such "
                f"as {names[fits.argmin()]}, are too short for CTC to place each piece of the text"
            )
            mend = "Check their text, or lower SpeechEncoder.subsampling."
            if split == "train" and not fits.any():
                raise ConfigError(f"{problem}. {mend}")
            _log.warning("%s, and don't count in the loss. %s", problem, mend)

        def look_up(rows: np.ndarray) -> Batch:
            return labels(rows) * fits[rows, np.newaxis]

        return Indexed(len(tokens), look_up, tokens.fingerprint(), tokens.lengths)
