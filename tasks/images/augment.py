"""Random changes to a batch of images. Shapes are static, so that XLA can compile them."""

from collections.abc import Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.tasks.settings import require_fractions

Seed: TypeAlias = keras.random.SeedGenerator


def check_moves(owner: str, shift: int, flip: bool) -> None:
    if type(shift) is not int or shift < 0:
        raise ConfigError(f"{owner}.shift must be a number of pixels, 0 or more, not {shift!r}.")
    if not isinstance(flip, bool):
        raise ConfigError(f"{owner}.flip must be True or False, not {flip!r}.")


def check_mixing(owner: str, mixup: float, cutmix: float) -> None:
    require_fractions(owner, one_allowed=True, mixup=mixup, cutmix=cutmix)
    if mixup + cutmix > 1:
        raise ConfigError(
            f"{owner}.mixup and cutmix are shares of the examples, but add up to "
            f"{mixup + cutmix:g}. Lower them to 1 or less in all."
        )


def moved(arrays: Sequence[tf.Tensor], shift: int, flip: bool, seed: Seed) -> list[tf.Tensor]:
    """Shifts each example by up to `shift` pixels, repeating its edge, and mirrors half of them.

    `arrays` are [n, height, width, ...], such as images and their masks, and all move alike.
    """
    if not shift and not flip:
        return list(arrays)
    count, (height, width) = tf.shape(arrays[0])[0], arrays[0].shape[1:3]
    down, across, mirror = tf.unstack(keras.random.uniform((count, 3, 1), seed=seed), 3, 1)

    def places(draw: tf.Tensor, size: int) -> tf.Tensor:
        offset = tf.cast(draw * (2 * shift + 1), tf.int32) - shift
        return tf.clip_by_value(tf.range(size) + offset, 0, size - 1)

    rows, columns = places(down, height), places(across, width)
    if flip:
        columns = tf.where(mirror < 0.5, width - 1 - columns, columns)
    return [
        tf.gather(tf.gather(array, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        for array in arrays
    ]


def mixed(
    images: tf.Tensor, targets: tf.Tensor, mixup: float, cutmix: float, seed: Seed
) -> tuple[tf.Tensor, tf.Tensor]:
    """Blends a share `mixup` of the images with a neighbour, and pastes a box of it on `cutmix`.

    The one-hot targets are mixed in the same proportion as the pixels.
    """
    if not mixup and not cutmix:
        return images, targets
    count, (height, width) = tf.shape(images)[0], images.shape[1:3]
    kind, amount, top, left = tf.unstack(keras.random.uniform((count, 4, 1, 1), seed=seed), 4, 1)
    side = tf.sqrt(amount)

    def within(start: tf.Tensor, shape: tuple[int, int]) -> tf.Tensor:
        size = max(shape)
        centres = tf.reshape((tf.range(size, dtype=tf.float32) + 0.5) / size, shape)
        return (centres >= start * (1 - side)) & (centres < start * (1 - side) + side)

    box = within(top, (height, 1)) & within(left, (1, width)) & (kind >= 1 - cutmix)
    share = tf.where(kind < mixup, amount, tf.cast(box, tf.float32))

    # The examples come shuffled, so a neighbour is as good a partner as any.
    def blend(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return values + weight[..., tf.newaxis] * (tf.concat([values[1:], values[:1]], 0) - values)

    return blend(images, share), blend(targets, tf.reduce_mean(share, (1, 2)))
