"""Batches of sequences under a token budget, in a few fixed shapes."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import optree

from neurst_like.api.source import Batch, Source
from neurst_like.data.batches import Batches, first_examples
from neurst_like.data.cut import Cutting
from neurst_like.data.order import shuffled
from neurst_like.errors import ConfigError

_MOST_CANDIDATES = 256


def bucket_lengths(lengths: np.ndarray, buckets: int) -> np.ndarray:
    """The lengths to pad to, at most `buckets` of them, that leave the least padding."""
    ordered = np.sort(np.maximum(lengths, 1))
    edges = np.unique(ordered)
    edges = edges[::-1][:: -(-len(edges) // _MOST_CANDIDATES)][::-1]
    up_to = np.searchsorted(ordered, edges, "right")
    # For each edge, the cheapest way found so far to cover all up to it: its tokens and edges.
    best = [(int(edge * count), [edge]) for edge, count in zip(edges, up_to, strict=True)]
    for _ in range(min(buckets, len(edges)) - 1):
        best = [
            min(
                [best[i]]
                + [
                    (best[j][0] + edge * (up_to[i] - up_to[j]), [*best[j][1], edge])
                    for j in range(i)
                ]
            )
            for i, edge in enumerate(edges)
        ]
    return np.array(best[-1][1])


class TokenBatches(Batches):
    """Each micro-batch comes from one bucket of lengths, and has at most `tokens` with padding.

    An epoch shuffles each bucket, cuts it into micro-batches, and shuffles those. A bucket's last
    one is filled up with rows of padding, so every example comes once an epoch.
    """

    varying_axes = (0, 1)

    def __init__(self, source: object, tokens: int, count: int, buckets: int, seed: int) -> None:
        if not isinstance(source, Source) or source.lengths is None:
            raise ConfigError(
                "micro_batch_tokens needs sequences: a Source with `lengths`, such as "
                "`tokenize` gives. For other data, set it to None."
            )
        self.count = count
        self.source = self._source = source
        self._tokens = tokens
        self._seed = seed
        self._lengths = bucket_lengths(source.lengths, buckets)
        if self._lengths[-1] > tokens:
            raise ConfigError(
                f"The longest example has {self._lengths[-1]} tokens, over micro_batch_tokens = "
                f"{tokens}. Raise that, or lower the longest length that the task takes."
            )
        owners = np.searchsorted(self._lengths, source.lengths)
        self._members = [np.flatnonzero(owners == b) for b in range(len(self._lengths))]
        # An epoch's micro-batches before they are shuffled: bucket, first row, rows.
        self._cuts = np.array(
            [
                (bucket, start, min(rows, len(members) - start))
                for bucket, members in enumerate(self._members)
                for rows in [tokens // self._lengths[bucket]]
                for start in range(0, len(members), rows)
            ]
        )
        self._epoch = functools.lru_cache(maxsize=3)(self._plan)

    def read(self, step: int, indices: Sequence[int]) -> list[Batch]:
        return [self._read(step * self.count + index) for index in indices]

    def starts(self, step: int) -> Sequence[int]:
        numbers = range(step * self.count, (step + 1) * self.count)
        return np.cumsum([0, *(self._members_of(number)[1][0] for number in numbers)]).tolist()

    def cutting(self, replicas: int) -> Cutting:
        most = self.count * int(self._tokens // self._lengths[0])
        return Cutting(most, self.count, None, self.count == 1, self.count > replicas)

    def sample(self) -> Batch:
        return self._read(0)

    def first_examples(self) -> Batch:
        return first_examples(self._source, self._seed)

    def example_numbers(self, step: int, rows: Sequence[int]) -> list[int]:
        places: list[int] = []
        for number in range(step * self.count, (step + 1) * self.count):
            members, shape = self._members_of(number)
            places += members.tolist() + [-1] * (shape[0] - len(members))  # Rows of padding.
        return [places[row] for row in rows if places[row] >= 0]

    def examples(self, first_step: int, end_step: int) -> int:
        return self._before(end_step * self.count) - self._before(first_step * self.count)

    def steps_in(self, epochs: float) -> int:
        return math.ceil(epochs * len(self._cuts) / self.count)

    def identity(self) -> dict[str, str | int]:
        return {
            "number of examples": len(self._source),
            "training data": self._source.fingerprint(),
            "token budget": f"{self.count} x {self._tokens}",
            "list of length buckets": str(self._lengths.tolist()),
        }

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The epoch's cuts in their order, the examples before each, and each bucket's order."""

        def order(items: np.ndarray, salt: int) -> np.ndarray:
            return items[
                shuffled(np.arange(len(items)), len(items), self._seed, epoch + (salt << 32))
            ]

        cuts = order(self._cuts, 0)
        members = [order(each, bucket + 1) for bucket, each in enumerate(self._members)]
        return cuts, np.cumsum(cuts[:, 2]) - cuts[:, 2], members

    def _before(self, number: int) -> int:
        """The number of examples in the run's micro-batches before `number`."""
        epoch, place = divmod(number, len(self._cuts))
        return epoch * len(self._source) + int(self._epoch(epoch)[1][place])

    def _members_of(self, number: int) -> tuple[np.ndarray, tuple[int, int]]:
        """The examples of the run's micro-batch `number`, and the shape that they are padded to."""
        epoch, place = divmod(number, len(self._cuts))
        cuts, _, members = self._epoch(epoch)
        bucket, start, rows = cuts[place]
        length = self._lengths[bucket]
        return members[bucket][start : start + rows], (self._tokens // length, length)

    def _read(self, number: int) -> Batch:
        members, shape = self._members_of(number)

        def padded(array: np.ndarray) -> np.ndarray:
            missing = [(0, want - have) for want, have in zip(shape, array.shape, strict=False)]
            return np.pad(array, missing + [(0, 0)] * (array.ndim - len(missing)))

        return optree.tree_map(padded, self._source.read(members))
