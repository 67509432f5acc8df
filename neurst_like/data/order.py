"""The order of examples and the randomness of micro-batches, as pure functions of the seed.

The arithmetic is written out, not taken from a random number library, because a run must resume
in the same order under every later NumPy. `tf.random.experimental.index_shuffle` would not do
either: for some sizes it is not a permutation.
"""

import functools
from typing import Any

import numpy as np

_SORTED_UP_TO = 1 << 20
_FEISTEL_ROUNDS = 6
_DRAWS = 1 << 30
_MASK = 2**64 - 1


def scramble(*words: int | np.ndarray) -> np.ndarray:
    """Hashes integers, or arrays of them that broadcast, to uint64 with SplitMix64's finaliser."""
    state: Any = 0  # A Python integer until an array comes, since NumPy is slow on single values.
    for word in words:
        bits = word.astype(np.uint64) if isinstance(word, np.ndarray) else int(word)
        state = (state + (bits + 0x9E3779B97F4A7C15 & _MASK)) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return np.array(state, np.uint64, ndmin=1, copy=None)


def step_keys(seed: int, steps: np.ndarray, training: bool = True) -> np.ndarray:
    """Two 31-bit words for each step or evaluated batch, from which it draws all it needs."""
    bits = scramble(seed, -1 if training else -2, steps[0] if len(steps) == 1 else steps)
    halves = np.stack([bits >> np.uint64(32), bits], axis=-1)
    return (halves & np.uint64(0x7FFFFFFF)).astype(np.int64)


def shuffled(positions: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """The examples at `positions` of the permutation of `range(size)` fixed by (seed, epoch)."""
    if size <= _SORTED_UP_TO:
        return _sorted_by_hash(size, seed, epoch)[positions]
    # Too large to hold: encrypt each position, and again while it falls outside the range.
    values = _feistel(positions.astype(np.uint64), size, seed, epoch)
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], size, seed, epoch)
    return values.astype(np.int64)


def stream_indices(start: int, stop: int, size: int, seed: int) -> np.ndarray:
    """The examples at positions `start` to `stop` of an endless stream of shuffled epochs."""
    pieces = [
        shuffled(
            np.arange(max(start - epoch * size, 0), min(stop - epoch * size, size)),
            size,
            seed,
            epoch,
        )
        for epoch in range(start // size, (stop - 1) // size + 1)
    ]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def with_draws(indices: np.ndarray, size: int, seed: int, epochs: int | np.ndarray) -> np.ndarray:
    """What a `Source` that draws is asked for: `indices`, plus a multiple of `size` by epoch."""
    return indices + size * (1 + scramble(seed, -3, epochs) % _DRAWS).astype(np.int64)


@functools.lru_cache(maxsize=4)
def _sorted_by_hash(size: int, seed: int, epoch: int) -> np.ndarray:
    # The hash is one-to-one in its last word, so there are no ties for the sort to break.
    return np.argsort(scramble(seed, epoch, np.arange(size)))


def _feistel(values: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    left, right = values >> half, values & mask
    for key in scramble(seed, epoch, np.arange(_FEISTEL_ROUNDS)):
        left, right = right, left ^ (scramble(right ^ key) & mask)
    return (left << half) | right
