import numpy as np
import pytest
import tensorflow as tf

from neurst_like import Backend, Topology, TrainingError
from neurst_like.collectives import transport


class Doubling(Backend):
    """An adapter with only a sum, whose one peer always gives the same vector."""

    def __init__(self):
        self.lengths = []
        super().__init__(Topology(processes=2, replicas=2))

    def sum(self, vector):
        self.lengths.append(vector.shape[0])
        return 2 * vector


@pytest.mark.parametrize(("length", "pieces"), [(19, [19]), (20, [10, 10]), (35, [10, 10, 15])])
def test_a_huge_vector_is_summed_in_pieces(monkeypatch, length, pieces):
    monkeypatch.setattr(transport, "_PIECE_VALUES", 10)
    backend, vector = Doubling(), np.arange(length)
    np.testing.assert_array_equal(backend.sum_each([tf.constant(vector)])[0], 2 * vector)
    assert backend.lengths == sorted(set(pieces))  # Each length is traced once.
    assert backend.collective_counter() == 2 * len(pieces)


@pytest.mark.parametrize("length", [0, 5000, 300_000])
def test_a_graph_and_an_eager_call_cut_an_unknown_length_into_the_same_chunks(length):
    """Or else a rank that runs eagerly could not meet one that doesn't."""
    backend, vector = Doubling(), tf.range(length, dtype=tf.int64)
    eager = backend.transport.sum_any_length(vector)
    calls = backend.collective_counter()
    graph = tf.function(backend.transport.sum_any_length, autograph=False)(vector)
    np.testing.assert_array_equal([eager, graph], [2 * vector] * 2)
    assert backend.collective_counter() == 2 * calls


def test_an_engine_that_gathers_out_of_order_is_refused(monkeypatch):
    backend = Doubling()
    swapped = transport.to_bytes(tf.constant([1, 0], tf.int64))
    monkeypatch.setattr(backend.transport, "all_gather", lambda data, lengths: swapped)
    with pytest.raises(TrainingError, match=r"gathers from its ranks in the order \[1, 0\]"):
        backend.peers.require_rank_order()
