"""The format of the ranks' own messages."""

import collections
import dataclasses
import json
import pickle
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import neurst_like
from neurst_like.cluster.topology import Topology
from neurst_like.collectives import plain
from neurst_like.collectives.peers import CollectiveKind

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Foreign:
    value: int


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1 << 70, -0.0, float("inf"), float("nan"), 0.1, "é\n\ud800", b"\0\n", b""],
        {(1, "a"): {2}, 3: frozenset({4}), "list": ["list", ()]},
        collections.OrderedDict(b=1, a=Pair(np.float32(0.1), np.int64(3))),
        (Path("/a b"), range(1, 9, 2), np.dtype("float16"), CollectiveKind.FIT, np.float64(2)),
        Topology(addresses=("a:1", "b:2")),
        [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 3), np.int8), np.array(True), b"after"],
        [np.array([[b"a", "b"]], object), np.array(["ab", "é"]), np.array([b"x"]), np.str_("")],
        [np.ones(3, ml_dtypes.bfloat16), np.array(["2020-01-02"], "datetime64[s]")],
        [tf.constant([1, 2], tf.int64), tf.constant(["a"]), tf.constant(1.5)],
    ],
    ids=range(9),
)
def test_a_plain_value_comes_back_with_its_types(value):
    assert repr(plain.loads(plain.dumps(value))) == repr(value)


def test_an_array_that_came_can_be_written_to():
    assert plain.loads(plain.dumps(np.ones(2))).flags.writeable


@pytest.mark.parametrize("value", [print, Foreign(1), [object()], np.zeros(1, "i4,f4")])
def test_any_other_value_is_refused_by_its_sender(value):
    with pytest.raises(TypeError, match="not a plain value"):
        plain.dumps(value)


@pytest.mark.parametrize(
    "form",
    [
        ["dataclass", f"{__name__}:Foreign", 1],
        ["namedtuple", "pathlib:Path"],
        ["enum", "colorsys:Anything", "A"],
        ["array", "O", [1]],
    ],
)
def test_a_reader_makes_no_other_object_and_imports_nothing(form, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with pytest.raises(ValueError, match="A rank sent"):
        plain.loads(json.dumps(form).encode() + b"\n")
    assert "colorsys" not in sys.modules


def test_a_pickle_is_not_read():
    with pytest.raises(UnicodeDecodeError):
        plain.loads(pickle.dumps([1]))


def test_the_package_leaves_the_pickling_calls_to_its_users():
    """Its own values go through `backend.peers`."""
    package = Path(neurst_like.__file__).parent
    call = re.compile(r"backend(\(\))?\.(all_gather|broadcast)_object")
    # A pattern's ** does not follow the links to backends/ and tasks/.
    paths = [path for top in package.glob("*/") for path in top.rglob("*.py")]
    assert package / "backends/horovod.py" in paths
    assert [path for path in paths if call.search(path.read_text())] == []
