"""Decodes image files inside an exported model, to the very pixels that the readers give.

`readers.images.pixels.to_array` is the definition. The arithmetic here is Pillow's, in integers.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from neurst_like.readers.images.pixels import Shape
from neurst_like.tasks.images import headers

_LUMA = (19595, 38470, 7471)  # ITU-R 601, in 16 bits.
_ONE = 1 << 22  # Of the fixed-point weights that resize.


def decoded(files: tf.Tensor, shape: Shape) -> tf.Tensor:
    """A vector of image files' bytes, as pixels from 0 to 255 of `shape`."""

    def decode(content: tf.Tensor) -> tf.Tensor:
        image, header = _opened(content)
        image = _upright(image, headers.orientation(header))
        if shape[2] == 1:
            luma = tf.reduce_sum(tf.cast(image, tf.int32) * _LUMA, -1, keepdims=True)
            image = _rounded(luma, 1 << 16)
        image = _transposed(_with_height(_transposed(image), shape[1]))
        return tf.cast(tf.reshape(_with_height(image, shape[0]), shape), tf.float32)

    return tf.map_fn(decode, files, fn_output_signature=tf.TensorSpec(shape, tf.float32))


def _opened(content: tf.Tensor) -> tuple[tf.Tensor, headers.Header]:
    """The file's RGB pixels, as they are stored."""

    def branch(read_header: Callable[[tf.Tensor], Any], decode: Callable[[Any], Any]) -> Any:
        def run() -> tuple[tf.Tensor, headers.Header]:
            header = tf.nest.map_structure(tf.convert_to_tensor, read_header(content))
            message = tf.strings.join(
                ["An export can't read ", header.fault, ". Save it as an 8-bit RGB PNG or JPEG."]
            )
            with tf.control_dependencies([tf.debugging.Assert(header.fault == "", [message])]):
                return tf.ensure_shape(decode(header), (None, None, 3)), header

        return run

    def jpeg(_: headers.Header) -> tf.Tensor:
        # TensorFlow's default is a faster transform, which gives other pixels than Pillow's.
        return tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")

    def first_frame(channels: int) -> tf.Tensor:
        return tf.raw_ops.DecodeImage(contents=content, channels=channels, expand_animations=False)

    def png(header: headers.Header) -> tf.Tensor:
        # The alpha that TensorFlow makes up for a file of under 8 bits is nearly clear.
        return tf.cond(header.has_alpha, lambda: _on_white(first_frame(4)), lambda: first_frame(3))

    def unknown(_: tf.Tensor) -> headers.Header:
        return headers.Header(tf.constant("a file that is not JPEG, PNG, WebP, GIF or BMP"))

    formats = {
        b"\xff\xd8\xff": branch(headers.jpeg, jpeg),
        b"\x89PNG": branch(headers.png, png),
        b"RIFF": branch(headers.webp, lambda _: _on_white(first_frame(0))),
        b"GIF8": branch(headers.gif, lambda _: first_frame(3)),
        b"BM": branch(headers.bmp, lambda _: first_frame(3)),
        b"": branch(unknown, lambda _: tf.zeros((1, 1, 3), tf.uint8)),
    }
    fits = [tf.strings.substr(content, 0, len(start)) == start for start in formats]
    return tf.switch_case(tf.cast(tf.where(fits)[0, 0], tf.int32), list(formats.values()))


def _on_white(image: tf.Tensor) -> tf.Tensor:
    """RGB of an image that may have a fourth channel, its opacity."""
    image = tf.cast(image, tf.int32)
    opacity = tf.pad(image, [(0, 0), (0, 0), (0, 1)], constant_values=255)[:, :, 3:4]
    return _rounded(image[:, :, :3] * opacity + 255 * (255 - opacity), 255)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_among(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, values))

    image = tf.transpose(image, tf.where(is_among(5, 6, 7, 8), (1, 0, 2), (0, 1, 2)))
    return tf.reverse(image, tf.where([is_among(3, 4, 7, 8), is_among(2, 3, 6, 7)])[:, 0])


def _with_height(image: tf.Tensor, height: int) -> tf.Tensor:
    """Bilinear: a new row is the mean of the old rows near it, weighted by a triangle."""
    old, width, channels = tf.unstack(tf.shape(image), 3)
    scale = tf.cast(old, tf.float64) / height
    radius = tf.maximum(scale, 1)
    centres = (tf.range(height, dtype=tf.float64)[:, tf.newaxis] + 0.5) * scale
    rows = tf.maximum(tf.floor(centres - radius + 0.5), 0) + tf.range(2 * tf.math.ceil(radius) + 1)
    weights = tf.maximum(1 - tf.abs((rows - centres + 0.5) * (1 / radius)), 0)
    weights *= tf.cast(rows < tf.cast(old, tf.float64), tf.float64)
    weights = tf.cast(weights / tf.reduce_sum(weights, 1, keepdims=True) * _ONE + 0.5, tf.int32)
    near = tf.gather(tf.reshape(image, (old, -1)), tf.minimum(tf.cast(rows, tf.int32), old - 1))
    sums = tf.matmul(weights[:, tf.newaxis], tf.cast(near, tf.int32))
    return tf.reshape(_rounded(sums, _ONE), (height, width, channels))


def _transposed(image: tf.Tensor) -> tf.Tensor:
    return tf.transpose(image, (1, 0, 2))


def _rounded(values: tf.Tensor, divisor: int) -> tf.Tensor:
    return tf.cast(tf.minimum((values + divisor // 2) // divisor, 255), tf.uint8)
