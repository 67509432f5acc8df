"""An export's tokenizer, held to the `tokenizers` library."""

import json
import random

import pytest
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.tasks.inference import TEXT, traced
from neurst_like.tasks.pretrained.huggingface.byte_pairs import BytePairs
from support.chat_models import AWKWARD, LLAMA_3_WORDS, byte_pairs


@pytest.mark.parametrize("words", [None, LLAMA_3_WORDS], ids=["smollm2", "llama3"])
def test_it_gives_the_librarys_ids_and_texts(words):
    library, rng = byte_pairs(words), random.Random(0)
    texts = AWKWARD + ["".join(rng.choices("".join(AWKWARD), k=30)) for _ in range(200)]
    ours = BytePairs(json.loads(library.to_str()), most_tokens=99)
    encode = traced(ours.encode, TEXT)
    wanted = [tokens.ids for tokens in library.encode_batch(texts)]
    assert encode(texts).to_list() == wanted
    assert encode([""]).to_list() == [[]]
    assert encode(["a " * 5000]).to_list()[0][:99] == library.encode("a " * 5000).ids[:99]

    ids = [rng.choices(range(library.get_vocab_size() + 9), k=count % 9) for count in range(200)]
    found = [text.decode() for text in ours.decode(tf.ragged.constant(ids)).numpy()]
    assert found == library.decode_batch(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "change", [{"normalizer": {"type": "Lowercase"}}, {"pre_tokenizer": {"type": "Metaspace"}}]
)
def test_a_tokenizer_of_another_kind_is_refused(change):
    with pytest.raises(ConfigError, match="A SavedModel can't hold this backbone's tokenizer"):
        BytePairs(json.loads(byte_pairs().to_str()) | change, 9)
