import io
import json
import tarfile

import numpy as np
import openpyxl
import pytest
import webdataset
from readers.samples import encode, everything, flat, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_audio, read_images, read_segmentation
from support import tones


def shard(path, samples):
    """As the library writes one. A name that ends in gz is compressed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"{number:03}", **sample})
    return path


def packed(path, files):
    with tarfile.open(path, "w") as archive:
        for name, data in files:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def pictures(*greys):
    return [{"png": flat(grey), "cls": grey // 100} for grey in greys]


def greys_and_labels(source):
    pixels, labels = everything(source)
    return pixels[:, 0, 0, 0].tolist(), labels.tolist()


@pytest.mark.parametrize("ending", ["-of-2.tar", ".tar.gz", ".tgz"])
def test_shards_give_images_with_their_ids_by_split(ending, tmp_path):
    for name, greys in {"train-0": (20, 120), "train-1": (220,), "val-0": (30,)}.items():
        shard(tmp_path / f"{name}{ending}", pictures(*greys))
    write(tmp_path / "train-0_stats.json", "{}")
    assert greys_and_labels(read_images(tmp_path)) == ([20, 120, 220], [0, 1, 2])
    assert greys_and_labels(held := read_images(tmp_path, "validation")) == ([30], [0])
    assert (len(held.classes), held.names[0]) == (3, f"val-0{ending}/000.png")
    assert read_images(tmp_path, "test") is None


def test_a_range_in_braces_names_shards(tmp_path):
    for number in range(3):
        shard(tmp_path / f"{number:02}.tar", pictures(20 + number))
    assert greys_and_labels(read_images(tmp_path / "{01..02}.tar"))[0] == [21, 22]
    with pytest.raises(ConfigError, match=r"no file at .*03\.tar"):
        read_images(tmp_path / "{00..03}.tar")


def test_a_label_may_be_a_name_in_json(tmp_path):
    facts = [{"label": "dog", "size": "big"}, {"label": "cat", "size": "small"}]
    path = shard(tmp_path / "a.tar", [{"png": flat(50), "json": each} for each in facts])
    assert (read_images(path).classes, greys_and_labels(read_images(path))[1]) == (
        ("cat", "dog"),
        [1, 0],
    )
    assert read_images(path, label_key="size").classes == ("big", "small")


def test_a_shard_that_tar_made_of_a_folder_may_have_any_order(tmp_path):
    files = {"./b.cls": b"1\r\n", "./a.PNG": flat(20), "./._a.PNG": b"x", "./README": b"x"}
    files |= {"./b.png": flat(30), "./a.cls": b"0"}
    assert greys_and_labels(read_images(packed(tmp_path / "a.tar", files.items()))) == (
        [30, 20],
        [1, 0],
    )


BROKEN = {
    "no label": ([("a.png", flat(20)), ("a.cls", b"0"), ("b.png", flat(20))], "'b' .* no label"),
    "no image": ([("a.cls", b"0")], "sample 'a' has cls, and so no image"),
    "two images": ([("a.png", flat(20)), ("a.depth.png", flat(20))], "with `image_key`"),
    "a key twice": ([("a.png", flat(20))] * 2, r"holds a\.png twice"),
    "folders": ([("cat/1.png", flat(20))], "archive of folders"),
    "a bad image": ([("a.png", b"no"), ("a.cls", b"0")], r"a\.tar/a\.png is not a readable"),
    "bad JSON": ([("a.png", flat(20)), ("a.json", b"{")], r"a\.json is not JSON"),
    "nothing": ([], "has no samples"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_with_its_sample(name, tmp_path):
    files, message = BROKEN[name]
    with pytest.raises(ConfigError, match=message):
        read_images(packed(tmp_path / "a.tar", files))


@pytest.mark.parametrize("size", [0, 100, 520, 2048, 2100])
def test_a_shard_that_is_cut_off_anywhere_is_refused(size, tmp_path):
    files = [("a.png", flat(20)), ("a.cls", b"0"), ("b.png", flat(20)), ("b.cls", b"0")]
    path = packed(tmp_path / "a.tar", files)
    with pytest.raises(ConfigError, match="cut off"):
        read_images(write(path, path.read_bytes()[:size]))


def test_an_archive_beside_its_unpacked_folders_is_passed_over(tmp_path):
    for number in range(3):
        write(tmp_path / "cat" / f"{number}.png", flat(20))
    write(tmp_path / "cats.tgz", "not opened")
    assert len(read_images(tmp_path)) == 3


def test_a_sample_may_have_a_mask(tmp_path):
    mask = np.arange(24, dtype=np.uint8).reshape(4, 6) % 3
    path = shard(tmp_path / "a.tar", [{"png": flat(20), "mask.png": encode(mask)}])
    assert greys_and_labels(read_segmentation(path)) == ([20], [mask.tolist()])
    assert greys_and_labels(read_images(path, labelled=False, image_key="png"))[0] == [20]


def test_shards_give_the_recordings_that_a_table_would(tmp_path):
    texts = {"low": "tief", "high low": "höher tief"}
    paths = [tones.write(tmp_path / "files" / f"{text}.wav", text) for text in texts]
    rows = (f"{text}.wav,{text},{other}\n" for text, other in texts.items())
    write(tmp_path / "files" / "train.csv", "path,text,translation\n" + "".join(rows))
    samples = [
        {"wav": path.read_bytes(), "txt": text, "json": {"translation": texts[text]}}
        for path, text in zip(paths, texts, strict=True)
    ]
    shard(tmp_path / "shards" / "train-0.tar", samples)
    for key in (None, "translation"):
        ours, theirs = (read_audio(tmp_path / name, text_key=key) for name in ("shards", "files"))
        assert ours.fingerprint() == theirs.fingerprint()
    assert len(read_audio(tmp_path / "shards", None, labelled=False)) == 2


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl"])
def test_a_workbook_or_json_lines_may_list_images_and_recordings(suffix, tmp_path):
    def listing(folder, *rows):
        path = tmp_path / folder / f"metadata.{suffix}"
        if suffix == "jsonl":
            return write(path, "\n".join(json.dumps(dict(zip(rows[0], x))) for x in rows[1:]))  # noqa: B905
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        return workbook.save(path)

    write(tmp_path / "images" / "1" / "a.png", flat(20))
    write(tmp_path / "images" / "2" / "b.png", flat(30))
    listing("images", ["file_name", "label"], ["2/b.png", "cat"], ["1/a.png", "dog"])
    assert greys_and_labels(read_images(tmp_path / "images")) == ([30, 20], [0, 1])
    listing("images", ["file_name", "caption"], ["2/b.png", "A cat"])
    assert read_images(tmp_path / "images").classes == ("1", "2")

    tones.write(tmp_path / "sounds" / "clips" / "a.wav", "low")
    listing("sounds", ["audio_filepath", "text"], ["clips/a.wav", "low"])
    assert list(everything(read_audio(tmp_path / "sounds"))[1]) == ["low"]
