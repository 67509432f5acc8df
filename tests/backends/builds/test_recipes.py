"""Edits, the cache's key and place, and the package's own interface."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from neurst_like.backends import builds
from neurst_like.backends.builds import cache, environment
from neurst_like.backends.builds.byteps_recipe import BYTEPS
from neurst_like.backends.builds.recipe import NATIVE, Edit
from neurst_like.errors import ConfigError, TrainingError

EDIT = Edit("a.cc", "old", "new", "It is out of date.")


def key(**changes):
    return environment.wanted_build(dataclasses.replace(BYTEPS, **changes)).digest


def test_an_edit_replaces_as_many_matches_as_it_expects(tmp_path):
    (tmp_path / "a.cc").write_text("old and old")
    dataclasses.replace(EDIT, count=2).apply(tmp_path)
    assert (tmp_path / "a.cc").read_text() == "new and new"


@pytest.mark.parametrize("text", [None, "something else", "old and old"])
def test_an_edit_that_no_longer_applies_is_an_error(tmp_path, text):
    if text is not None:
        (tmp_path / "a.cc").write_text(text)
    with pytest.raises(TrainingError, match=r"a\.cc no longer applies.*It is out of date"):
        EDIT.apply(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"sha256": "0" * 64},
        {"edits": BYTEPS.edits[1:]},
        {"commands": BYTEPS.commands[1:]},
        {"environment": {}},
        {"tools": ()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_key_follows_the_recipe(change):
    assert key(**change) != key()


def test_the_key_follows_the_content_of_our_sources_and_not_their_place(tmp_path):
    copy = tmp_path / "copy.cc"
    copy.write_bytes((NATIVE / "worker.cc").read_bytes())
    files = {**BYTEPS.files, "host/worker.cc": copy}
    assert key(files=files) == key()
    copy.write_text("// changed")
    assert key(files=files) != key()


@pytest.mark.parametrize(
    "source", ["importlib.metadata.version", "sysconfig.get_config_var", "platform.machine"]
)
def test_the_key_follows_tensorflow_the_abi_and_the_machine(monkeypatch, source):
    before = key()
    monkeypatch.setattr(source, lambda *_: "other")
    assert key() != before


def test_rewording_a_reason_forces_no_build():
    reworded = tuple(dataclasses.replace(edit, reason="Because.") for edit in BYTEPS.edits)
    assert key(edits=reworded) == key()


def test_the_cache_is_placed_by_our_variable_then_xdg_then_home(monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_CACHE", "/ours")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/home/user")
    assert cache.cache_root() == Path("/ours")
    monkeypatch.delenv("NEURST_LIKE_CACHE")
    assert cache.cache_root() == Path("/xdg/neurst-like")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.cache_root() == Path("/home/user/.cache/neurst-like")


def test_a_misspelt_engine_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'horovod'"):
        builds.install("horvod", check=lambda: None, say=print)


def test_asking_about_an_engine_imports_no_tensorflow():
    script = (
        "import sys; from neurst_like.backends import builds; "
        "[builds.problem(engine) for engine in builds.ENGINES]; print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
