import gzip
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from readers.samples import checked, encode, everything, example, noise, records, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_images, read_tfrecords

IMAGES = noise(3, 4, 4, 3)
GOOD = records(example(x=[0.5, n], y=-n) for n in range(3))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_what_tensorflow_writes_is_read(tmp_path, compression):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression) as writer:
        for n, image in enumerate(IMAGES):
            record = tf.train.Example()
            record.features.feature["x"].float_list.value.extend([0.5, n])
            record.features.feature["y"].int64_list.value.append(-n)
            record.features.feature["png"].bytes_list.value.append(encode(image))
            writer.write(record.SerializeToString())
    source = read_tfrecords(tmp_path / "data", ({"a": "x", "b": "png"}, "y"), images=["png"])
    x, y = source.read(np.array([2, 0]))
    assert (x["a"].tolist(), y.tolist()) == ([[0.5, 2], [0.5, 0]], [-2, 0])
    np.testing.assert_array_equal(x["b"], IMAGES[[2, 0]])


def test_shards_are_joined_whatever_their_compression(tmp_path):
    for n, data in enumerate([GOOD, b"", gzip.compress(GOOD), zlib.compress(GOOD)]):
        write(tmp_path / f"train-0000{n}-of-00004", data)
    write(tmp_path / "dataset_info.json", "{}")
    assert everything(read_tfrecords(tmp_path, "y")).tolist() == [0, -1, -2] * 3


@pytest.mark.parametrize(
    "features",
    [
        lambda x, y: {"image/encoded": encode(x), "image/class/label": y, "id": b"name"},
        lambda x, y: {"image_floats": x / 255 - 0.5, "image_class": y},
        lambda x, y: {"image_raw": x.tobytes(), "height": 4, "width": 4, "label": b"abc"[y:]},
    ],
    ids=["encoded", "floats", "raw bytes"],
)
def test_images_and_labels_are_found(tmp_path, features):
    payloads = [example(**features(image, n)) for n, image in enumerate(IMAGES)]
    write(tmp_path / "a_train.tfrecord", records(payloads))
    write(tmp_path / "a_test.tfrecord", records(payloads[2:]))
    np.testing.assert_array_equal(everything(read_images(tmp_path))[0], IMAGES)
    assert everything(read_images(tmp_path, "test"))[1].tolist() == [2]
    assert read_images(tmp_path, "validation") is None


def test_features_of_varying_length_are_padded_on_request(tmp_path):
    path = write(tmp_path / "a", records([example(ids=[7]), example(ids=[8, 9])]))
    padded = read_tfrecords(path, "ids", pad_to={"ids": 3})
    assert everything(padded).tolist() == [[7, 0, 0], [8, 9, 0]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD[:-3], "record 3 is cut off"),
        (GOOD + b"\1", "record 4 is cut off"),
        (GOOD[:20] + b"?" + GOOD[21:], "record 1 has a bad checksum"),
        (b"some other kind of file", "not a TFRecord"),
        (gzip.compress(GOOD)[:-9], "cut off"),
        (zlib.compress(GOOD)[:-9], "cut off"),
        (checked(struct.pack("<Q", 1 << 40)), "record 1 is over the limit"),
        (GOOD + records([b"\xff"]), "record 4 is not a tf.train.Example"),
        (GOOD + records([example(y=1)]), "record 4 has no feature 'x'"),
        (GOOD + records([example(x=[1.0])]), "record 4: 'x' has 1 values"),
        (b"", "no records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_the_record(tmp_path, data, message):
    with pytest.raises(ConfigError, match=f"bad.tfrecord.*{message}"):
        read_tfrecords(write(tmp_path / "bad.tfrecord", data), "x")


def test_ten_times_the_records_take_little_more_memory(tmp_path):
    def peak(count):
        path = write(tmp_path / str(count), records([example(x=bytes(20_000))]) * count)
        tracemalloc.start()
        try:
            source = read_tfrecords(path, "x")
            for rows in np.arange(count).reshape(-1, 50):
                source.read(rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.2 * peak(150) > peak(1500)
