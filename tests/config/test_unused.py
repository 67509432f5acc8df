"""A binding that can't have the effect that it was meant to is an error, and not a warning."""

import gin
import pytest

from neurst_like.config import files, load, unused
from neurst_like.errors import ConfigError
from support.commands import SMALL

DIGITS = "configs/digits.gin"
SGD = "Trainer.optimizer = @keras.optimizers.SGD()"


@pytest.fixture(autouse=True)
def _cleared():
    yield
    gin.clear_config()


def check(gin_files, *params):
    load.load(config := files.read(list(map(str, gin_files)), params))
    unused.require_effect(config)


@pytest.mark.parametrize(
    ("gin_file", "binding", "phrase"),
    [
        (SMALL, "keras.optimizers.SGD.learning_rate = 1.0", "not use @keras.optimizers.SGD"),
        (SMALL, "LoRA.rank = 4", "does not use @LoRA"),
        (SMALL, "DATA = 'mine.csv'", "does not use %DATA"),
        (DIGITS, "data = 'mine.csv'", "Did you mean 'DATA'?"),
        (DIGITS, "valdation/digits_data.path = 'a.csv'", "Did you mean 'validation'?"),
    ],
)
def test_a_binding_that_nothing_can_read_is_refused(gin_file, binding, phrase):
    with pytest.raises(ConfigError, match=f"has no effect.*{phrase}"):
        check([gin_file], binding)


def test_what_a_file_has_replaced_cannot_be_set_later(tmp_path):
    (mine := tmp_path / "mine.gin").write_text(f"include '{SMALL}'\n{SGD}\n")
    check([mine])
    with pytest.raises(ConfigError, match="does not use @CosineDecay"):
        check([mine], "CosineDecay.warmup_target = 0.1")


def test_overridden_shared_and_the_users_own_bindings_pass(tmp_path):
    (shared := tmp_path / "shared.gin").write_text("keras.optimizers.Lion.beta_1 = 0.5\n")
    check([shared, SMALL], SGD, "Fault.step = 3", "MINE = 1", "mine/small_data.size = 9")


def test_the_last_binding_wins_however_it_is_spelt():
    check([SMALL], "Adam.beta_1 = 0.1", "keras.optimizers.Adam.beta_1 = 0.2", "Adam.beta_1 = 0.3")
    assert gin.query_parameter("Adam.beta_1") == 0.3


@pytest.mark.parametrize("path", sorted(files.BUNDLED.glob("*.gin")), ids=lambda path: path.name)
def test_a_users_copy_of_a_bundled_config_passes(tmp_path, path):
    (copy := tmp_path / "mine.gin").write_text(path.read_text())
    required = [b.key for b in files.read([str(copy)]).in_force() if "REQUIRED" in repr(b.value)]
    if path.name != "one_cycle.gin":
        check([copy], *(f"{key} = 'x'" for key in required))


def test_a_parameter_that_its_caller_sets_is_refused():
    load.load(config := files.read([DIGITS], ["digits_model.units = 4"]))
    unused.require_not_overruled(config)  # It has not been called yet.
    gin.get_configurable("digits_model")(units=8)
    with pytest.raises(ConfigError, match="sets that parameter itself"):
        unused.require_not_overruled(config)
