import gzip

import numpy as np
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import (
    hold_out,
    mix,
    read_parallel_text,
    read_text,
    tokenize,
    train_vocabulary,
)

LINES = ["Grüße aus Köln", "", "a\ttab and\xa0space", "café"]
CLEAN = "\n".join(LINES) + "\n"
UNTIDY = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN[:-1],
    "blank lines after": CLEAN + "\n \n",
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("kind", UNTIDY)
def test_untidy_text_reads_like_clean_text(tmp_path, kind):
    untidy = read_text(write(tmp_path / "a", UNTIDY[kind]))
    assert everything(untidy).tolist() == LINES
    assert untidy.fingerprint() == read_text(write(tmp_path / "b", CLEAN)).fingerprint()


def test_only_a_line_end_ends_a_line(tmp_path):
    line = "a\x0bb\x0cc\x1cd\x85e\u2028f\rg"
    assert everything(read_text(write(tmp_path / "a", line + "\nh\n"))).tolist() == [line, "h"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(CLEAN.encode())[:-12], "cut off"),
        ("José\nPeña\n".encode() * 50 + "café\n".encode("cp1252"), "set `encoding`"),
        ("ok\n£5,1\n€6,2\n".encode("cp1252"), "line 2.*set `encoding`"),
        (CLEAN.encode("utf-16")[:-1], "utf-16"),
        ("a fine line\nb\0\n", "line 2 holds a NUL"),
        (gzip.compress(b"x" * 9_000_000), "line 1 is over the limit"),
        ("\n\n", "has no text"),
    ],
    ids=["cut off", "mixed", "too few letters to tell", "half a character", "nul", "long", "empty"],
)
def test_broken_text_is_refused(tmp_path, data, message):
    with pytest.raises(ConfigError, match=f"bad.txt.*{message}"):
        read_text(write(tmp_path / "bad.txt", data))


@pytest.mark.parametrize(
    ("codec", "line"),
    [
        ("iso8859-2", "Późną nocą żółw szedł przez łąkę do Gdańska"),
        ("cp1250", "Včera večer šťastný řidič přijel do Plzně"),
        ("cp1254", "Ağabeyim kışın İzmir'de çalışıyor"),  # noqa: RUF001
        ("cp1251", "привет мир"),
        ("shift_jis", "今日は天気がいいですね"),
    ],
)
def test_other_code_pages_are_read_as_they_were_written(tmp_path, codec, line):
    source = read_text(write(tmp_path / "a", f"{line}\n".encode(codec) * 5))
    assert everything(source).tolist() == [line] * 5
    assert "Guessed the code page" in source.summaries[0].warnings[0]


def test_an_encoding_can_be_stated(tmp_path):
    path = write(tmp_path / "a", "привет\n".encode("cp1251"))
    assert everything(read_text(path, encoding="cp1251")).tolist() == ["привет"]


def test_parallel_files_are_paired_by_line(tmp_path):
    for name, text in {"1.en": "a\nb\n", "1.de": "A\n\n", "2.en": "c\n", "2.de": "C\n\n"}.items():
        write(tmp_path / name, text)
    paths = tmp_path / "*.en", tmp_path / "*.de"
    source, target = read_parallel_text(*paths).read(np.array([2, 0, 1]))
    assert (source.tolist(), target.tolist()) == (["c", "a", "b"], ["C", "A", ""])
    assert everything(read_parallel_text(*paths, skip_empty=True))[0].tolist() == ["a", "c"]
    with pytest.raises(ConfigError, match=r"1\.en has 2 lines but .*2\.en has 1 lines"):
        read_parallel_text(tmp_path / "1.en", tmp_path / "2.en")


@pytest.fixture
def pairs(tmp_path):
    english = write(tmp_path / "en", "".join("the cat sat " * n + "\n" for n in range(1, 9)))
    return read_parallel_text(english, write(tmp_path / "de", "die Katze saß\n" * 8))


def test_a_vocabulary_is_the_same_each_time(pairs, tmp_path, monkeypatch):
    first = train_vocabulary(pairs, 50)
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / "elsewhere"))
    assert train_vocabulary([pairs], 50) == first
    with pytest.raises(ConfigError, match="raise the size"):
        train_vocabulary(pairs, 6)


def test_tokens_decode_to_the_text_and_lengths_follow_a_split(pairs):
    import sentencepiece

    vocabulary = train_vocabulary(pairs)
    model = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
    tokens = tokenize(pairs, vocabulary, max_length=40)
    assert model.decode(everything(tokens)[0].tolist()) == everything(pairs)[0].tolist()
    assert model.id_to_piece(4) == "<mask>"
    part, _ = hold_out(tokens, 0.5)
    counted = [np.count_nonzero(side, axis=1) for side in everything(part)]
    np.testing.assert_array_equal(part.lengths, np.max(counted, axis=0))
    assert tokens.read(np.array([1, 0]))[0].shape == (2, 7)


def test_mixed_tokens_are_padded_alike_and_keep_their_lengths(pairs):
    tokens = tokenize(pairs, train_vocabulary(pairs))
    mixed = mix(hold_out(tokens, 0.25), [1, 1])
    counted = [np.count_nonzero(side, axis=1) for side in everything(mixed)]
    np.testing.assert_array_equal(mixed.lengths, np.max(counted, axis=0))
    assert len(mixed) == 12


def test_long_examples_are_refused_cut_or_skipped(pairs):
    vocabulary = train_vocabulary(pairs)
    with pytest.raises(ConfigError, match=r"Example 3 .* 10 tokens"):
        tokenize(pairs, vocabulary, max_length=7)
    assert len(tokenize(pairs, vocabulary, max_length=7, too_long="skip")) == 2
    cut = tokenize(pairs, vocabulary, max_length=7, too_long="cut")
    assert (everything(cut)[0][-1, -1], cut.lengths.max()) == (3, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_may_come_late(tmp_path, encoding):
    text = read_text(write(tmp_path / "a", (("x" * 999 + "\n") * 2500 + "café").encode(encoding)))
    assert text.read(np.array([2500])).tolist() == ["café"]
    assert len(text.summaries[0].warnings) == (encoding == "cp1252")


def test_text_is_summed_up_with_its_blank_lines(tmp_path):
    [summary] = read_text(write(tmp_path / "a", "a\n\n\nb"), skip_empty=True).summaries
    assert summary.facts == ("2 lines", "1 file")
    assert summary.warnings == (f"Skipped 2 blank line(s), such as {tmp_path}/a, line 2.",)
