"""A mistake gives exit 2, and one message with the cause and the fix."""

import importlib.metadata
import subprocess
import sys

import pytest
from absl import flags

from neurst_like.cli.main import COMMANDS
from neurst_like.config import files
from support.commands import SMALL, train


def assert_refused(done, *phrases):
    assert done.status == 2
    assert done.err.count("error:") == 1
    assert "Traceback" not in done.err
    for phrase in phrases:
        assert phrase in done.err


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["train", "--replica=2"], "Did you mean '--replicas'?"),
        (["train", "--backend=horovd"], "Did you mean 'horovod'?"),
        (["train", "--replicas=two"], "--replicas=two"),
        (["train", "--replicas=2"], "Use --backend with one of horovod"),
        (["train"], "--gin_file=configs/digits.gin"),
        (["train", "--gin_file=configs/digit.gin"], "Did you mean 'configs/digits.gin'?"),
        (["train", f"--gin_file={SMALL}", "--gin_param=DATA=/a/b"], "text is in quotes"),
        (["train", "--trace=5"], "such as 10-15"),
        (["install", "horovd"], "horovod"),
    ],
)
def test_a_bad_command_line_makes_no_file(cli, tmp_path, monkeypatch, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    assert_refused(cli(*arguments), phrase)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("binding", "phrase"),
    [
        ("Trainer.train_step = 3", "Did you mean 'train_steps'?"),
        ("Traner.seed = 3", "Did you mean 'Trainer'?"),
        ("Trainer.optimizer = @keras.optimizers.Adan()", "Did you mean 'keras.optimizers.Adam"),
        ("keras.optimizers.Adam.lr = 0.1", "has no parameter 'lr'"),
        ("Trainer.micro_batch_size = 7", "Try micro_batch_size = 5"),
        ("import nowhere", "lie in the working directory"),
    ],
)
def test_a_bad_binding_is_named(cli, tmp_path, binding, phrase):
    assert_refused(cli(*train(tmp_path, binding)), phrase)


def test_missing_data_is_named(cli, tmp_path):
    done = cli(*train(tmp_path, "DATA = 'absent.csv'", gin_file="configs/digits.gin"))
    assert_refused(done, "absent.csv")


@pytest.mark.parametrize("text", ["{", '{"cluster": {"worker": ["a:1"]}}', '{"task": {}}'])
def test_a_malformed_tf_config_is_never_a_run_on_one_process(cli, tmp_path, monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert_refused(cli(*train(tmp_path, backend="multi_worker_mirrored")), "TF_CONFIG")


@pytest.mark.parametrize("engine", ["horovod", "byteps"])
@pytest.mark.parametrize("state", ["missing", "built for another TensorFlow"])
def test_an_engine_that_cannot_run_gives_the_command_that_mends_it(
    cli, tmp_path, monkeypatch, engine, state
):
    version = importlib.metadata.version

    def changed(name):
        if name.startswith(engine) and state == "missing":
            raise importlib.metadata.PackageNotFoundError(name)
        return "2.99.0" if name == "tensorflow" else version(name)

    monkeypatch.setattr(importlib.metadata, "version", changed)
    done = cli(*train(tmp_path, backend=engine, replicas=2))
    assert_refused(done, f"-m neurst_like install {engine}")


def test_help_imports_no_tensorflow():
    code = """if True:
        import sys
        from neurst_like.cli.main import COMMANDS, main
        assert [main([name, "--help"]) for name in COMMANDS] == [0] * len(COMMANDS)
        assert not {"tensorflow", "keras"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--gin_file" in done.stdout


DOUBLING = [f"M{i + 1} = [%M{i}, %M{i}]" for i in range(40)]


@pytest.mark.parametrize(
    ("lines", "phrase"),
    [
        (["A = %A", "Trainer.seed = %A"], "line 1: the macro %A is defined by itself (A -> A)"),
        (["A = [%B]", "B = {'a': %A}"], "is defined by itself"),
        (["M0 = 1", *DOUBLING], "10,000,000 values"),
        ([f"M{i + 1} = %M{i}" for i in range(2000)], "50 macros deep"),
        (["A = {[1]: 2}"], "a dict's key can't be a list"),
        (["A = " + "[" * 5000 + "]" * 5000], "nested"),
        (["A = '€'  # \u2019", "B = \u201cb\u201d"], "line 2: gin can't read the character U+201C"),
        (["A = 'a\u2019"], "U+2019 (right single quotation mark)"),
        (["Trainer.\u200bseed = 1"], "U+200B (zero width space)"),
        (["A =\xa01"], "U+00A0 (no-break space)"),
    ],
)
def test_a_config_that_gin_cannot_take_is_refused_before_any_job(cli, tmp_path, lines, phrase):
    (tmp_path / "a.gin").write_text("\n".join(lines), encoding="utf-8")
    assert_refused(cli(*train(tmp_path / "run", gin_file=tmp_path / "a.gin")), phrase)
    assert not (tmp_path / "run").exists()


def test_gin_files_have_limits(cli, tmp_path):
    for i in range(60):
        (tmp_path / f"{i}.gin").write_text(f"include '{i + 1}.gin'\n" * 2)
    (tmp_path / "60.gin").write_text("A = 1\n")
    with (tmp_path / "vast.gin").open("wb") as file:
        file.truncate(2 << 30)
    for name, phrase in {"0": "50 nested includes", "45": "1,000 gin", "vast": "4 MiB"}.items():
        assert_refused(cli(*train(tmp_path / "run", gin_file=tmp_path / f"{name}.gin")), phrase)


def test_absurd_sizes_are_refused_with_the_limit(cli, tmp_path):
    assert_refused(cli(*train(tmp_path, backend="mirrored", replicas=10_000)), "256 a host")
    assert_refused(cli(*train(tmp_path, f"Trainer.global_batch_size = {10**12}")), "16,777,216")


def test_a_macro_may_have_the_name_of_a_parameter():
    assert files.read([], ["seed = 3", "Trainer.seed = %seed"]).value("Trainer.seed") == 3


def numeric_flags():
    for name in COMMANDS:
        importlib.import_module(f"neurst_like.cli.commands.{name}").define(
            values := flags.FlagValues()
        )
        kinds = {flag: values[flag].flag_type() for flag in values}
        yield from ((name, flag) for flag, kind in kinds.items() if kind in ("int", "float"))


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "1" + "0" * 12])
def test_every_numeric_flag_refuses_an_absurd_value(cli, tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    for command, flag in numeric_flags():
        done = cli(command, f"--{flag}={value}")
        assert_refused(done, f"--{flag}")
        assert done.err.count("\n") == 1
