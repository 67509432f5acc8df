"""Log-mel features. Training and an export both get them from `LogMel.of_recording`."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch
from neurst_like.readers.audio.source import AudioSource, padded
from neurst_like.readers.indexed import Indexed, in_order
from neurst_like.readers.store import Blobs, cached, key_of

FRAMES_A_SECOND = 100

_WINDOW_SECONDS = 0.025
_FLOOR = 1e-8  # 80 dB below a recording's peak. All that is quieter counts as the same silence.
_FILES_AT_ONCE = 32
_PASSBAND = 0.91  # The share of the spectrum that resampling leaves untouched, as in soxr.


@dataclasses.dataclass(frozen=True)
class LogMel:
    sample_rate: int
    mels: int

    def __call__(self, samples: tf.Tensor) -> tf.Tensor:
        """One recording as [frames, mels], normalised so that its loudness doesn't matter."""
        rate = self.sample_rate
        window, hop = round(rate * _WINDOW_SECONDS), rate // FRAMES_A_SECOND
        spectrum = tf.signal.stft(samples, window, hop, pad_end=True)
        power = tf.math.real(spectrum) ** 2 + tf.math.imag(spectrum) ** 2
        bands = tf.signal.linear_to_mel_weight_matrix(self.mels, power.shape[1], rate, 20, rate / 2)
        energy = power @ bands
        logs = tf.math.log(energy + tf.maximum(_FLOOR * tf.reduce_max(energy), 1e-30))
        logs -= tf.reduce_mean(logs, axis=0)
        # One scale for all bands: one each would blow up the noise in the bands that are empty.
        logs /= tf.maximum(tf.math.reduce_std(logs), 1.0)
        return tf.cast(tf.cast(logs, tf.float16), tf.float32)  # As the cache holds them.

    def of_recording(self, samples: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        """The same for samples at any rate."""
        wanted = self.sample_rate
        return self(
            tf.cond(rate == wanted, lambda: samples, lambda: _resampled(samples, rate, wanted))
        )

    def of_source(self, audio: AudioSource) -> Indexed:
        """Gives `features` and each row's number of `frames`. They are cached."""

        def blobs() -> Iterator[bytes]:
            specs = [tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)]
            compute = tf.function(self.of_recording, specs, autograph=False)
            for rows in in_order(len(audio), _FILES_AT_ONCE):
                # Not the reader's resampled sound: an export has no soxr to do the same with.
                for samples, rate in audio.recordings(rows):
                    yield compute(samples, np.int32(rate)).numpy().astype(np.float16).tobytes()

        def build(folder: Path) -> None:
            Blobs.write(folder / "features", blobs())

        key = key_of(audio.fingerprint(), self)
        stored = Blobs(cached("mel-features", key_of(key, tf.__version__), build)[0] / "features")
        frames = (stored.sizes() // (2 * self.mels)).astype(np.int32)

        def look_up(rows: np.ndarray) -> Batch:
            each = [np.frombuffer(b, np.float16).reshape(-1, self.mels) for b in stored.read(rows)]
            return {"features": padded(each), "frames": frames[rows]}

        return Indexed(len(audio), look_up, key, frames)

    def of_wav_files(self, files: tf.Tensor, max_seconds: float) -> dict[str, tf.Tensor]:
        """In a graph: the same from 16-bit WAV files, the only kind that TensorFlow decodes."""

        def features(content: tf.Tensor) -> tf.Tensor:
            is_wav = tf.strings.substr(content, 0, 4) == b"RIFF"
            mend = "An export reads only 16-bit PCM WAV. Convert the file, or use `predict`."
            with tf.control_dependencies([tf.debugging.Assert(is_wav, [mend])]):
                channels, rate = tf.audio.decode_wav(content)
            seconds = tf.shape(channels)[0] / rate
            limit = f"A recording must have sound, and last at most {max_seconds:g} s. Seconds:"
            check = tf.debugging.Assert((seconds > 0) & (seconds <= max_seconds), [limit, seconds])
            with tf.control_dependencies([check]):
                return self.of_recording(tf.reduce_mean(channels, axis=1), rate)

        spec = tf.RaggedTensorSpec([None, self.mels], tf.float32, ragged_rank=0)
        ragged = tf.map_fn(features, files, fn_output_signature=spec)
        return {"features": ragged.to_tensor(), "frames": tf.cast(ragged.row_lengths(), tf.int32)}


def _resampled(samples: tf.Tensor, rate: tf.Tensor, wanted: int) -> tf.Tensor:
    """Cuts or pads the spectrum, since TensorFlow has no op that resamples."""
    seconds = tf.size(samples) // rate + 1  # Whole seconds hold whole samples at both rates.
    spectrum = tf.signal.rfft(samples, [seconds * rate])
    kept = seconds * tf.minimum(rate, wanted) // 2
    place = tf.cast(tf.range(kept) / kept, tf.float32)
    fading = tf.clip_by_value((place - _PASSBAND) / (1 - _PASSBAND), 0.0, 1.0)
    gain = tf.cos(fading * math.pi / 2) ** 2 * tf.cast(wanted / rate, tf.float32)
    changed = tf.signal.irfft(spectrum[:kept] * tf.cast(gain, tf.complex64), [seconds * wanted])
    length = tf.cast(tf.size(samples) / rate * wanted + 0.5, tf.int32)
    return changed[: tf.maximum(length, 1)]
