"""Arrays that are split by rows: any replicas read what any wrote, and only their own rows."""

import itertools
import tracemalloc

import numpy as np
import pytest

from neurst_like.checkpoints import format
from neurst_like.step.sharding.rows import common, places
from support.checkpoint_cases import SHA256
from support.groups import TWO_KINDS, groups, outcome


def written(folder, array, owned):
    matrix = array.reshape(-1, array.shape[-1])
    parts = [{f"a@{rows}": format.Part("a", array.shape, rows, matrix[rows])} for rows in owned]
    entries = [format.write_part(folder, writer, part) for writer, part in enumerate(parts)]
    format.write_manifest(folder, 1, {}, entries)
    return format.read(folder)


def test_common_rows_and_their_places():
    ranges = list(itertools.starmap(range, itertools.product((0, 1, 5), (0, 6, 19), (1, 2, 3, 4))))
    for first, second in itertools.product(ranges, ranges):
        both = common(first, second)
        assert list(both) == sorted({*first} & {*second})
        assert first[places(both, first)] == second[places(both, second)] == both


@pytest.mark.parametrize(
    "owned", [[range(30)], [range(7), range(7, 30)], [range(r, 30, 4) for r in range(4)]]
)
def test_any_rows_are_read_from_any_parts(tmp_path, owned):
    array = np.arange(90, dtype=np.float32).reshape(5, 6, 3)
    saved = written(tmp_path, array, owned)
    np.testing.assert_array_equal(saved.arrays["a"], array, strict=True)
    for wanted in (range(0), range(4, 9), range(1, 30, 3), range(2, 30, 4), range(29, 30)):
        np.testing.assert_array_equal(saved.stored["a"].rows(wanted), array.reshape(30, 3)[wanted])


def test_some_rows_are_read_without_holding_the_others(tmp_path):
    stored = written(tmp_path, np.ones((1 << 16, 256), np.float32), [range(1 << 16)]).stored["a"]
    tracemalloc.start()
    try:
        assert stored.rows(range(3, 1 << 16, 64)).sum() == 1 << 18
        assert tracemalloc.get_traced_memory()[1] < 20 << 20  # Of 64 MB.
    finally:
        tracemalloc.stop()


@groups(2)
def test_any_layout_reads_any_other_with_or_without_a_shared_folder(backend, replicas):
    ranks = outcome(backend, replicas, "split_arrays")
    assert {found["hash"] for rank in ranks for found in rank.values()} == {SHA256}
    for name, found in ranks[0].items():
        writers = 1 if name.startswith("whole") else len(ranks)
        files = [*(f"arrays-{writer}.safetensors" for writer in range(writers)), "manifest.json"]
        assert found["files"] == [f"{top}/1/{f}" for top in ("best", "checkpoints") for f in files]
        assert found["best"] == SHA256


@groups(2, only=TWO_KINDS)
def test_a_shard_that_is_not_finite_stops_all_ranks_and_commits_nothing(backend, replicas):
    ranks = outcome(backend, replicas, "one_shard_is_not_finite")
    assert all("embeddings is not finite" in message for message, _ in ranks)
    assert ranks[0][1] == []
