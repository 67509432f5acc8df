import gzip

import numpy as np
import pytest
from readers.samples import everything, idx, noise, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_images, read_npz, store

IMAGES, LABELS = noise(5, 6, 6), np.uint8([0, 2, 1, 1, 0])


@pytest.fixture
def mnist(tmp_path):
    write(tmp_path / "train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES)))
    write(tmp_path / "train-labels-idx1-ubyte.gz", gzip.compress(idx(LABELS)))
    write(tmp_path / "t10k-images.idx3-ubyte", idx(IMAGES[:1]))
    write(tmp_path / "t10k-labels.idx1-ubyte", idx(LABELS[:1]))
    return tmp_path


@pytest.mark.parametrize("loaded_bytes", [0, 10**6])
def test_idx_files_are_read_by_split(mnist, monkeypatch, loaded_bytes):
    monkeypatch.setattr(store, "_LOADED_BYTES", loaded_bytes)
    images, labels = read_images(mnist).read(np.array([4, 1, 4]))
    np.testing.assert_array_equal(images[..., 0], IMAGES[[4, 1, 4]])
    assert labels.tolist() == [0, 2, 0]
    test = read_images(mnist, "test")
    assert (len(test), test.classes, test.image_shape) == (1, ("0", "1", "2"), (6, 6, 1))
    assert read_images(mnist, "validation") is None
    assert everything(read_images(mnist, size=3, channels=3))[0].shape == (5, 3, 3, 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (idx(LABELS)[:-2], "cut off in record 4 of 5"),
        (gzip.compress(idx(LABELS))[:-9], "cut off"),
        (idx(LABELS) + b"\0", "goes on after"),
        (idx(LABELS[:4]), "4 labels for 5 images"),
        (idx(LABELS * 5), "record 2: the label 10 is not a whole number from 0 to 9"),
        (b"<html>", "no IDX header"),
    ],
    ids=["cut off", "cut-off gzip", "too long", "too few", "out of range", "not idx"],
)
def test_a_broken_idx_file_is_refused(mnist, data, message):
    write(mnist / "train-labels-idx1-ubyte.gz", data)
    with pytest.raises(ConfigError, match=f"train-labels.*{message}"):
        read_images(mnist, classes=10)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:1], "y_test": LABELS[:1]},
        {"images": IMAGES / 255, "labels": np.eye(3)[LABELS]},
        {"X": IMAGES.reshape(5, 36) / 127.5 - 1, "y": LABELS[:, None]},
        {"arr_0": IMAGES[:, None].astype(">i4"), "arr_1": np.array(["a", "b", "c"])[LABELS]},
        {"x": np.asfortranarray(IMAGES), "y": LABELS},
    ],
    ids=["keras", "floats, one-hot", "flat", "channels first, names", "by column"],
)
def test_npz_images_come_in_many_forms(tmp_path, arrays):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    images, labels = everything(read_images(tmp_path / "set.npz"))
    np.testing.assert_array_equal(images, IMAGES[..., None], strict=True)
    assert labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("options", [{}, {"size": 6, "classes": 3}])
def test_every_split_is_scaled_as_the_training_set_is(tmp_path, options):
    x, grey = IMAGES / 127.5 - 1, np.full((1, 6, 6), 0.2)
    np.savez(path := tmp_path / "set.npz", x_train=x, y_train=LABELS, x_test=grey, y_test=[0])
    test = read_images(path, "test", **options)
    assert (test.pixel_range, everything(test)[0].mean()) == ((-1, 1), 153)
    given = read_images(path, "test", pixel_range=(-2, 2), **options)
    assert everything(given)[0].mean() == 140
    assert given.fingerprint() != test.fingerprint()


@pytest.mark.parametrize(
    ("train", "test", "options", "message"),
    [
        (IMAGES / 255, IMAGES * 1.0, {}, "'x_test' .* outside the range 0 to 1"),
        (IMAGES, IMAGES / 255, {}, "'x_test' .* would be black in the range 0 to 255"),
        (IMAGES / 200, IMAGES, {}, "'x_train' .* would be black"),
        (IMAGES / 50 - 2, IMAGES, {}, "no usual range.* set `pixel_range`"),
        (IMAGES * np.nan, IMAGES, {}, "from nan to nan"),
        (IMAGES / 255, IMAGES, {"pixel_range": (1, 0)}, r"Give \(black, white\)"),
    ],
)
def test_pixels_on_another_scale_are_refused(tmp_path, train, test, options, message):
    np.savez(tmp_path / "set.npz", x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
    with pytest.raises(ConfigError, match=message):
        read_images(tmp_path / "set.npz", "test", **options)


def test_npz_arrays_are_chosen_by_name_across_files(tmp_path):
    for part in (1, 2):
        np.savez(tmp_path / f"{part}.npz", a=np.full((2, 3), part / 2), y=[part, -part])
    x, y = read_npz(tmp_path, ({"in": "a"}, "y")).read(np.array([3, 0]))
    assert (x["in"][:, 0].tolist(), y.tolist()) == ([1, 0.5], [-2, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1]}, "has no 'y'"),
        ({"x": [1], "y": [1, 2]}, r"\[1, 2\] rows"),
        ({"x": [1], "y": np.array([{}])}, "holds objects"),
    ],
)
def test_unusable_npz_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ConfigError, match=message):
        read_npz(tmp_path / "a.npz")


def test_a_cut_off_npz_file_is_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS)
    with pytest.raises(ConfigError, match=r"a\.npz is cut off"):
        read_images(write(path, path.read_bytes()[:-30]))
