"""Image files of noise, saved in any way that Pillow can."""

import io

import numpy as np
from PIL import Image


def picture(kind, mode=None, size=(24, 30), pixels=None, **options):
    if pixels is None:
        pixels, mode = np.random.default_rng(0).integers(0, 256, (*size, 4)), mode or "RGB"
    if mode == "I;16":
        image = Image.fromarray((pixels[..., 0] * 256 + pixels[..., 1]).astype(np.uint16))
    else:
        image = Image.fromarray(pixels.astype(np.uint8))
        image = image.convert("RGB") if mode == "P" else image
        image = image.convert(mode) if mode else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, endian=">"):
    """EXIF as a camera writes it, with other tags before and after the orientation."""
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "Maker", 0x0112: orientation, 0x0131: "Firmware"})
    return exif
