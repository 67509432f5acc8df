import itertools
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.data.buckets import TokenBatches
from neurst_like.readers import read_audio
from neurst_like.tasks.speech import ctc
from neurst_like.tasks.speech.augment import SpecAugment
from neurst_like.tasks.speech.features import LogMel
from neurst_like.training.monitors import sign
from support import tones
from support.commands import result, train
from support.task_data import small_run


def collapsed(path):
    return [label for label, _ in itertools.groupby(path) if label]


def test_the_ctc_loss_is_that_of_all_alignments_and_rows_of_padding_have_none():
    logits = tf.constant(np.random.default_rng(0).normal(size=(4, 4, 3)), tf.float32)
    labels, positions = np.array([[1, 1], [2, 0], [0, 0], [0, 0]], np.int32), [4, 3, 0, 2]
    expected = 0
    for row in range(2):
        odds, length = tf.nn.softmax(logits[row]).numpy(), positions[row]
        paths = itertools.product(range(3), repeat=length)
        right = [path for path in paths if collapsed(path) == np.trim_zeros(labels[row]).tolist()]
        expected -= np.log(sum(odds[range(length), path].prod() for path in right))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss, weight = ctc.summed_loss(tf.constant(labels), logits, tf.constant(positions))
    assert (float(loss), float(weight)) == (pytest.approx(expected, rel=1e-5), 3)
    assert tape.gradient(loss, logits).numpy().any(axis=2).sum(axis=1).tolist() == [4, 3, 0, 0]
    assert ctc.positions_needed(labels).tolist() == [3, 1, 0, 0]


def test_the_best_path_drops_repeats_and_padding_but_keeps_a_label_after_a_blank():
    ids = ctc.best_path(tf.one_hot([[1, 1, 0, 1, 2, 2], [2, 0, 0, 1, 1, 2]], 3), [6, 3])
    assert [row[row > 0].tolist() for row in ids.numpy()] == [[1, 1, 2], [2]]


def test_error_rates_are_all_edits_over_all_units_and_lower_is_better():
    rates = ctc.error_rates(["a b c", "über x", ""], ["a c", "uber x", "y z"])
    assert rates == {"wer": (1 + 1 + 2) / 6, "cer": (2 + 1 + 3) / 12}
    assert ctc.error_rates([""], ["a b"]) == {"wer": 1, "cer": 1}
    assert [sign("KeepBest", name, "auto") for name in ("val_wer", "val_cer")] == [-1, -1]


def test_a_tone_lights_its_mel_band_at_its_time_whatever_the_loudness():
    samples, log_mel = tf.constant(tones.spoken("low high", 16000), tf.float32), LogMel(16000, 40)
    features = log_mel(samples).numpy()
    assert features.shape == (24, 40)
    centres = np.linspace(*np.log1p(np.array([20, 8000]) / 700), 42)[1:-1]
    for hertz, frames in ((300, range(12)), (2000, range(12, 24))):
        band = np.abs(centres - np.log1p(hertz / 700)).argmin()
        assert features[:, band].argmax() == frames[5]
    np.testing.assert_allclose(log_mel(samples / 100), features, atol=0.01)
    assert np.abs(log_mel(tf.zeros(1000))).max() < 1e-3


def test_an_export_gets_the_features_of_training_at_any_rate(tmp_path):
    rng, log_mel = np.random.default_rng(0), LogMel(16000, 40)
    for i, (rate, text) in enumerate([(16000, "low"), (44100, "high low"), (8000, "middle low")]):
        samples = tones.spoken(text, rate)[:, None]
        soundfile.write(
            tmp_path / f"{i}.wav", samples + rng.normal(0, 0.01, (len(samples), 2)), rate
        )
    wanted = log_mel.of_source(read_audio(tmp_path, None, labelled=False)).read(np.arange(3))
    files = tf.constant([path.read_bytes() for path in sorted(tmp_path.iterdir())])
    found = log_mel.of_wav_files(files, 1.0)
    assert found["frames"].numpy().tolist() == wanted["frames"].tolist() == [12, 24, 24]
    np.testing.assert_array_equal(found["features"][0], wanted["features"][0])
    # To the last place of a float16, since here the resampling runs eagerly.
    np.testing.assert_allclose(found["features"], wanted["features"], rtol=2**-10, atol=1e-5)
    by_soxr = read_audio(tmp_path, None, labelled=False).read(np.arange(3))[0]
    for row in (1, 2):
        assert np.abs(found["features"][row] - log_mel(by_soxr[row])).mean() < 0.02
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"last at most 0\.2 s"):
        log_mel.of_wav_files(files, 0.2)
    flac = tones.write(tmp_path / "a.flac", "low").read_bytes()
    with pytest.raises(tf.errors.InvalidArgumentError, match="reads only 16-bit PCM WAV"):
        log_mel.of_wav_files(tf.constant([flac]), 1.0)


def test_spec_augment_follows_the_seed_and_masks_whole_runs_within_each_recording():
    frames = np.tile(np.int32([40, 20]), 100)

    def masked(seed):
        augment, generator = SpecAugment(1, 0.25, 1, 0.1), keras.random.SeedGenerator(seed)
        return augment(tf.ones((200, 40, 12)), frames, generator).numpy() == 0

    found = masked(1)
    assert (found == masked(1)).all()
    assert (found != masked(2)).any()
    bands, times = found.all(axis=1), found.all(axis=2)
    assert (found == bands[:, None] | times[:, :, None]).all()
    assert set(bands.sum(axis=1)) == {0, 1, 2, 3}
    assert (set(times[::2].sum(axis=1)), set(times[1::2].sum(axis=1))) == ({*range(5)}, {0, 1, 2})
    assert not times[1::2, 20:].any()


@pytest.mark.parametrize("name", ["speech", "speech_translation"])
def test_a_length_bucket_s_padding_changes_no_loss(configured, name):
    task = configured(name)
    model, data = task.build_model(), task.data("validation")
    for weight in model.trainable_weights:  # With biases of zero, padding would stay zero.
        weight.assign(weight + np.random.default_rng(0).normal(0, 0.3, weight.shape))

    def loss(batch):
        x, y, weight = task.prepare(tf.nest.map_structure(tf.constant, batch), None, False)
        return np.array(task.loss(y, model(x), weight))

    padded = TokenBatches(data, tokens=400, count=1, buckets=1, seed=0).sample()
    assert len(padded["frames"]) > len(data) and len(set(data.lengths)) > 1
    alone = sum(loss(data.read(np.array([row]))) for row in range(len(data)))
    np.testing.assert_allclose(loss(padded), alone, rtol=1e-4)


def test_a_translation_s_padding_is_dropped_up_to_the_longest_of_all(configured):
    task = configured("speech_translation")
    data = task.data("train")
    longest = data.read(np.arange(len(data)))["target"].shape[1]
    padded = TokenBatches(data, tokens=400, count=1, buckets=1, seed=0).sample()
    batch = tf.nest.map_structure(tf.constant, padded)
    _, target, weight = task.prepare(batch, keras.random.SeedGenerator(0), True)
    assert target.shape[1] == longest < padded["target"].shape[1]
    assert np.sum(weight) == np.count_nonzero(padded["target"])


def test_text_that_is_too_long_for_its_recording_is_named_and_has_no_loss(
    configured, tmp_path, caplog
):
    task = configured("speech")
    (tmp_path / "speech/val.csv").write_text("path,text\nval/0.wav,low\nshort.wav,low low low\n")
    tones.write(tmp_path / "speech/short.wav", "low")
    targets = task.data("validation").read(np.arange(2))["target"]
    assert np.count_nonzero(targets, axis=1).tolist() == [1, 0]
    assert "1 of the validation set's 2 recordings, such as short.wav, are too short" in caplog.text


def test_the_vocabulary_needs_no_decoding_and_a_held_out_set_keeps_its_references(
    configured, tmp_path
):
    task = configured("speech", "SpeechTask.validation_fraction = 0.3")
    (tmp_path / "speech/val.csv").unlink()
    ids = task.data("validation").read(np.arange(9))["target"]
    texts = [text.decode() for text in task.pieces.decode(ids).numpy()]
    assert task.score("validation", {"text": texts}) == {"wer": 0, "cer": 0}

    (tmp_path / "speech/train/3.wav").write_bytes(b"")
    later = configured("speech", "SpeechTask.validation_fraction = 0.3")
    assert later.assets() == task.assets()
    with pytest.raises(ConfigError, match=r"train/3\.wav is empty"):
        later.data("train")


def test_recordings_whose_only_text_is_their_one_folders_name_are_refused(configured, tmp_path):
    for number in range(30):
        tones.write(tmp_path / "corpus" / "clips" / f"{number}.wav", "low")
    with pytest.raises(ConfigError, match="has the text 'clips'"):
        configured("speech", f"DATA = '{tmp_path}/corpus'").data("train")


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("SpeechTask.translate = 'de'", "set SpeechTask.text_key"),
        ("SpeechTask.sample_rate = 16", "Give it in Hz"),
        ("SpeechTask.augment = @SpecAugment", "with the brackets"),
        ("SpeechEncoder.subsampling = 6", "Give one of"),
        ("SpecAugment.time_share = 20", "from 0 to below 1"),
        ("SpeechTask.max_length = 3", r"The text of train/\d+\.wav has more tokens"),
        ("SpeechTask.max_seconds = 0.2", r"\.wav lasts 0\.\d+ s, over the limit"),
    ],
)
def test_a_bad_setting_is_refused_with_its_mend(configured, binding, message):
    with pytest.raises(ConfigError, match=message):
        configured("speech", binding).data("train")


@pytest.mark.cluster
def test_recognition_learns_and_starts_a_translator_whose_export_takes_files(cli, tmp_path):
    data = tmp_path / "speech"
    bindings = [*small_run("speech", tmp_path), "STEPS = 150", "RATE = 0.01"]
    bindings += ["Transformer.width = 32", "Transformer.dropout = 0.0"]
    tones.write_tables(data, {"train": 200, "val": 30}, np.random.default_rng(0))
    done = cli(*train(tmp_path / "asr", *bindings, gin_file="configs/speech.gin"))
    assert (done.status, done.err) == (0, "")
    assert result(tmp_path / "asr")["metrics"]["wer"] < 0.1

    run, encoder = tmp_path / "st", f"ENCODER = '{tmp_path}/asr'"
    done = cli(*train(run, *bindings, encoder, gin_file="configs/speech_translation.gin"))
    assert (done.status, done.err) == (0, "")
    assert "loaded: encoder_subsampling_0/kernel" in done.out and "not found" not in done.out
    assert result(run)["metrics"]["bleu"] > 60

    new = tones.write(tmp_path / "new.wav", "high low", 44100)
    given = [f"--input={new}", f"--output={tmp_path}/new.jsonl"]
    assert cli("predict", f"--model_dir={run}", *given).status == 0
    predicted = json.loads((tmp_path / "new.jsonl").read_text())
    assert (predicted["file"], predicted["translation"]) == ("new.wav", "höher tief")
    for name in ("asr", "st"):
        assert (done := cli("export", f"--model_dir={tmp_path / name}")).status == 0, done.err
    code = """if True:
        import json, sys
        sys.modules["neurst_like"] = sys.modules["soundfile"] = None
        import tensorflow as tf
        audio = tf.io.read_file("new.wav")[None]
        asr, st = (tf.saved_model.load(f"{name}/export") for name in ("asr", "st"))
        found = asr.serve(audio)["text"], st.serve(audio)["translation"]
        print(json.dumps([texts.numpy()[0].decode() for texts in found]))
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["high low", "höher tief"]
