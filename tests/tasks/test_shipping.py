"""From a config to a model that needs neither the data nor this package."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf

from neurst_like.tasks.digits import digits_data
from neurst_like.tasks.inference import Vocabulary, traced
from support import tones
from support.pictures import picture, turned
from support.shipping import assert_same_outputs, exported, predicted, trained
from support.task_data import NAMES, small_run

QUICK = ("masked_lm",)  # Tables and images have quick tests of their exports elsewhere.

# Each of these writes awkward input into a folder. It returns the path to give `predict`, and the
# same examples as an export takes them.


def images(folder):
    files = {
        "0 sideways.jpg": picture("JPEG", size=(90, 61), exif=turned(6)),
        "1 mirrored.png": picture("PNG", "RGBA", exif=turned(7, "<")),
        "2 tiny.png": picture("PNG", "1", size=(3, 5)),
        "3 deep.png": picture("PNG", "I;16"),
        "4 misnamed.jpg": picture("WEBP", "RGBA"),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder, tf.constant(list(files.values()))


def lines(folder):
    texts = ["a big <mask> runs.", "", "\xa0red \t \uff42all?", "la\u0308uft \u732b\U0001f642"]
    texts += ["a big dog runs. " * 20 + "<mask>"]
    (folder / "new.txt").write_text("\r\n".join(texts), encoding="utf-8-sig")
    return folder / "new.txt", tf.constant(texts)


def table(folder, **columns):
    with (folder / "new.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return folder / "new.csv"


def rows(folder):
    coded = ["season", "yr", "mnth", "hr", "holiday", "weekday", "workingday", "weathersit"]
    spellings = dict.fromkeys(coded, ("1", "\xa02 ", "1.0", "\uff12", "\xb9", "", "unseen"))
    temperatures = ["0.5", "", "1e-2", "-3", "7", "0", "0.25"]
    numbers = tf.constant([float(cell or "nan") for cell in temperatures])
    raw = {name: tf.constant(cells) for name, cells in spellings.items()} | {"temp": numbers}
    return table(folder, temp=temperatures, **spellings), raw


def recordings(folder):
    noise = np.random.default_rng(0).normal
    for i, (rate, channels) in enumerate([(16000, 1), (44100, 2), (8000, 1), (22050, 3)]):
        samples = tones.spoken(" ".join(["low", "high"] * (i + 1)), rate)[:, np.newaxis]
        soundfile.write(
            folder / f"{i}.wav", samples + noise(0, 0.01, (len(samples), channels)), rate
        )
    return folder, tf.constant([path.read_bytes() for path in sorted(folder.iterdir())])


def users(folder):
    names = ["u3", "new", "\xa0u4 ", "U5", "Jose\u0301", "Jos\xe9"]
    return table(folder, user=names), tf.constant(names)


def arrays(folder, x):
    np.save(folder / "new.npy", np.asfortranarray(x.astype(">f8")))
    return folder / "new.npy", tf.constant(x, tf.float32)


NEW_INPUT = {
    "recommender": users,
    "translation": lines,
    "masked_lm": lines,
    "bike_sharing": rows,
    "speech": recordings,
    "speech_translation": recordings,
    "digits": lambda folder: arrays(folder, digits_data()[0][:3]),
    "gan": lambda folder: arrays(folder, np.eye(3, 26)),
}


def new_input(name, folder):
    folder.mkdir()
    return NEW_INPUT.get(name, images)(folder)


def modules_in(config):
    if isinstance(config, dict):
        yield from [config["module"]] if "module" in config else []
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from modules_in(item)


@pytest.fixture
def untraced():
    """Tracing takes most of the time, and other tests trace the same parts."""
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_and_its_assets_predict_without_the_data(name, configured, tmp_path):
    task = configured(name)
    model = task.build_model()
    batch = tf.nest.map_structure(tf.constant, task.data("validation").read(np.arange(3)))
    x, y, weight = task.prepare(batch, keras.random.SeedGenerator(0), training=True)
    output = model(x)
    assert np.isfinite(task.loss(y, output, weight)).all()

    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        modules = set(modules_in(json.loads(archive.read("config.json"))))
    assert {module.partition(".")[0] for module in modules} == {"keras"}
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    tf.nest.map_structure(np.testing.assert_array_equal, loaded(x), output)

    shutil.rmtree(tmp_path / name)
    path, _ = new_input(name, tmp_path / "new")
    later = configured(name)
    later.use_assets(task.assets())
    assert later.assets() == task.assets()
    assert [w.shape for w in later.build_model().weights] == [w.shape for w in model.weights]
    source = later.inputs(str(path))
    columns = later.predict(loaded, source.read(np.arange(len(source))))
    assert {len(column) for column in columns.values()} == {len(source)}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.cluster] * (name not in QUICK))
        for name in (*NAMES, "digits", "gan")
    ],
)
def test_an_export_gives_what_predict_does_on_awkward_input(name, cli, tmp_path, monkeypatch):
    """The pretrained tasks' turn is in pretrained/test_commands.py."""
    monkeypatch.chdir(tmp_path)
    bindings = [*small_run(name, Path()), "STEPS = 4"] if name in NAMES else []
    if name == "speech_translation":
        bindings += ["Trainer.warm_start = None", "Trainer.freeze_variables = None"]
    if name == "recommender":
        with Path(name, "clicks.csv").open("a", encoding="utf-8") as file:
            file.write("Jos\xe9,i1\nJos\xe9,i2\n")
    run = trained(cli, name, *bindings, "Trainer.train_steps = 4", "Trainer.jit_compile = False")
    shutil.rmtree(name, ignore_errors=True)

    path, raw = new_input(name, Path("new"))
    columns, model = predicted(cli, run, f"--input={path}"), exported(cli, run)
    assert_same_outputs(model.serve(raw), columns)
    if name == "translation":
        assert columns["cut"] == [False] * 4 + [True]
    if name == "masked_lm":
        assert columns["text"][-1].startswith("a big dog runs. " * 19)
    if name in ("translation", "masked_lm"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="takes text as UTF-8"):
            model.serve(tf.constant(["l\xe4uft".encode("cp1252")]))


def test_looking_strings_up_needs_no_state_that_a_saved_model_would_lose(tmp_path):
    module = tf.Module()
    module.find = traced(
        lambda x: Vocabulary(["b", "ä", "c"]).find(x), tf.TensorSpec([None], tf.string)
    )
    tf.saved_model.save(module, str(tmp_path))
    found = tf.saved_model.load(str(tmp_path)).find(tf.constant(["c", "", "ä", "b", "d"]))
    assert found.numpy().tolist() == [2, -1, 1, 0, -1]
