import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from neurst_like import Source
from neurst_like.data.buckets import TokenBatches, bucket_lengths

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=40).map(np.array)


class Repeats(Source):
    """Example i is the id i + 1, repeated."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def read(self, indices):
        lengths = self.lengths[indices]
        return (np.arange(lengths.max()) < lengths[:, None]) * (indices[:, None] + 1)


@given(LENGTHS, st.integers(12, 50), st.integers(1, 4))
def test_each_example_comes_whole_once_an_epoch_within_the_budget(lengths, tokens, buckets):
    batches = TokenBatches(Repeats(lengths), tokens, 1, buckets, seed=1)
    steps = batches.steps_in(1)
    for epoch in (0, 10**6):
        read = [batches.read(epoch * steps + step, [0])[0] for step in range(steps)]
        assert max(batch.size for batch in read) <= tokens
        assert len({batch.shape for batch in read}) <= buckets
        ids = np.concatenate([batch.ravel() for batch in read])
        assert np.bincount(ids)[1:].tolist() == lengths.tolist()
    assert batches.examples(steps, 3 * steps) == 2 * len(lengths)


@given(LENGTHS)
def test_no_other_three_lengths_leave_less_padding(lengths):
    def padded(edges):
        return np.array(edges)[np.searchsorted(edges, lengths)].sum()

    others = [(*pair, 12) for pair in itertools.combinations(range(1, 12), 2)]
    assert padded(bucket_lengths(lengths, 3)) <= min(map(padded, others))
