import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from readers.samples import encode, everything, flat, noise, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_images, read_segmentation
from neurst_like.readers.images import pixels

GREY = noise(4, 6)


def folders(root, *names):
    for number, name in enumerate(names):
        write(root / name, flat(number))
    return root


def shown(source):
    """(The number that `folders` painted in, the class) of each image."""
    images, labels = everything(source)
    return [(int(x[0, 0, 0]), source.classes[y]) for x, y in zip(images, labels, strict=True)]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(GREY), exif=exif)


def test_class_folders_are_read_and_strays_are_not(tmp_path):
    folders(tmp_path, "dog/1.PNG", "cat/10.JPG", "cat/9.png", "train/x.png")
    for stray in (".DS_Store", "cat/._9.png", "__MACOSX/a.png", "cat/Thumbs.db", "notes.csv"):
        write(tmp_path / stray, "junk")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    source = read_images(tmp_path)
    assert shown(source) == [(2, "cat"), (1, "cat"), (0, "dog"), (3, "train")]
    images, labels = everything(source)
    assert (images.dtype, images.shape, labels.dtype) == (np.uint8, (4, 4, 6, 3), np.int32)
    assert read_images(tmp_path, "validation") is None


@pytest.mark.parametrize("wrapper", ["", "unpacked"])
def test_other_splits_take_classes_and_size_from_training(tmp_path, wrapper):
    root = folders(tmp_path / wrapper, "Train/a/1.png", "Train/b/1.png", "test/c/1.png")
    write(root / "val/B/1.png", flat(9, (8, 8, 3)))
    images, labels = everything(read_images(tmp_path, "validation"))
    assert (images.shape, labels.tolist()) == ((1, 4, 6, 3), [1])
    with pytest.raises(ConfigError, match=r"test/c/1\.png: 'c' is not one of the 2 classes"):
        read_images(tmp_path, "test")
    given = read_images(root / "val", None, classes=["x", "y", "b"], size=(2, 3), channels=1)
    assert (given.image_shape, everything(given)[1].tolist()) == ((2, 3, 1), [2])


@pytest.mark.parametrize(
    "data",
    [
        *(encode(Image.fromarray(GREY).convert(mode)) for mode in ("L", "P", "LA", "RGBA")),
        encode(GREY.astype(np.uint16) * 257),
        encode(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
        sideways(),
    ],
    ids=["grey", "palette", "grey alpha", "rgba", "16 bits", "cmyk", "exif"],
)
def test_any_kind_of_image_gives_the_same_pixels(tmp_path, data):
    write(tmp_path / "a/1.png", data)
    np.testing.assert_array_equal(everything(read_images(tmp_path))[0][0], np.dstack([GREY] * 3))


def test_clear_pixels_are_white(tmp_path):
    write(tmp_path / "a/1.png", flat(0, (2, 2, 4)))
    assert everything(read_images(tmp_path))[0].min() == 255


def claiming(side):
    data = flat(0)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a readable image"),
        (b"<html>404</html>", "not a readable image"),
        (encode(noise(64, 64, 3), "JPEG")[:-900], "not a readable image"),
        (claiming(9000), "over the limit"),
        (claiming(90_000), "over the limit"),
    ],
    ids=["empty", "no image", "cut off", "large", "vast"],
)
def test_a_broken_image_is_refused_before_training(tmp_path, data, message):
    write(folders(tmp_path, "a/1.png") / "a/2.jpg", data)
    with pytest.raises(ConfigError, match=rf"a/2\.jpg is {message}"):
        read_images(tmp_path)


def test_images_too_many_to_keep_are_decoded_as_they_are_read(tmp_path, monkeypatch):
    kept = read_images(folders(tmp_path, "a/1.png", "b/1.png"), size=128)
    monkeypatch.setattr(pixels, "_KEPT_BYTES", 0)
    decoded = read_images(tmp_path, size=128)
    assert (shown(decoded), decoded.fingerprint()) == (shown(kept), kept.fingerprint())


def test_images_without_labels_are_read_only_on_request(tmp_path):
    folders(tmp_path, "1.png", "2.png")
    with pytest.raises(ConfigError, match="has no label"):
        read_images(tmp_path)
    source = read_images(tmp_path, labelled=False)
    assert (source.names.tolist(), everything(source)[1].tolist()) == (["1.png", "2.png"], [-1, -1])


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nimg/a.png,dog\nimg/b.PNG,cat\n",
        "\ufeffMy pets\r\n\r\nClass ; File Name\r\ndog;img\\a.png\r\n;\r\ncat;.\\img\\B.png\r\n",
        "id,breed\na,dog\nb,cat\n",
        "a.png,dog\nb.PNG,cat\n",
        "file,label,split\na.png,dog,train\nb.png,cat,Train\nc.png,cat,test\n",
    ],
    ids=["clean", "windows", "no extensions", "no header", "split column"],
)
def test_a_csv_gives_the_labels(tmp_path, table):
    path = write(folders(tmp_path, "img/a.png", "img/b.PNG", "img/c.png") / "pets.csv", table)
    assert shown(read_images(path)) == shown(read_images(tmp_path)) == [(0, "dog"), (1, "cat")]


def test_a_column_of_the_training_table_holds_images_out(tmp_path):
    folders(tmp_path, "a.png", "b.png")
    write(tmp_path / "train.csv", "file,label,split\na.png,x,train\nb.png,x,valid\n")
    found = [read_images(tmp_path, split).names.tolist() for split in ("train", "validation")]
    assert found == [["a.png"], ["b.png"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [("gone.png,x", "is not in"), ("a.png,x", "could be"), ("q/a.png,", "has no label")],
)
def test_a_bad_row_of_labels_is_refused(tmp_path, row, message):
    folders(tmp_path, "p/a.png", "q/a.png")
    write(tmp_path / "labels.csv", f"file,label\np/a.png,x\n{row}\n")
    with pytest.raises(ConfigError, match=rf"labels\.csv, line 3.*{message}"):
        read_images(tmp_path)


MASK = np.uint8([[0, 0, 0, 5, 5, 5]] * 4)


def palette_mask():
    image = Image.fromarray(MASK)
    image.putpalette(noise(768).tobytes())
    return encode(image)


@pytest.mark.parametrize(
    ("image", "mask", "data"),
    [
        ("train/images/a.jpg", "train/masks/a.png", encode(MASK)),
        ("images/training/a.JPG", "annotations/training/A.png", palette_mask()),
        ("images/a.png", "masks/a_mask.png", encode(np.dstack([MASK] * 3))),
    ],
    ids=["grey", "palette", "grey as rgb"],
)
def test_masks_keep_their_ids_when_resized(tmp_path, image, mask, data):
    write(folders(tmp_path, image) / mask, data)
    source = read_segmentation(tmp_path, size=(8, 12))
    images, labels = everything(source)
    assert (images.shape, labels.dtype, len(source.classes)) == ((1, 8, 12, 3), np.int32, 6)
    np.testing.assert_array_equal(labels[0], MASK.repeat(2, 0).repeat(2, 1))
    assert read_segmentation(tmp_path, "test") is None


def test_white_in_a_mask_is_the_second_class_unless_ignored(tmp_path):
    write(folders(tmp_path, "images/a.png") / "masks/a.png", encode(MASK * 51))
    assert everything(read_segmentation(tmp_path))[1].max() == 1
    assert everything(read_segmentation(tmp_path, ignore=255))[1].max() == 255


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.png", encode(MASK), "has the value 5, but the classes are 0 to 2"),
        ("a.png", encode(noise(4, 6, 3)), "is in colour"),
        ("a.png", flat(0, (2, 2)), "is 2 by 2"),
        ("a.jpg", encode(MASK, "JPEG"), "is a JPEG"),
        ("b.png", encode(MASK), "has no mask"),
    ],
    ids=["out of range", "colour", "size", "jpeg", "missing"],
)
def test_a_bad_mask_is_refused(tmp_path, name, data, message):
    write(folders(tmp_path, "images/a.png") / "masks" / name, data)
    with pytest.raises(ConfigError, match=rf"/a\.\w+ {message}"):
        read_segmentation(tmp_path, classes=3)


@pytest.mark.parametrize("names", [("A", "a", "B", "b"), ("1.1", "1.10"), ("1", "1,000", "10")])
def test_two_folders_are_two_classes(tmp_path, names):
    source = read_images(folders(tmp_path, *(f"{name}/0.png" for name in names)))
    assert sorted(shown(source)) == list(enumerate(names))


def test_labels_in_a_table_are_merged_with_a_warning_or_kept_apart(tmp_path):
    write(folders(tmp_path, "1.png", "2.png") / "labels.csv", "file,label\n1.png,A\n2.png,a\n")
    merged = read_images(tmp_path)
    assert merged.classes == ("A",)
    assert "Merged 1 spelling(s), such as 'a' with 'A'" in merged.summaries[0].warnings[0]
    assert read_images(tmp_path, merge_spellings=False).classes == ("A", "a")


def test_images_without_a_known_extension_are_counted(tmp_path):
    folders(tmp_path, "cat/0.png", "dog/0.png", "dog/1.png?w=640", "fox/download")
    [summary] = read_images(tmp_path).summaries
    assert summary.facts == ("2 train images of 4 x 6 x 3", "2 files", "2 classes (cat, dog)")
    files, classes = summary.warnings[:2]
    assert files.startswith("Passed over 2 file(s)")
    assert classes.endswith("give no class, such as fox.")


def test_deep_pixels_are_never_black_in_silence(tmp_path):
    write(tmp_path / "a/1.png", encode(np.full((4, 6), 3700, np.uint16)))
    assert "1 image(s) are nearly black" in read_images(tmp_path).summaries[0].warnings[0]
    write(tmp_path / "a/2.tif", encode(np.full((4, 6), 230, np.int32), "TIFF"))
    with pytest.raises(ConfigError, match=r"2\.tif has 32-bit or signed pixels"):
        read_images(tmp_path)


def test_a_stray_csv_that_is_named_like_labels_is_to_be_moved(tmp_path):
    write(folders(tmp_path, "a/1.png", "b/1.png") / "train_log.csv", "epoch,loss\n1,0.5\n")
    with pytest.raises(ConfigError, match=r"train_log\.csv .* move it out of the folder"):
        read_images(tmp_path)
