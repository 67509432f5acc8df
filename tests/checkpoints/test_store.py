import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from neurst_like import ConfigError
from neurst_like.checkpoints import format
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.store import Store
from support.commands import ROOT

ARRAYS = {
    "scalar": np.array(7),
    "half": np.arange(3).astype(ml_dtypes.bfloat16),
    "empty": np.zeros((0, 2)),
    "flags": np.array([True, False]),
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
}
SPLIT = np.arange(12.0).reshape(2, 3, 2)
SPLIT_ROWS = SPLIT.reshape(6, 2)
WITH_SPLIT = ARRAYS | {"split": SPLIT}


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


@pytest.mark.parametrize("name", ["manifest.json", "arrays-0.safetensors"])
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
    for path in store.folder.glob("*/arrays-0.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(ConfigError, match=r"No checkpoint .* is whole"):
        store.latest(pytest.fail)


def test_a_newer_format_is_refused_and_not_passed_over(store):
    (store.folder / "14/manifest.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(ConfigError, match=r"format 4.*Upgrade"):
        store.latest(pytest.fail)


def save_in_parts(store, step, writers):
    with store.committing(step) as aside:
        shares = [dict(list(ARRAYS.items())[writer::writers]) for writer in range(writers)]
        for writer, share in enumerate(shares):
            rows = range(writer, 6, writers)
            share[f"split@{writer}"] = format.Part("split", SPLIT.shape, rows, SPLIT_ROWS[rows])
        parts = [format.write_part(aside, writer, share) for writer, share in enumerate(shares)]
        format.write_manifest(aside, step, {}, parts)


@pytest.mark.parametrize("writers", [1, 3, 5])
def test_what_any_number_wrote_is_read_by_name(store, writers):
    save_in_parts(store, 15, writers)
    arrays = store.latest(pytest.fail).arrays
    assert arrays.keys() == WITH_SPLIT.keys()
    for name, array in WITH_SPLIT.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)
    (store.folder / f"15/arrays-{writers - 1}.safetensors").unlink()
    assert store.latest(lambda warning: None).step == 14


def test_an_array_from_two_writers_commits_nothing(store):
    with pytest.raises(ValueError, match="Two writers saved"), store.committing(15) as aside:
        parts = [format.write_part(aside, writer, ARRAYS) for writer in range(2)]
        format.write_manifest(aside, 15, {}, parts)
    assert sorted(path.name for path in store.folder.iterdir()) == ["10", "11", "12", "13", "14"]


def test_whoever_may_read_the_manifest_may_read_the_arrays(store):
    assert len({path.stat().st_mode for path in (store.folder / "14").iterdir()}) == 1


def test_a_checkpoint_is_never_in_memory_whole(store):
    megabytes = {str(index): np.ones(1 << 20, np.uint8) for index in range(16)}
    tracemalloc.start()
    try:
        store.save(Checkpoint(15, {}, megabytes))
        assert sum(array.size for array in store.latest(pytest.fail).arrays.values()) == 16 << 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_manuals_snippet_reads_a_checkpoint_without_this_package(store, tmp_path):
    save_in_parts(store, 1000, 2)
    shutil.copytree(store.folder, tmp_path / "run/checkpoints")
    page = (ROOT / "docs/reliability.md").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    barred = "import sys; sys.modules.update(neurst_like=None, keras=None, tensorflow=None)"
    shown = "print(sorted((name, array.tolist()) for name, array in arrays.items()))"
    command = [sys.executable, "-c", "\n".join([barred, snippet, shown])]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.strip() == str(sorted((name, a.tolist()) for name, a in WITH_SPLIT.items()))
