"""A run from someone else runs no code. The "code" here only makes an empty file."""

import shutil

import keras
import pytest

from neurst_like.private.deserialization import only_modelling_code
from support.commands import train

MARKING = "import gin\nopen('marker', 'w').close()\ngin.constant('A', 1)\n"
TASK = """
import gin, keras, numpy as np

@gin.configurable
def data(size=8):
    return np.ones((size, 2), "f"), np.full(size, size, "f")

@gin.configurable
def build():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
"""
CONFIG = """
import exp.task
Trainer.task = @SupervisedTask()
SupervisedTask.model_fn = @build
SupervisedTask.train = @data()
SupervisedTask.validation = @data()
SupervisedTask.loss = 'mse'
Trainer.global_batch_size = 8
Trainer.train_steps = 1
Trainer.jit_compile = False
later/data.size = 3
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working directory with a run, `exp`, that holds the module that it was trained with."""
    from neurst_like.cli.main import main

    folder = tmp_path_factory.mktemp("home")
    (folder / "exp").mkdir()
    (folder / "exp/task.py").write_text(TASK)
    (folder / "a.gin").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("NEURST_LIKE_CACHE", str(folder / "cache"))
        assert main(train("exp", gin_file="a.gin")) == 0
        yield folder


@pytest.fixture
def received(home, tmp_path, monkeypatch):
    """A copy of that run at delivery/run, which imports the user's own `task` and any others."""
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(home / "exp", tmp_path / "delivery/run")
    (run / "task.py").rename("task.py")
    config = (run / "config.gin").read_text().replace("import exp.task", "import task")

    def importing(*statements):
        (run / "config.gin").write_text("\n".join([*statements, config]))
        return run

    return importing


def test_a_run_imports_what_its_user_trained_it_with_and_nothing_added(home, cli):
    assert cli("evaluate", "--model_dir=exp").status == 0
    config = (home / "exp/config.gin").read_text()
    assert "later/data.size = 3" in config  # Gin's operative config would lose it.
    (home / "exp/extra.py").write_text(MARKING)
    (home / "exp/config.gin").write_text(f"import exp.extra\n{config}")
    done = cli("evaluate", "--model_dir=exp")
    (home / "exp/config.gin").write_text(config)
    assert (done.status, "import exp.extra" in done.err) == (2, True)
    assert not (home / "marker").exists()


@pytest.mark.parametrize(
    "command", [["evaluate"], ["predict", "--split=train"], ["export"], ["average", "--count=1"]]
)
@pytest.mark.parametrize(
    "statement",
    [
        "import delivery.run.extra",
        "from delivery.run import extra as other",
        "import delivery.beside",
        "include 'more.gin'",
        "import script",
        "import this",
        "import pytest",
    ],
)
def test_code_that_is_not_the_users_gin_module_is_refused(
    received, cli, tmp_path, command, statement
):
    run = received(statement)
    (run / "more.gin").write_text("import delivery.run.extra")
    for path in (run / "extra.py", run.parent / "beside.py"):
        path.write_text(MARKING)
    (tmp_path / "script.py").write_text("open('marker', 'w').close()")
    for named in ([], [f"--gin_file={run}/config.gin"]):
        done = cli(*command, f"--model_dir={run}", *named)
        assert (done.status, "--trust_run" in done.err) == (2, True)
    assert not (tmp_path / "marker").exists()


def test_a_run_that_is_not_on_record_may_use_the_projects_modules(received, cli, tmp_path):
    """So it is with one that was moved, trained on another machine, or by an earlier release."""
    done = cli("evaluate", f"--model_dir={received()}")
    assert done.status == 0, done.err
    assert f"Importing your {tmp_path}/task.py" in done.out


def test_the_flag_lets_a_run_import_its_own_code(received, cli, tmp_path):
    run = received("import delivery.run.extra")
    (run / "extra.py").write_text(MARKING)
    assert cli("evaluate", f"--model_dir={run}", "--trust_run").status == 0
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize("way", ["working directory", "PYTHONPATH", "package"])
def test_a_run_that_could_stand_in_for_a_library_is_refused(received, cli, monkeypatch, way):
    run = received()
    (run / ("__init__.py" if way == "package" else "h5py.py")).write_text(MARKING)
    if way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(run))
    else:
        monkeypatch.chdir(run.parent if way == "package" else run)
    done = cli("evaluate", f"--model_dir={run}")
    assert (done.status, "Python would import from" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("command", "link"),
    [("export", "export/assets"), ("export", "assets/a.txt"), ("average", "average.keras")],
)
def test_no_file_is_read_or_replaced_through_a_link(received, cli, tmp_path, command, link):
    run = received()
    (run / link).parent.mkdir(exist_ok=True)
    (run / link).symlink_to(tmp_path / "task.py")
    done = cli(command, f"--model_dir={run}")
    assert (done.status, "leads out of the run" in done.err) == (2, True)


def test_a_lambda_in_the_model_is_not_run_even_if_a_module_allows_that(received, cli, tmp_path):
    run = received()
    with (tmp_path / "task.py").open("a") as module:
        module.write("keras.config.enable_unsafe_deserialization()\n")
    model = keras.saving.load_model(run / "model.keras")
    marking = keras.layers.Lambda(lambda x: open("marker", "w").close() or x)
    keras.Sequential([keras.Input((2,)), *model.layers, marking]).save(run / "model.keras")
    (tmp_path / "marker").unlink()
    done = cli("evaluate", f"--model_dir={run}")
    assert done.status == 0, done.err  # The config's model took the weights.
    assert not (tmp_path / "marker").exists()


def test_a_saved_layer_may_call_only_keras_functions_on_tensors():
    def layer(module, name):
        config = keras.saving.serialize_keras_object(keras.layers.Lambda(keras.ops.sin))
        config["config"]["function"] |= {"module": module, "config": name, "registered_name": name}
        return keras.saving.deserialize_keras_object(config)

    keras_takes_it = keras.__version__.startswith("3.15.")  # Later ones refuse it before we do.
    refusal = r"plot_model\. Advice" if keras_takes_it else "plot_model` because it is not a model"
    with only_modelling_code("Advice."):
        assert layer("keras.ops", "sin").function is keras.ops.sin
        assert layer("builtins", "relu").function is keras.activations.relu
        with pytest.raises(ValueError, match=refusal):
            layer("keras.utils", "plot_model")
    if keras_takes_it:
        assert layer("keras.utils", "plot_model")
