"""An export's decoding, held to the readers' pixel for pixel."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from neurst_like.readers.images.pixels import Encoded, to_array
from neurst_like.tasks.images.serving import decoded
from neurst_like.tasks.inference import traced
from support.pictures import picture, turned

SMALL, LARGE = (9, 12, 1), (24, 30, 3)
XMP = b'<x:xmpmeta \xff><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'


@pytest.fixture
def seeded():
    """In place of conftest's: a new seed would make TensorFlow optimise the decoders again."""


@functools.cache
def decoder(shape):
    return traced(lambda files: decoded(files, shape), tf.TensorSpec([None], tf.string))


def assert_read_alike(content):
    for shape in (SMALL, LARGE):
        read = to_array(Encoded(content, "").open(), shape, "")
        np.testing.assert_array_equal(decoder(shape)(tf.constant([content]))[0], read)


def png_text(key, value, **options):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, value, **options)
    return {"pnginfo": info}


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L")),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 1}),
        ("JPEG", "RGB", {"xmp": XMP}),
        ("JPEG", "RGB", {"xmp": XMP, "exif": turned(1)}),
        ("JPEG", "RGB", {"xmp": b"<x:xmpmeta>6</x:xmpmeta>"}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\0\0\0\0\0"}),
        ("JPEG", "RGB", {"comment": turned(6).tobytes()}),
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "P", "L", "LA", "1", "I;16")),
        ("PNG", "P", {"transparency": bytes(range(200))}),
        ("PNG", "P", {"bits": 4}),
        ("PNG", "P", {"bits": 2, "transparency": 0}),
        ("PNG", "L", {"transparency": 120}),
        ("PNG", "RGB", png_text("XML:com.adobe.xmp", "<tiff:Orientation>3</tiff:Orientation>")),
        *(("WEBP", mode, {}) for mode in ("RGB", "RGBA")),
        ("WEBP", "RGBA", {"lossless": True, "xmp": XMP}),
        ("GIF", "P", {"comment": "!" * 300, "duration": 40}),
        ("GIF", "P", {"save_all": True, "append_images": [Image.new("P", (30, 24))]}),
        *(("BMP", mode, {}) for mode in ("RGB", "RGBA", "L")),
    ],
)
def test_every_kind_of_file_gives_the_readers_pixels(kind, mode, options):
    assert_read_alike(picture(kind, mode, **options))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_photos_are_turned_upright(kind):
    for orientation in range(10):
        for endian in "<>":
            assert_read_alike(picture(kind, exif=turned(orientation, endian)))


def test_any_size_is_resized_as_the_readers_do():
    drawn = np.random.default_rng(0).integers(1, 120, (40, 2)).tolist()
    for size in [(1, 1), (900, 2), (2, 900), (9, 30), (600, 800), *drawn]:
        assert_read_alike(picture("PNG", size=size))


def test_every_shade_at_every_opacity_is_laid_over_white_alike():
    assert_read_alike(content := picture("PNG", pixels=np.dstack(np.indices((256, 256)))))
    read = to_array(Encoded(content, "").open(), (256, 256, 3), "")
    np.testing.assert_array_equal(decoded(tf.constant([content]), (256, 256, 3))[0], read)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (picture("JPEG", "CMYK"), "a CMYK JPEG"),
        (picture("GIF", "P", transparency=3, optimize=False), "a GIF with transparency"),
        (picture("BMP", "P"), "a BMP with a palette"),
        (picture("PNG", "I;16", transparency=3), "a PNG that has a clear colour"),
        (picture("PNG", **png_text("XML:com.adobe.xmp", "<x/>", zip=True)), "a PNG with compr"),
        (picture("PNG", **png_text("Raw profile type exif", "\nexif\n")), "a PNG with compr"),
        (picture("WEBP", save_all=True, append_images=[Image.new("L", (30, 24))]), "an animated"),
        (picture("TIFF"), "a file that is not JPEG"),
        (b"", "a file that is not JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_tensorflow_would_read_otherwise_is_refused(content, named):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"An export can.*t read {named}"):
        decoder(SMALL)(tf.constant([content]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_off_is_refused(kind):
    for kept in (5, 200):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decoder(SMALL)(tf.constant([picture(kind)[:kept]]))
