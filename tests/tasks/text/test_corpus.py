"""Tables as the text tasks' data: their columns are read, and their syntax never is."""

import json

import numpy as np
import pytest

from neurst_like import ConfigError
from neurst_like.tasks.text.masked_lm import MaskedLMTask
from neurst_like.tasks.text.transformer import Transformer
from neurst_like.tasks.text.translation import TranslationTask
from support.chat_models import write_records

ENGLISH, GERMAN = ["a dog", "", 'a "cat"'], ["ein Hund", "nichts", "eine Katze"]
RECORDS = [{"en": en, "de": de} for en, de in zip(ENGLISH, GERMAN, strict=True)]


def masked(path):
    return MaskedLMTask(path, Transformer(), validation_fraction=0, text="en")


def translation(path):
    return TranslationTask(path, "en", "de", Transformer(), validation_fraction=0)


def whole(source):
    return source.read(np.arange(len(source)))


@pytest.mark.parametrize(("make", "lines"), [(masked, "lines/a.en"), (translation, "lines")])
def test_records_give_what_the_same_lines_do(make, lines, tmp_path):
    (tmp_path / "lines").mkdir()
    (tmp_path / "lines/a.en").write_text("\n".join(ENGLISH))
    (tmp_path / "lines/a.de").write_text("\n".join(GERMAN))
    records = write_records(tmp_path / "a.jsonl", RECORDS)
    ours, plain = make(records), make(tmp_path / lines)
    np.testing.assert_equal(whole(ours.data("train")), whole(plain.data("train")))
    wanted = whole(plain.inputs(str(tmp_path / "lines/a.en")))
    np.testing.assert_equal(whole(ours.inputs(str(records))), wanted)


@pytest.mark.parametrize("make", [masked, translation])
def test_records_without_the_column_or_under_a_texts_name_are_refused(make, tmp_path):
    with pytest.raises(ConfigError, match=r"has no column 'en'.* has: body"):
        make(write_records(tmp_path / "a.jsonl", [{"body": "a dog"}])).data("train")
    write_records(tmp_path / "named/a.de", RECORDS)
    (tmp_path / "named/a.en").write_text("\n".join(map(json.dumps, RECORDS)), encoding="utf-16")
    with pytest.raises(ConfigError, match=r"a\.(de|en) holds JSON records.* name it \.jsonl"):
        make(tmp_path / "named").data("train")
    with pytest.raises(ConfigError, match=r"a\.en holds JSON records"):
        make(write_records(tmp_path / "b.jsonl", RECORDS)).inputs(str(tmp_path / "named/a.en"))


def test_text_may_be_translated_into_json(tmp_path):
    (tmp_path / "a.en").write_text("a dog")
    write_records(tmp_path / "a.de", [{"animal": "dog"}])
    assert whole(translation(tmp_path).read("train"))[1].tolist() == ['{"animal": "dog"}']
