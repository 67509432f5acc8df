import random
import sys
import unicodedata

import pytest
import tensorflow as tf

from neurst_like.tasks import unicode
from neurst_like.tasks.inference import traced

ALL = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]


def through(function, texts):
    found = traced(function, tf.TensorSpec([None], tf.string))(tf.constant(texts, tf.string))
    return [text.decode() for text in found.numpy()]


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_normal_forms_are_pythons(form):
    draw = random.Random(0)
    whole = [*filter(unicodedata.decomposition, ALL), *"가각힣"]
    apart = [unicodedata.normalize("NFD", character) for character in whole]
    marks = [*filter(unicodedata.combining, ALL), *"\u0301\u0302\u0323\u0328\u11a8\uff9e" * 200]
    mixed = [
        "".join(draw.choice(draw.choice([whole, apart, marks, marks, "aeo "])) for _ in range(6))
        for _ in range(5000)
    ]
    texts = ["", "a", "\u0301", "\ufeff\0", *whole, *apart, *mixed, ""]
    expected = [unicodedata.normalize(form, text) for text in texts]
    assert through(lambda x: unicode.normalized(x, form), texts) == expected


@pytest.mark.parametrize("texts", [[], [""], ["plain", ""]])
def test_a_batch_may_have_nothing_to_normalise(texts):
    assert through(lambda x: unicode.normalized(x, "NFC"), texts) == texts


def test_stripping_and_replacing_are_pythons():
    texts = [f"{character}a b{character * 2}" for character in ALL[:0x3100]]
    assert through(unicode.stripped, texts) == [text.strip() for text in texts]
    changes = {"ß": "ss", "a": ""}
    assert through(lambda x: unicode.replaced(x, changes), ["Maß", "", "a"]) == ["Mss", "", ""]


def test_text_that_is_not_utf8_is_refused():
    assert through(unicode.valid, ["é\ufffd", "\ufeffa"]) == ["é\ufffd", "\ufeffa"]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"as UTF-8.*\[1\]"):
        through(unicode.valid, [b"a", "é".encode("cp1252")])
