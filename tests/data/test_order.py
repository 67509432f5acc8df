import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.data.arrays import ArraySource
from neurst_like.data.batches import SourceBatches, in_order
from neurst_like.data.cut import Cut, share
from neurst_like.data.order import shuffled, step_keys
from neurst_like.data.prefetch import prefetched
from neurst_like.data.reading import stream
from neurst_like.data.reading.reader import Reader


class Ids(Reader):
    def __init__(self, size):
        super().__init__(None, wraps=False)
        self.examples, self.read = size, 0

    def _read(self, seed):
        for batch in in_order(ArraySource(np.arange(self.examples)), 5):
            self.read += len(batch)
            yield batch


def drawn(batches, steps, replicas):
    if isinstance(batches, stream.StreamBatches):
        return np.concatenate([piece for step in steps for piece in batches.pieces(step)])
    shares = [share(batches.count, replicas, replica) for replica in range(replicas)]
    return np.concatenate([b for step in steps for s in shares for b in batches.read(step, s)])


@given(st.integers(1, 60), st.integers(1, 40), st.integers(1, 9), st.integers(1, 7), st.booleans())
def test_each_example_comes_once_an_epoch_on_any_replica_count(size, rows, micro, replicas, piped):
    def batches():
        cut = Cut.of(rows, micro, None, replicas)
        if piped:
            return stream.StreamBatches(Ids(size), cut, 5, Alone())
        return SourceBatches(ArraySource(np.arange(size)), cut, 5)

    steps = range(batches().steps_in(3))
    ids = drawn(batches(), steps, replicas)
    assert len(ids) == len(steps) * rows
    assert (np.sort(ids[: 3 * size].reshape(3, size)) == np.arange(size)).all()
    assert (ids == drawn(batches(), steps, 1)).all()


@pytest.mark.parametrize("size", [65_537, 262_145, 1_048_576, 1_048_577])
def test_sizes_just_past_a_power_of_two_are_permuted_too(size):
    order = shuffled(np.arange(size), size, 1, 0)
    assert (np.bincount(order) == 1).all()
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.02
    assert (order[:50] != shuffled(np.arange(50), size, 1, 1)).any()


def test_a_late_step_of_a_vast_source_is_found_without_the_earlier_ones():
    assert len(set(shuffled(np.arange(10**12 - 99, 10**12), 10**12, 1, 10**6))) == 99


def test_the_order_that_saved_runs_rely_on_never_change():
    assert shuffled(np.arange(8), 8, 1, 0).tolist() == [3, 5, 2, 4, 1, 0, 6, 7]
    assert shuffled(np.arange(3), 2**21, 1, 0).tolist() == [1019941, 1047572, 1968299]


def test_each_seed_and_each_step_of_training_and_of_evaluation_has_a_key_of_its_own():
    keys = [
        step_keys(seed, np.arange(50), training) for seed in (0, 1) for training in (True, False)
    ]
    assert len(np.unique(np.concatenate(keys), axis=0)) == 200


def test_a_stream_resumes_by_reading_only_its_first_and_current_epochs(monkeypatch):
    monkeypatch.setattr(stream, "_WINDOW_EXAMPLES", 7)
    first = stream.StreamBatches(Ids(30), Cut((4, 4)), 1, Alone())
    expected = drawn(first, range(60), 1)
    assert (np.bincount(expected) == 16).all()
    ids = Ids(30)
    second = stream.StreamBatches(ids, Cut((4, 4)), 1, Alone())
    second.restore(58, first.state(58), Observer())
    assert (drawn(second, range(58, 60), 1) == expected[-16:]).all()
    assert ids.read == 2 * 30 + 14 * 5  # And a batch of each of the 14 between them.


def test_prefetching_raises_an_error_in_its_place():
    with prefetched(1 // n for n in (1, 1, 0)) as items:
        assert [next(items), next(items)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            next(items)
