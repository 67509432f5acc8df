import keras
import numpy as np
import pytest
import sacrebleu
import sentencepiece
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.readers import read_text, tokenize, train_vocabulary
from neurst_like.tasks.inference import TEXT, traced
from neurst_like.tasks.text.beam_search import beam_search
from neurst_like.tasks.text.bleu import bleu
from neurst_like.tasks.text.decoding import CachedDecoder
from neurst_like.tasks.text.masked_lm import MaskedLMTask
from neurst_like.tasks.text.tokenizer import END, MASK, START, Tokenizer, with_end_marks
from neurst_like.tasks.text.transformer import Transformer, translation_model
from neurst_like.tasks.text.translation import TranslationTask
from neurst_like.tasks.text.windows import states_of

UNTIDY = [
    "ein großer Hund läuft.",
    "",
    "  a\tbig\u00a0dog   runs ",
    "la\u0308uft \uff42all \ufb01 \u200bred\u2026",
    "猫猫 a🙂🙂b ?",
    "balllll aaaaa <mask> <s> \u2581a",
    "a big red dog runs " * 9,
    "\x85\uff76\uff9e \uff41\u0308 \ufb01\u0301 e\u0302\u0323 \u1112\u1161\u11ab a\x01\u0308\x85",
    "\u4f60\u597d\uff0cm\u00b2\u2026 \u0e19\u0e49\u0e33 \u0645\u06cc\u200c\u0631\u0648\u0645",
]


def plain_search(forward, source, limit, beams):
    """Beam search for one sentence, which runs the whole model on each whole prefix."""
    alive, best = [(0.0, [])], (-np.inf, [])
    for length in range(1, limit + 1):
        prefixes = np.array([[START, *tokens] for _, tokens in alive], np.int32)
        steps = forward(np.tile(source, (len(alive), 1)), prefixes).numpy()
        words = [END] if length == limit else [END, *range(MASK + 1, steps.shape[1])]
        ways = [(t + steps[i, w], [*s, w]) for i, (t, s) in enumerate(alive) for w in words]
        ways.sort(reverse=True)
        best = max([best, *((t / length, s) for t, s in ways[:beams] if s[-1] == END)])
        alive = [way for way in ways if way[1][-1] != END][:beams]
        if not alive or alive[0][0] / length <= best[0]:
            break
    return best


def test_cached_and_batched_beam_search_finds_what_a_plain_one_does():
    model = translation_model(Transformer(2, 8, 2, 16), vocabulary_size=10, max_length=12)
    rng = np.random.default_rng(3)
    for weight in model.trainable_weights:
        weight.assign(weight + rng.normal(0, 0.4, weight.shape))
    spec = tf.TensorSpec([None, None], tf.int32)

    @tf.function(input_signature=[spec, spec], autograph=False)
    def forward(source, target):
        return tf.nn.log_softmax(model({"source": source, "target": target})[:, -1])

    sources = [np.append(rng.integers(5, 10, i % 6), END).astype(np.int32) for i in range(12)]
    limits = np.arange(1, 13, dtype=np.int32)
    batch = keras.utils.pad_sequences(sources, padding="post")
    search = tf.function(
        lambda source, limits: beam_search(CachedDecoder(model), source, limits, 3, 1.0),
        input_signature=[spec, tf.TensorSpec([None], tf.int32)],
        autograph=False,
    )
    found = search(batch, limits)
    expected = [plain_search(forward, *one, 3) for one in zip(sources, limits, strict=True)]
    tokens = [np.trim_zeros(row).tolist() for row in found.tokens.numpy()]
    assert tokens == [best[1] for best in expected]
    np.testing.assert_allclose(found.scores, [best[0] for best in expected], atol=1e-4)
    assert len(set(map(len, tokens))) > 2


@pytest.mark.parametrize("keep_characters", [False, True])
@pytest.mark.parametrize("known", [1, len(UNTIDY)], ids=["few characters", "all characters"])
def test_tensorflow_ops_encode_and_decode_as_sentencepiece_does(tmp_path, keep_characters, known):
    (tmp_path / "untidy.txt").write_text("\n".join(UNTIDY), encoding="utf-8")
    text = read_text(tmp_path / "untidy.txt")
    model = train_vocabulary(text.subset(np.arange(known)), 120, keep_characters=keep_characters)
    pieces, ids = Tokenizer(model), tokenize(text, model).read(np.arange(len(UNTIDY)))
    encode = traced(lambda x: with_end_marks(pieces.encode(x).ids.to_tensor()), TEXT)
    np.testing.assert_array_equal(encode(UNTIDY), ids)
    np.testing.assert_array_equal(encode([""]), [[END]])
    library = sentencepiece.SentencePieceProcessor(model_proto=model)
    decoded = [line.decode() for line in pieces.decode(ids).numpy()]
    assert decoded == [line.strip() for line in library.decode(ids.tolist())]
    assert (decoded[-1] == UNTIDY[-1]) == (keep_characters and known > 1)


def test_a_mask_is_one_token_and_takes_the_space_before_it(configured):
    lines = tf.constant(["a dog a.", "<mask> dog <mask>."])
    whole, masked = configured("translation").pieces.encode(lines, masks=True).ids.numpy()
    np.testing.assert_array_equal(masked, np.where(whole == whole[0], MASK, whole))


@pytest.mark.parametrize("max_length", [2, 3, 8, 9])
def test_each_token_of_a_long_line_is_encoded_with_context_on_both_sides(max_length):
    def encode(ids):
        """Each token, its place in its window, and the window's length."""
        assert ids.shape[1] <= max_length
        lengths = tf.math.count_nonzero(ids, 1, keepdims=True, dtype=tf.int32)
        return tf.stack([ids, tf.range(ids.shape[1]) + 0 * ids, lengths + 0 * ids], -1)

    lines = [list(range(10, 10 + length)) for length in range(30)]
    states = states_of(encode, tf.ragged.constant(lines), max_length).numpy()
    for line, (tokens, places, lengths) in zip(lines, map(np.transpose, states), strict=True):
        assert tokens.tolist() == [*line, END]
        before, margin = np.arange(len(line) + 1), (max_length - 1) // 4
        assert (places >= np.minimum(before, margin)).all()
        assert (lengths - 1 - places >= np.minimum(before[::-1], margin)).all()


def test_a_long_line_is_filled_in_whole_and_keeps_its_unknown_characters(configured):
    task, line = configured("masked_lm"), "a big 猫🙂 runs. " * 30
    found = task.predict(task.build_model(), np.array([f"{line}<mask>", "a dog"], object))
    assert found["text"][0].startswith(line.strip())
    assert len(found["text"][0]) > len(line.strip())
    assert "<mask>" not in found["text"][0]
    assert found["text"][1] == "a dog"


def test_masked_accuracy_counts_every_token_once_whatever_the_padding(configured):
    task = configured("masked_lm")
    metrics = task.metrics()
    for width, guess in ((2, 7), (40, 8)):
        weight = tf.one_hot([0, 1], width)
        logits = tf.one_hot(tf.fill((2, width), guess), 9)
        task.update_metrics(metrics, tf.fill((2, width), 7), logits, weight)
    assert float(metrics[0].result()) == 0.5


@pytest.mark.parametrize(
    ("reference", "translation", "tokenizer"),
    [
        ("我们今天下午去Google公园散步", "我们今天上午去Google公园散步", "zh"),
        ("今日の午後は公園を散歩します", "今日の午前は公園を散歩します", "char"),
        ("วันนี้เราไปเดินเล่นที่สวน", "วันนี้เขาไปเดินเล่นที่สวน", "char"),
        ("we go for a walk in the park today", "we go for a walk in the park now", "13a"),
    ],
)
def test_bleu_splits_words_as_the_target_language_needs(reference, translation, tokenizer):
    references, translations = ([line, line, "", "北京 OK"] for line in (reference, translation))
    expected = sacrebleu.corpus_bleu(translations, [references], tokenize=tokenizer).score
    assert 60 < bleu(translations, references) == expected < 100


def test_a_perfect_translation_into_chinese_scores_100(tmp_path):
    for name in ("train", "val"):
        (tmp_path / f"{name}.src").write_text("hello, how are you?\n")
        (tmp_path / f"{name}.tgt").write_text("你好\uff0c最近怎么样\uff1f\n", encoding="utf-8")
    task = TranslationTask(tmp_path, "src", "tgt", Transformer())
    (perfect,) = task.pieces.decode(task.data("validation").read(np.arange(1))[1]).numpy()
    score = task.score("validation", {"translation": [perfect.decode()]})
    assert score == {"bleu": pytest.approx(100)}


@pytest.mark.parametrize("kind", ["masked_lm", "translation"])
def test_files_that_are_named_as_held_out_are_not_trained_on(tmp_path, kind):
    for stem in ("corpus", "val", "test"):
        for language in ("en", "de"):
            (tmp_path / f"{stem}.{language}").write_text(f"{stem}\n" * 40)
    if kind == "masked_lm":
        task = MaskedLMTask(tmp_path, Transformer())
    else:
        task = TranslationTask(tmp_path, "en", "de", Transformer())
    for split, stem in (("train", "corpus"), ("validation", "val"), ("test", "test")):
        text = task.text(split)
        assert set(np.ravel(text.read(np.arange(len(text))))) == {stem}


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_rows_of_padding_add_nothing_and_stay_finite(configured, policy):
    task = configured("translation")
    keras.config.set_dtype_policy(policy)
    try:
        model = task.build_model()
    finally:
        keras.config.set_dtype_policy("float32")

    def scored(batch):
        x, y, weight = task.prepare(tuple(map(tf.constant, batch)), None, training=False)
        with tf.GradientTape() as tape:
            logits = model(x)
            loss, total = task.loss(y, logits, weight)
        assert logits.dtype == tf.float32
        gradient = tape.gradient(loss, model.get_layer("embedding").embeddings)
        return np.hstack([loss, total, np.ravel(tf.convert_to_tensor(gradient))])

    batch = task.data("train").read(np.arange(3))
    padded = tuple(np.pad(side, [(0, 2), (0, 3)]) for side in batch)
    np.testing.assert_allclose(scored(padded), scored(batch), rtol=0.01, atol=0.02, equal_nan=False)


def test_masking_follows_berts_rule_and_spares_padding_and_end_marks(configured):
    task = configured("masked_lm", "MaskedLMTask.max_length = 24")
    batch = tf.constant(np.tile([*range(5, 25), END, 0, 0], (1000, 1)), tf.int32)
    for training, shares in ((True, (0.8, 0.1)), (False, (1, 0))):
        x, y, weight = map(np.array, task.prepare(batch, keras.random.SeedGenerator(0), training))
        chosen = weight > 0
        np.testing.assert_array_equal(y, batch)
        np.testing.assert_array_equal(x[~chosen], y[~chosen])
        assert not chosen[:, 20:].any()
        assert chosen[:, :20].mean() == pytest.approx(0.2, abs=0.01)
        found = np.mean(x[chosen] == MASK), np.mean(x[chosen] == y[chosen])
        assert found == pytest.approx(shares, abs=0.03)


def test_a_lines_masks_follow_neither_the_padding_nor_the_lines_after_it(configured):
    task, lines = configured("masked_lm"), tf.fill((40, 9), 7)
    alone, _, _ = task.prepare(lines, keras.random.SeedGenerator(0), True)
    among, _, _ = task.prepare(tf.pad(lines, [(0, 5), (0, 6)]), keras.random.SeedGenerator(0), True)
    np.testing.assert_array_equal(among[:40, :9], alone)


def test_bleu_is_cased_and_against_the_held_out_lines_themselves(configured, tmp_path):
    task = configured("translation", "TranslationTask.validation_fraction = 0.2")
    for path in (tmp_path / "translation").glob("val.*"):
        path.unlink()
    targets = task.data("validation").read(np.arange(12))[1]
    perfect = [line.decode() for line in task.pieces.decode(targets).numpy()]
    assert task.score("validation", {"translation": perfect})["bleu"] == pytest.approx(100)
    assert task.score("validation", {"translation": [x.lower() for x in perfect]})["bleu"] < 90


def test_long_lines_are_left_out_of_training_but_cut_elsewhere_with_a_warning(configured, caplog):
    task = configured("translation", "TranslationTask.max_length = 5")
    assert 0 < len(task.data("train")) < 60
    assert (len(task.data("validation")), task.data("validation").lengths.max()) == (5, 5)
    assert "are left out" in caplog.text
    assert "are cut" in caplog.text


@pytest.mark.parametrize("name", ["translation", "masked_lm"])
def test_a_split_marks_the_rows_whose_input_is_cut(configured, tmp_path, name):
    task, long = configured(name), "a dog runs " * 20
    for path in (tmp_path / name).glob("val.*"):
        path.unlink()
    (tmp_path / name / "val.en").write_text(f"a dog\n{long}\na ball\n")
    if name == "translation":
        (tmp_path / name / "val.de").write_text(f"{long}\nein Hund\nein Ball\n")
    assert task.data("validation").places()["cut"].tolist() == [False, True, False]


def test_a_file_without_its_translation_is_refused(configured, tmp_path):
    task = configured("translation")
    (tmp_path / "translation" / "val.de.gz").unlink()
    with pytest.raises(ConfigError, match=r"val\.en has no file in the other language"):
        task.data("validation")
