"""Flags, shipped files and copies, which need no cluster."""

import sys
from pathlib import Path

import numpy as np
import pytest

from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.store import Store
from neurst_like.config import files
from neurst_like.errors import ConfigError
from neurst_like.launch.pools.project import Project
from neurst_like.launch.pools.spark import visible_gpus
from neurst_like.launch.pools.transfer import Receiver, Sender
from support.commands import train


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"launcher": "rey"}, "Did you mean 'ray'"),
        ({"min_replicas": 3}, "is above --replicas=2"),
        ({"min_replicas": 1, "backend": "mirrored"}, "runs in one process"),
        ({"launcher": "spark", "min_replicas": 1}, "--min_replicas needs --launcher=ray"),
        ({"launcher": "ray", "min_replicas": 3}, "is above --replicas=2"),
        ({"launcher": "ray", "min_replicas": 1, "backend": "mirrored"}, "runs on one node"),
        ({"launcher": "ray", "backend": "single"}, "can't run 2 replicas"),
        ({"launcher": "ray", "replicas": 0}, "0 is not an integer in the range"),
        ({"launcher": "ray", "hosts": 2}, "--hosts is for a cluster started by hand"),
        ({"launcher": "ray"}, "pip install ray"),
        ({"launcher": "spark"}, "pip install pyspark"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, tmp_path, monkeypatch, flags, message):
    for package in ("ray", "pyspark"):
        monkeypatch.setitem(sys.modules, package, None)
    done = cli(*train(tmp_path, **{"backend": "horovod", "replicas": 2} | flags))
    assert done.status == 2
    assert message in done.err


def test_help_shows_the_flags(cli):
    assert all(flag in cli("train", "--help").out for flag in ("--launcher", "--min_replicas"))


@pytest.mark.parametrize(
    ("addresses", "executors", "tasks"),
    [
        (["1"], None, "1"),
        (["1"], "4,6", "6"),
        (["0", "2"], "GPU-a,GPU-b,GPU-c", "GPU-a,GPU-c"),
        (["GPU-b"], "GPU-a,GPU-b", "GPU-b"),
        ([], "4,6", ""),
    ],
)
def test_sparks_gpu_addresses_are_indices_into_the_executors_gpus(addresses, executors, tasks):
    environment = {} if executors is None else {"CUDA_VISIBLE_DEVICES": executors}
    assert visible_gpus(addresses, environment) == tasks


@pytest.mark.parametrize("executors", ["4", ""])
def test_an_address_beyond_the_executors_gpus_is_an_error(executors):
    with pytest.raises(ConfigError, match=f"GPU 1, but .* CUDA_VISIBLE_DEVICES='{executors}'"):
        visible_gpus(["1"], {"CUDA_VISIBLE_DEVICES": executors})


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_project_is_its_gin_files_and_modules_and_no_data(tmp_path, monkeypatch):
    shipped = {
        "base/deep.gin": "import plain.model\n",
        "base/only_includes.gin": "include 'deep.gin'\n",
        "work/mine.gin": "include '../base/only_includes.gin'\n",
        "work/top.py": "",
        "work/package/__init__.py": "",
        "work/package/inner/part.py": "",
        "work/plain/model.py": "",
    }
    left = {"work/data/x.csv": "1", "work/.venv/lib/x.py": "", "work/neurst_like/__init__.py": ""}
    write(tmp_path, shipped | left)
    monkeypatch.chdir(tmp_path / "work")
    project = Project.of_config(files.read(["mine.gin"]))
    assert set(project.files) == {str(tmp_path / name) for name in shipped}
    assert project.unpack(tmp_path / "node") == ""

    (tmp_path / "work/top.py").write_text("# Another version.")
    there = Path(project.unpack(tmp_path / "node") + project.cwd)
    assert (there / "top.py").read_text() == ""
    assert (there / "data/x.csv").read_text() == "1"


class Wire(list):
    """Takes a channel's place, so that a test can read or drop the messages."""

    def send(self, event, **fields):
        self.append({"event": event, **fields})

    def drain(self):
        pass

    def deliver(self, receiver):
        while self:
            receiver.take(self.pop(0))


def save(folder, *steps, keep=2):
    for step in steps:
        Store(folder / "checkpoints", keep).save(Checkpoint(step, {}, {"w": np.full(9, step)}))


@pytest.fixture
def ends(tmp_path):
    node, driver = tmp_path / "node", tmp_path / "driver"
    driver.mkdir()
    return node, driver, Sender(node, "run"), Receiver(driver, keep=2)


def test_a_copy_follows_changes_removals_and_pruning(ends):
    node, driver, sender, receiver = ends
    wire = Wire()
    save(node, 1, 2)
    write(node, {"metrics.jsonl": "long", "best/1/x": "", ".lock": ""})
    assert sender.has_new_checkpoint()
    sender.send(wire)
    wire.deliver(receiver)
    assert not sender.has_new_checkpoint()
    assert (driver / "best/1/x").exists()

    save(node, 3)
    write(node, {"metrics.jsonl": "a"})
    (node / "best/1/x").unlink()
    sender.send(wire)
    assert not any("checkpoints/2" in message["name"] for message in wire[:-1])
    wire.deliver(receiver)
    assert Store(driver / "checkpoints").steps() == [2, 3]
    assert Store(driver / "checkpoints").latest(print).arrays["w"][0] == 3
    assert (driver / "metrics.jsonl").read_text() == "a"
    assert {path.name for path in driver.iterdir()} == {"checkpoints", "metrics.jsonl", "best"}
    assert not (driver / "best/1").exists()


def test_a_copy_that_is_cut_short_or_damaged_keeps_the_earlier_checkpoints(ends):
    node, driver, sender, receiver = ends
    save(driver, 1, 2)
    save(node, 3, 4)
    wire = Wire()
    sender.send(wire)
    Wire(wire[:-1]).deliver(receiver)
    assert Store(driver / "checkpoints").steps() == [1, 2]

    damaged = [
        m for m in wire if not ("checkpoints/4/arrays" in m.get("name", "") and m["payload"])
    ]
    Wire(damaged).deliver(Receiver(driver, keep=2))
    assert Store(driver / "checkpoints").steps() == [2, 3]


def test_what_a_utf_16_file_or_a_flag_includes_is_shipped_too(tmp_path, monkeypatch):
    write(tmp_path, {"base.gin": "", "extra.gin": ""})
    (tmp_path / "mine.gin").write_text("include 'base.gin'\n", encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    project = Project.of_config(files.read(["mine.gin"], ["include 'extra.gin'"]))
    assert {Path(name).stem for name in project.files} == {"base", "extra", "mine"}
