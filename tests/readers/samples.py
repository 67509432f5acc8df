"""Writes small data files."""

import io
import struct

import google_crc32c
import numpy as np
from PIL import Image


def everything(source):
    return source.read(np.arange(len(source)))


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def flat(value, shape=(4, 6, 3)):
    """A PNG of one grey."""
    return encode(np.full(shape, value, np.uint8))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def _varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(tag, data):
    return bytes([tag << 3 | 2]) + _varint(len(data)) + data


def example(**features):
    def feature(value):
        if isinstance(value, bytes):
            return _field(1, _field(1, value))
        values = np.ravel(value)
        if values.dtype.kind == "f":
            return _field(2, _field(1, values.astype("<f4").tobytes()))
        return _field(3, _field(1, b"".join(map(_varint, values.tolist()))))

    entries = (_field(1, key.encode()) + _field(2, feature(x)) for key, x in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def records(payloads):
    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in payloads)
