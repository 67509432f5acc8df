"""Reads, in a graph, what an image file says beside its pixels. TensorFlow's decoders skip it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_EXIF = b"Exif\0\0"
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_PNG_XMP = b"XML:com.adobe.xmp\0"
_PNG_PALETTE = 3  # A colour type. Those above it have an alpha channel.
# The markers that start a JPEG's frame: baseline, extended and progressive, in both codings.
_JPEG_FRAMES = [bytes([0xFF, marker]) for marker in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)]
_GREY_PALETTE = bytes(value for grey in range(256) for value in (grey, grey, grey, 0))


class Header(NamedTuple):
    """`fault` names what TensorFlow would decode otherwise than the readers do, or is empty."""

    fault: tf.Tensor
    exif: Any = b""
    xmp: Any = b""
    has_alpha: Any = False


def jpeg(content: tf.Tensor) -> Header:
    def segment(at: tf.Tensor) -> tuple[Any, ...]:
        marker, size = _number(content, at, 2), _number(content, at + 2, 2)
        is_segment = (marker >= 0xFFC0) & (marker < 0xFFFF)  # Or else a byte of padding.
        after = tf.where(is_segment, at + 2 + size, at + 1)
        after = tf.where(tf.equal(marker, 0xFFDA), tf.int64.max, after)  # The pixels follow.
        return _bytes(content, at, 2), at + 4, tf.where(is_segment, size - 2, 0), after

    parts = _Parts.of(content, 2, segment)
    is_cmyk = tf.equal(_number(parts.first(_JPEG_FRAMES), 5, 1), 4)
    exif, xmp = (parts.first([b"\xff\xe1"], start) for start in (_EXIF, _JPEG_XMP))
    return Header(tf.where(is_cmyk, "a CMYK JPEG", ""), exif, xmp)


def png(content: tf.Tensor) -> Header:
    def chunk(at: tf.Tensor) -> tuple[Any, ...]:
        size = _number(content, at, 4)
        return _bytes(content, at + 4, 4), at + 8, size, at + 12 + size

    parts, texts = _Parts.of(content, 8, chunk), [b"tEXt", b"zTXt", b"iTXt"]
    exif, xmp = parts.first([b"eXIf"]), parts.first(texts, _PNG_XMP)
    # ImageMagick used to write EXIF as text, in hexadecimal and compressed.
    is_hidden = _any(parts.first(texts, b"Raw profile type exif\0")) & ~_any(exif)
    is_hidden |= _any(parts.first([b"zTXt"], _PNG_XMP)) | (_number(xmp, len(_PNG_XMP), 1) == 1)
    depth, colour_type = _number(content, 24, 1), _number(content, 25, 1)
    has_clear_colours = _any(parts.first([b"tRNS"]))
    is_odd = has_clear_colours & (colour_type != _PNG_PALETTE) & (depth != 8)
    fault = tf.where(is_odd, "a PNG that has a clear colour and is not of 8 bits", "")
    fault = tf.where(is_hidden, "a PNG with compressed EXIF or XMP", fault)
    return Header(fault, exif, xmp, has_clear_colours | (colour_type > _PNG_PALETTE))


def webp(content: tf.Tensor) -> Header:
    def chunk(at: tf.Tensor) -> tuple[Any, ...]:
        size = _number(content, at + 4, 4, little=True)
        return _bytes(content, at, 4), at + 8, size, at + 8 + size + size % 2

    parts = _Parts.of(content, 12, chunk)
    fault = tf.where(_any(parts.first([b"ANIM"])), "an animated WebP", "")
    return Header(fault, parts.first([b"EXIF"]), parts.first([b"XMP "]))


def gif(content: tf.Tensor) -> Header:
    def block(at: tf.Tensor) -> tuple[Any, ...]:
        """An extension, which is pieces that each start with their size, or the first frame."""
        is_extension = _bytes(content, at, 1) == b"!"
        (end,) = tf.while_loop(
            lambda end: is_extension & (_number(content, end, 1) > 0),
            lambda end: [end + 1 + _number(content, end, 1)],
            [at + 2],
        )
        name = _bytes(content, at, tf.where(is_extension, 2, 1))
        return name, at + 1, 8, tf.where(is_extension, end + 1, tf.int64.max)

    flags = _number(content, 10, 1)
    parts = _Parts.of(content, 13 + flags // 128 * 6 * 2 ** (flags % 8), block)
    is_clear = _number(parts.first([b"!\xf9"]), 2, 1) % 2 == 1
    fills_canvas = parts.first([b","]) == tf.strings.join([bytes(4), _bytes(content, 6, 4)])
    return Header(tf.where(is_clear | ~fills_canvas, "a GIF with transparency", ""))


def bmp(content: tf.Tensor) -> Header:
    size, bits, compression = (
        _number(content, at, count, little=True) for at, count in ((14, 4), (28, 2), (30, 4))
    )
    # TensorFlow takes a palette's indices for shades of grey.
    is_grey = (bits == 8) & (_bytes(content, 14 + size, len(_GREY_PALETTE)) == _GREY_PALETTE)
    is_plain = (size >= 40) & (compression == 0) & ((bits == 24) | (bits == 32) | is_grey)
    return Header(tf.where(is_plain, "", "a BMP with a palette, bit fields or compression"))


def orientation(header: Header) -> tf.Tensor:
    """EXIF's number for how the image is turned. As in Pillow, XMP counts if EXIF has none."""
    tiff = tf.strings.regex_replace(header.exif, r"^(Exif\x00\x00)+", "")
    little = _bytes(tiff, 0, 2) == b"II"
    table = _number(tiff, 4, 4, little)
    entries = table + 2 + 12 * tf.range(_number(tiff, table, 2, little))
    entry = entries[_number(tiff, entries, 2, little) == _ORIENTATION_TAG][-1:]
    is_long = _number(tiff, entry + 2, 2, little) == 4
    in_exif = tf.where(is_long, *(_number(tiff, entry + 8, size, little) for size in (4, 2)))
    # \C is any byte, where a dot would stop at one that is not UTF-8.
    digit = tf.strings.regex_replace(header.xmp, r'^\C*?tiff:Orientation(?:="|>)(\d)\C*|\C+', r"\1")
    return tf.concat([in_exif, [_number(digit, 0, 1) - ord("0")]], 0)[0]


class _Parts(NamedTuple):
    """The chunks or segments of a file."""

    names: tf.Tensor
    bodies: tf.Tensor

    @classmethod
    def of(cls, content: tf.Tensor, start: Any, part_at: Callable[[tf.Tensor], Any]) -> "_Parts":
        """`part_at` gives a part's name, the place and size of its body, and the next's place."""

        def step(at: tf.Tensor, names: Any, bodies: Any) -> tuple[Any, ...]:
            name, body, size, after = part_at(at)
            index = names.size()
            return after, names.write(index, name), bodies.write(index, _bytes(content, body, size))

        lists = [tf.TensorArray(tf.string, 0, dynamic_size=True, element_shape=[]) for _ in "ab"]
        _, names, bodies = tf.while_loop(
            lambda at, *_: at < _length(content), step, (tf.cast(start, tf.int64), *lists)
        )
        return cls(names.stack(), bodies.stack())

    def first(self, names: list[bytes], start: bytes = b"") -> tf.Tensor:
        """The body of the first part that has one of `names` and begins with `start`, or b""."""
        fits = tf.reduce_any(self.names[:, tf.newaxis] == names, 1)
        fits &= tf.strings.substr(self.bodies, 0, len(start)) == start
        return tf.strings.reduce_join(self.bodies[fits][:1])


def _length(content: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(content), tf.int64)


def _any(content: tf.Tensor) -> tf.Tensor:
    return content != b""


def _bytes(content: tf.Tensor, at: Any, count: Any) -> tf.Tensor:
    """Like a slice in Python, it is short or empty past the end. `at` may be a vector."""
    at = tf.minimum(tf.cast(at, tf.int64), _length(content))
    return tf.strings.substr(content, at, tf.zeros_like(at) + tf.cast(count, tf.int64))


def _number(content: tf.Tensor, at: Any, size: int, little: Any = False) -> tf.Tensor:
    """The unsigned integer in `size` bytes."""
    digits = tf.io.decode_raw(_bytes(content, at, size), tf.uint8, fixed_length=size)
    places = tf.constant([256**place for place in range(size)], tf.int64)
    return tf.reduce_sum(tf.cast(digits, tf.int64) * tf.where(little, places, places[::-1]), -1)
