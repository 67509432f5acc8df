import io
import shutil

import numpy as np
import pytest
import soundfile

from neurst_like import ConfigError
from neurst_like.readers import hold_out, read_audio
from support import tones

TEXT = "low high middle"


def listed(path, split="train", **options):
    source = read_audio(path, split, **options)
    return dict(zip(source.names, source.read(np.arange(len(source)))[1], strict=True))


def samples_of(path, **options):
    return read_audio(path, None, labelled=False, **options).read(np.arange(1))[0][0]


def encoded(samples, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, 8000, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_U8", 8000, 1, 2e-2),
        ("a.WAV", "PCM_16", 16000, 1, 1e-4),
        ("a.wav", "PCM_24", 44100, 2, 1e-3),
        ("a.Wav", "PCM_32", 48000, 6, 1e-3),
        ("a.wav", "FLOAT", 22050, 2, 1e-3),
        ("a.wav", "DOUBLE", 96000, 1, 1e-3),
        ("a.wav", "ULAW", 8000, 1, 2e-2),
        ("a.FLAC", "PCM_16", 44100, 2, 1e-3),
        ("a.flac", "PCM_24", 11025, 1, 1e-3),
        ("a.aiff", "PCM_16", 44100, 2, 1e-3),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2, 5e-2),
        ("a.ogg", "VORBIS", 44100, 1, 5e-2),
    ],
)
def test_any_rate_width_and_channel_count_gives_the_same_samples(
    tmp_path, name, subtype, rate, channels, tolerance
):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, np.outer(tones.spoken(TEXT, rate), gains), rate, subtype)
    found = samples_of(tmp_path)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, tones.spoken(TEXT, 16000), atol=tolerance)


WAV = encoded(tones.spoken(TEXT))
NOISE = np.random.default_rng(0).normal(0, 0.1, 40000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.wav", b"", "is empty"),
        ("b.wav", WAV[:30], "is damaged"),
        ("b.wav", WAV[:3000], "is cut off: it has 2,956 of 5,760 bytes"),
        ("b.aiff", encoded(tones.spoken(TEXT), "AIFF")[:3000], "is cut off"),
        ("b.flac", encoded(tones.spoken(TEXT), "FLAC")[:-300], "is damaged"),
        ("b.mp3", encoded(NOISE, "MP3")[:-900], "is cut off"),
        ("b.ogg", encoded(NOISE, "OGG")[:-900], "is cut off"),
        ("b.opus", encoded(NOISE, "OGG", "OPUS")[:-900], "is cut off"),
        ("b.wav", b"<html>Not found</html>", "is not audio that can be read"),
        ("b.m4a", b"\0\0\0\x20ftypM4A " + bytes(200), "Save it again as WAV or FLAC"),
        ("b.wav", encoded(np.zeros(0)), "has a header but no sound"),
        ("b.wav", encoded(np.array([0, np.nan]), subtype="FLOAT"), "NaN or infinite"),
        ("b.flac", encoded(np.zeros(8000 * 41), "FLAC"), "lasts 41.00 s, over the limit of 40 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_over_long_file_is_named_before_any_is_read(tmp_path, name, content, message):
    tones.write(tmp_path / "low" / "a.wav", "low")
    (tmp_path / "low" / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"low/{name} .*{message}"):
        read_audio(tmp_path)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_file_that_was_written_to_a_pipe_is_not_taken_for_cut_off(tmp_path, size):
    unknown = size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(WAV[:4] + unknown + WAV[8:40] + unknown + WAV[44:])
    np.testing.assert_allclose(
        samples_of(tmp_path, sample_rate=8000), tones.spoken(TEXT), atol=1e-4
    )


def test_a_batch_is_padded_and_a_subset_keeps_names_lengths_and_texts_in_step(tmp_path):
    tones.write_tables(tmp_path, {"train": 10}, np.random.default_rng(0))
    part = hold_out(read_audio(tmp_path, sample_rate=8000), 0.4)[1]
    samples, texts = part.read(np.arange(4))
    assert texts.tolist() == part.texts().read(np.arange(4)).tolist()
    assert samples.shape == (4, part.lengths.max())
    for row, length, name, text in zip(samples, part.lengths, part.names, texts, strict=True):
        assert f"{name},{text}," in (tmp_path / "train.csv").read_text(encoding="utf-8")
        np.testing.assert_allclose(row[:length], tones.spoken(text), atol=1e-4)
        assert not row[length:].any()


def test_the_fingerprint_follows_the_sound_and_the_text_but_not_the_place(tmp_path):
    tones.write(tmp_path / "a" / "low" / "1.wav", "low")
    first = read_audio(tmp_path / "a").fingerprint()
    for copy in "bcd":
        shutil.copytree(tmp_path / "a", tmp_path / copy)
    tones.write(tmp_path / "c" / "low" / "1.wav", "high")
    (tmp_path / "d" / "low").rename(tmp_path / "d" / "high")
    assert [read_audio(tmp_path / x).fingerprint() == first for x in "bcd"] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", 'path,text\nclips/a.wav,"höher, tief"\nclips/b.flac,007\n'),
        ("train.csv", "\ufeffPath;Text\r\nclips\\a.wav; ho\u0308her,  tief\r\n;\r\nB;007\r\n"),
        ("train.tsv", "client_id\tpath\tsentence\nx\ta.wav\thöher, tief\ny\tb.flac\t007\n"),
        ("train.txt", "path\ttext\nclips/a.wav\thöher, tief\nclips/b.flac\t007\n"),
        ("list.TXT", "\ufeffFile\tText\r\nclips/a.wav\thöher, tief\r\nclips/b.flac\t007\r\n"),
        ("list.txt", "clips/a.wav\thöher, tief\nclips/b.flac\t007\n"),
        ("list.txt", "clips/a.wav|höher, tief\nclips/b.flac|007\n"),
        ("train.csv", '"höher, tief",a.wav\n007,b.flac\n'),
        ("all.csv", 'file,text,split\na,"höher, tief",train\nb,007,train\nnone.wav,x,test\n'),
        ("train.csv", 'path,text\n{folder}/clips/a.wav,"höher,\ntief"\n./clips/b.flac,007\n'),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_utterances(tmp_path, name, content):
    tones.write(tmp_path / "clips" / "a.wav", "low")
    tones.write(tmp_path / "clips" / "b.flac", "high")
    (tmp_path / name).write_text(content.format(folder=tmp_path), encoding="utf-8", newline="")
    found = {name.rpartition("/")[2]: text for name, text in listed(tmp_path).items()}
    assert found == {"a.wav": "höher, tief", "b.flac": "007"}
    assert read_audio(tmp_path, "validation") is None


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("path,text\na.wav,x\nb.wav,y\n", {}, "line 3: the recording 'b.wav' is not in"),
        ("path,text\na.wav, \n", {}, "line 2 has no text"),
        ("clip,text\na.wav,x\n", {}, "no column 'path'.*`audio_key`"),
        ("path,words\na.wav,x\n", {}, "no column 'text'.*`text_key`"),
        ("path,german\na.wav,x\n", {"text_key": "germen"}, "Did you mean 'german'"),
        ("path,text,start,end\na.wav,x,0,0.05\na.wav,y,0.05,0.1\n", {}, "parts of recordings"),
    ],
)
def test_a_fault_in_a_table_is_named(tmp_path, content, options, message):
    tones.write(tmp_path / "a.wav", "low")
    (tmp_path / "train.csv").write_text(content)
    with pytest.raises(ConfigError, match=message):
        read_audio(tmp_path, **options)


@pytest.mark.parametrize("name", ["all.csv", "all.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_listing_of_any_name_counts_for_more_than_the_folders_names(tmp_path, name, encoding):
    for speaker in ("ann", "bo"):
        tones.write(tmp_path / speaker / "1.wav", "low")
    (tmp_path / "README.txt").write_text("Recordings, by two speakers.\nSee ann/1.wav\n")
    (tmp_path / "lengths.csv").write_text("path,seconds\nann/1.wav,1\nbo/1.wav,1\n")
    assert listed(tmp_path) == {"ann/1.wav": "ann", "bo/1.wav": "bo"}
    (tmp_path / name).write_text("path\ttext\nann/1.wav\tone\nbo/1.wav\ttwo\n", encoding)
    assert listed(tmp_path) == listed(tmp_path / name) == {"ann/1.wav": "one", "bo/1.wav": "two"}


def test_a_list_of_paths_alone_is_input_to_predict(tmp_path):
    for name in "ab":
        tones.write(tmp_path / f"{name}.wav", "low")
    (tmp_path / "new.txt").write_text("b.wav\na.wav\n")
    assert list(listed(tmp_path / "new.txt", None, labelled=False)) == ["b.wav", "a.wav"]


@pytest.mark.parametrize(
    "files",
    [
        {"validation_list.txt": "low/2.wav\n", "testing_list.txt": "low\\3.wav\r\n"},
        {"train.csv": "path,text,split\n1,low,train\n2,low,val\n3,low,test\n"},
        {f"{x}.txt": f"low/{i}.wav\tlow\n" for i, x in enumerate(["train", "dev", "test"], 1)},
    ],
    ids=["lists beside class folders", "a column in train.csv", "text files"],
)
def test_held_out_recordings_are_not_trained_on(tmp_path, files):
    for number in (1, 2, 3):
        tones.write(tmp_path / "low" / f"{number}.wav", "low")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for number, split in enumerate(("train", "validation", "test"), 1):
        assert listed(tmp_path, split) == {f"low/{number}.wav": "low"}


def test_a_damaged_listing_is_refused_and_not_passed_over(tmp_path):
    tones.write(tmp_path / "ann" / "1.wav", "low")
    (tmp_path / "train.txt").write_text("path\ttext\nann/1.wav\tone\0\n")
    with pytest.raises(ConfigError, match=r"train\.txt, line 2 holds a NUL"):
        read_audio(tmp_path)


def test_a_list_that_holds_nothing_out_is_refused(tmp_path):
    tones.write(tmp_path / "low" / "1.wav", "low")
    (tmp_path / "testing_list.txt").write_text("elsewhere/1.wav\n")
    with pytest.raises(ConfigError, match=r"testing_list\.txt names none of the recordings"):
        read_audio(tmp_path)


def test_text_that_looks_like_a_missing_value_stays_text(tmp_path):
    tones.write(tmp_path / "a.wav", "low")
    (tmp_path / "train.csv").write_text("path,text\na.wav,null\na.wav,NA\na.wav,1.50\n")
    assert read_audio(tmp_path).texts().read(np.arange(3)).tolist() == ["null", "NA", "1.50"]


def test_recordings_that_no_row_lists_are_reported(tmp_path, caplog):
    for name in "ab":
        tones.write(tmp_path / f"{name}.wav", "low")
    (tmp_path / "metadata.csv").write_text("file_name,transcription\na.wav,x\n")
    assert listed(tmp_path) == {"a.wav": "x"}
    assert f"Left out 1 recording(s) that no row lists, such as {tmp_path}/b.wav" in caplog.text


def test_class_folders_give_their_names_as_text(tmp_path, caplog):
    for name in ("train/low/1", "train/turn on/2", "train/stray", "val/low/3"):
        tones.write(tmp_path / f"{name}.wav", "low")
    (tmp_path / "speakers.csv").write_text("name,age\nx,30\n")
    assert listed(tmp_path) == {"train/low/1.wav": "low", "train/turn on/2.wav": "turn on"}
    assert "Left out 1 recording(s) in no class folder" in caplog.text
    assert listed(tmp_path, "validation") == {"val/low/3.wav": "low"}
    assert len(listed(tmp_path, None, labelled=False)) == 4
    with pytest.raises(ConfigError, match=r"1\.wav has no text"):
        read_audio(tmp_path / "train" / "low")
    with pytest.raises(ConfigError, match="no table to take the column 'translation' from"):
        read_audio(tmp_path / "train", text_key="translation")


def test_librispeech_s_layout_is_read_by_split(tmp_path, caplog):
    train, dev = tmp_path / "train-clean-100/19/198", tmp_path / "dev-other/84/121"
    for path in (train / "19-198-0", train / "19-198-1", train / "19-198-2", dev / "84-121-0"):
        tones.write(path.with_suffix(".flac"), "low")
    (train / "19-198.trans.txt").write_bytes(b"19-198-0 IT'S  LOW\r\n\r\n19-198-1\tHIGH\r\n")
    (dev / "84-121.trans.txt").write_text("84-121-0 MIDDLE\n")
    (tmp_path / "SPEAKERS.TXT").write_text("; ID | SEX\n")
    assert list(listed(tmp_path).values()) == ["IT'S LOW", "HIGH"]
    assert "Left out 1 recording(s) with no line in a transcript" in caplog.text
    assert listed(tmp_path, "validation") == {"dev-other/84/121/84-121-0.flac": "MIDDLE"}
    assert list(listed(tmp_path / "dev-other").values()) == ["MIDDLE"]
    (dev / "84-121-0.flac").unlink()
    with pytest.raises(ConfigError, match="line 1: there is no recording '84-121-0'"):
        read_audio(tmp_path, "validation")
    (dev / "84-121.trans.txt").write_text("\n")
    with pytest.raises(ConfigError, match=r"84-121\.trans\.txt is empty"):
        read_audio(tmp_path, "validation")
