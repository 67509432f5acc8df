import json

import ml_dtypes
import numpy as np
import pytest

from neurst_like import ConfigError
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.store import Store

ARRAYS = {
    "scalar": np.array(7),
    "half": np.arange(3).astype(ml_dtypes.bfloat16),
    "empty": np.zeros((0, 2)),
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "checkpoints")
    for step in range(8, 15):
        store.save(Checkpoint(step, {"best": float("inf")}, ARRAYS))
    return store


def test_the_newest_five_are_kept_and_read_back_whole(store):
    assert sorted(path.name for path in store.folder.iterdir()) == ["10", "11", "12", "13", "14"]
    found = store.latest(pytest.fail)
    assert (found.step, found.facts) == (14, {"best": float("inf")})
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found.arrays[name], array, strict=True)


@pytest.mark.parametrize("name", ["manifest.json", "arrays.bin"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(
            path.read_bytes().replace(b"14", b"15").replace(b"\7", b"\6")
        ),
        lambda path: path.write_bytes(b"\xff" * 40),
    ],
    ids=["missing", "empty", "cut", "altered", "garbage"],
)
def test_damage_gets_a_warning_and_the_last_whole_one(store, name, damage):
    damage(store.folder / "14" / name)
    warnings = []
    assert store.latest(warnings.append).step == 13
    assert "checkpoint 14 is damaged" in warnings[0]
    store.go_on_from(13)
    assert store.steps() == [10, 11, 12, 13]
    assert (store.folder / "14.damaged-1").is_dir()


def test_no_whole_checkpoint_is_a_refusal(store):
    for path in store.folder.glob("*/arrays.bin"):
        path.write_bytes(b"")
    with pytest.raises(ConfigError, match=r"No checkpoint .* is whole"):
        store.latest(pytest.fail)


def test_a_newer_format_is_refused_and_not_passed_over(store):
    (store.folder / "14/manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ConfigError, match=r"format 2.*Upgrade"):
        store.latest(pytest.fail)
