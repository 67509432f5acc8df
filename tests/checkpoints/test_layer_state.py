"""Vocabularies and statistics are in use wherever weights are loaded."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers

from neurst_like import ConfigError, GradAccumModel, WarmStart
from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import layer_state
from neurst_like.training import trained
from support.state_cases import QUIET, SAMPLES, X, Y, adapted, trainer


def first():
    return adapted(SAMPLES[0], offset=False)


def second():
    return adapted(SAMPLES[1], offset=False)


def unadapted():
    return adapted(None, offset=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, trainer(first).train(folder).model(X)


@pytest.mark.parametrize("sample", [SAMPLES[1], None], ids=["adapted anew", "not adapted"])
def test_a_resume_goes_on_with_the_checkpoints_state(tmp_path, sample):
    trainer(lambda: adapted(SAMPLES[0]), steps=2).train(tmp_path)
    resumed = trainer(lambda: adapted(sample)).train(tmp_path)
    unbroken = trainer(lambda: adapted(SAMPLES[0])).train()
    assert resumed.metrics == unbroken.metrics
    np.testing.assert_array_equal(resumed.model(X), unbroken.model(X))


def test_fit_goes_on_with_the_backups_state(tmp_path):
    def fit(sample, epochs, folder):
        model = GradAccumModel(adapted(sample))
        model.compile("sgd", "mse", jit_compile=False)
        backup = keras.callbacks.BackupAndRestore(tmp_path / folder, delete_checkpoint=False)
        model.fit(X, Y, 8, epochs=epochs, callbacks=[backup], **QUIET)
        return model(X)

    fit(SAMPLES[0], 1, "broken")
    np.testing.assert_array_equal(fit(SAMPLES[1], 2, "broken"), fit(SAMPLES[0], 2, "unbroken"))


@pytest.mark.parametrize(("source", "build"), [("", unadapted), ("checkpoints/4", second)])
def test_a_warm_start_computes_what_its_source_does(run, source, build):
    result = trainer(build, 1, 0.0, warm_start=WarmStart(str(run[0] / source))).train()
    assert result.metrics["loss"] == pytest.approx(np.mean((run[1] - Y) ** 2), rel=1e-5)


@pytest.mark.parametrize(
    ("sample", "rows", "exclude"),
    [(SAMPLES[1], 5, "ids/state|table"), (np.float32([[7, 30], [8, 31]]), 3, None)],
    ids=["left out", "with a table of another size"],
)
def test_a_warm_start_can_keep_the_new_vocabulary(run, sample, rows, exclude):
    model = adapted(sample, rows, offset=False)
    vocabulary = model.get_layer("ids").get_vocabulary()
    WarmStart(str(run[0]), exclude=exclude).load(model, Observer())
    assert model.get_layer("ids").get_vocabulary() == vocabulary


@pytest.mark.parametrize("source", ["", "checkpoints/4", "unopenable"])
def test_a_command_opens_a_run_with_its_state(run, source, monkeypatch):
    if source == "unopenable":

        def fail(path):
            raise ConfigError("Keras can't open it.")

        monkeypatch.setattr(trained, "open_model", fail)
    build = first if source == "unopenable" else second

    def with_other_ids():  # Keras keeps the bins in the file's config, which it alone can read.
        model = build()
        model.get_layer("ids").adapt(SAMPLES[1][:, 0].astype("int64"))
        return model

    weights = run[0] / source.replace("unopenable", "")
    _, learner = trained.opened(trainer(with_other_ids), run[0], weights, Alone(), Observer())
    np.testing.assert_allclose(learner.model(X), run[1], atol=1e-6)


def test_a_file_that_lacks_its_vocabulary_takes_the_configs(run, tmp_path):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(run[0] / "model.keras") as whole, zipfile.ZipFile(path, "w") as cut:
        for name in whole.namelist():
            if not name.startswith("assets/"):
                cut.writestr(name, whole.read(name))
    _, learner = trained.opened(trainer(first), run[0], path, Alone(), Observer())
    np.testing.assert_allclose(learner.model(X), run[1], atol=1e-6)


def vectorizer(texts, **options):
    layer = layers.TextVectorization(**options)
    layer.adapt(texts)
    return keras.Sequential([keras.Input((1,), dtype="string"), layer])


def test_a_vocabulary_moves_with_its_idf_weights():
    source = vectorizer(["a b", "a c", "a b"], output_mode="tf_idf")
    model = vectorizer(["c b", "c a", "c"], output_mode="tf_idf")
    layer_state.load(model, layer_state.saved(source), "the source")
    text = keras.ops.convert_to_tensor([["a c c"]])
    np.testing.assert_array_equal(model(text), source(text))


def test_a_vocabulary_that_kerass_files_would_garble_is_refused():
    options = {"standardize": None, "split": None}
    source, model = vectorizer(["a\nb", "c"], **options), vectorizer(["c", "d"], **options)
    layer_state.load(source, layer_state.saved(source), "itself")
    with pytest.raises(ConfigError, match="a token holds a line break"):
        layer_state.load(model, layer_state.saved(source), "the source")
