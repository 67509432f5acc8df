"""SpecAugment (Park et al., 2019), without its time warp."""

import dataclasses

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.tasks.settings import require_fractions


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    """Sets random runs of bands, and of frames, to zero, which is the recording's mean.

    Attributes:
        frequency_masks: The number of runs of bands in each recording.
        frequency_share: The widest such run, as a share of the bands.
        time_masks: The number of runs of frames.
        time_share: The longest such run, as a share of the recording's own frames.
    """

    frequency_masks: int = 2
    frequency_share: float = 0.15
    time_masks: int = 2
    time_share: float = 0.05

    def __post_init__(self) -> None:
        shares = {"frequency_share": self.frequency_share, "time_share": self.time_share}
        require_fractions("SpecAugment", one_allowed=False, **shares)
        for name in ("frequency_masks", "time_masks"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise ConfigError(f"SpecAugment.{name} must be a count, 0 or more, not {count!r}.")

    def __call__(
        self, features: tf.Tensor, frames: tf.Tensor, seed: keras.random.SeedGenerator
    ) -> tf.Tensor:
        longest, mels = tf.shape(features)[1], tf.shape(features)[2]
        every_band = tf.fill(tf.shape(frames), mels)
        bands = _runs(self.frequency_masks, self.frequency_share, every_band, mels, seed)
        times = _runs(self.time_masks, self.time_share, frames, longest, seed)
        return tf.where(bands[:, tf.newaxis] | times[:, :, tf.newaxis], 0.0, features)


def _runs(
    count: int, share: float, sizes: tf.Tensor, width: tf.Tensor, seed: keras.random.SeedGenerator
) -> tf.Tensor:
    """[rows, width] of booleans, true in `count` runs within each row's first `sizes` places."""
    draws = keras.random.uniform((tf.shape(sizes)[0], 2, count, 1), dtype="float32", seed=seed)
    sizes = tf.cast(sizes, tf.float32)[:, tf.newaxis, tf.newaxis]
    lengths = tf.floor(draws[:, 0] * (tf.floor(share * sizes) + 1))
    starts = tf.floor(draws[:, 1] * (sizes - lengths + 1))
    places = tf.cast(tf.range(width), tf.float32)
    return tf.reduce_any((places >= starts) & (places < starts + lengths), axis=1)
