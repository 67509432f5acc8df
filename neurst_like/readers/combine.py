"""Sources made from other sources: a validation split, and a mixture."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import optree

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.readers.images.source import ImageSource
from neurst_like.readers.indexed import Indexed, LookUp, chain, origins_of, summaries_of
from neurst_like.readers.store import key_of
from neurst_like.readers.summary import HeldOut

_Kind = TypeVar("_Kind", bound=Indexed)
_MAX_GROWTH = 1000


@overload
def hold_out(source: _Kind, fraction: float = ..., seed: int = ...) -> tuple[_Kind, _Kind]: ...
@overload
def hold_out(source: Source, fraction: float = ..., seed: int = ...) -> tuple[Source, Source]: ...
def hold_out(source: Source, fraction: float = 0.1, seed: int = 0) -> tuple[Source, Source]:
    """Splits `source` into (training, validation), with `fraction` of it in the second.

    An example that `mix` repeats goes to one side with all its copies.
    """
    if not isinstance(source, Indexed):
        source = Indexed(len(source), source.read, source.fingerprint(), source.lengths)
    _, firsts, copy_of = np.unique(source.origins(), return_index=True, return_inverse=True)
    count = round(len(firsts) * fraction) if 0 < fraction < 1 else 0
    if not 0 < count < len(firsts):
        raise ConfigError(
            f"Holding out {fraction} of {len(firsts)} examples leaves one side empty. "
            "Give a fraction between 0 and 1 that leaves an example on each."
        )
    # NumPy has frozen RandomState's stream, so an upgrade moves no example across the split.
    drawn = np.random.RandomState(seed % 2**32).permutation(len(firsts))[:count]
    is_held = np.isin(copy_of, np.argsort(firsts)[drawn])
    train, held = source.subset(np.flatnonzero(~is_held)), source.subset(np.flatnonzero(is_held))
    facts = f"{len(held):,} of {len(source):,} examples", f"split {held.fingerprint()[:16]}"
    train.summaries = held.summaries = (*source.summaries, HeldOut("", facts))
    return train, held


def mix(sources: Sequence[Source], weights: Sequence[float] | None = None) -> Source:
    """Joins sources so that their shares of an epoch follow `weights` (default: their sizes).

    Every example appears at least once. A source that falls short of its share is repeated.
    """
    lengths = [len(source) for source in sources]
    if not lengths or 0 in lengths:
        raise ConfigError(f"The sources to mix have {lengths} examples. Each needs at least one.")
    _check_alike(sources)
    counts = lengths if weights is None else _counts(lengths, weights)
    look_up = chain([_stretched(*pair) for pair in zip(sources, counts, strict=True)], counts)
    fingerprint = key_of([source.fingerprint() for source in sources], counts)

    def per_example(of_source: Callable[[Source], Any]) -> np.ndarray:
        pairs = zip(sources, counts, strict=True)
        return np.concatenate([of_source(x)[np.arange(n) * len(x) // n] for x, n in pairs])

    mixture: Indexed
    if isinstance(first := sources[0], ImageSource):
        mixture = ImageSource(sum(counts), look_up, fingerprint, first.image_shape, first.classes)
    else:
        joined = None if first.lengths is None else per_example(lambda source: source.lengths)
        mixture = Indexed(sum(counts), look_up, fingerprint, joined)
    mixture.summaries = summaries_of(*sources)
    mixture.stored_origins = lambda: per_example(lambda source: origins_of(source)())
    return mixture


def _counts(lengths: list[int], weights: Sequence[float]) -> list[int]:
    if len(weights) != len(lengths) or not all(0 < weight < math.inf for weight in weights):
        raise ConfigError(
            f"The weights are {list(weights)}. Give a positive one for each of the "
            f"{len(lengths)} sources."
        )
    scale = max(length / weight for length, weight in zip(lengths, weights, strict=True))
    if scale * sum(weights) > _MAX_GROWTH * sum(lengths):
        raise ConfigError(
            f"The weights {list(weights)} would make an epoch over {_MAX_GROWTH} times as long "
            f"as the sources, which have {lengths} examples. Bring the weights closer together."
        )
    return [round(weight * scale) for weight in weights]


def _stretched(source: Source, count: int) -> LookUp:
    # Repeats are spread evenly, since the first rows of a file often share a class.
    return lambda rows: source.read(rows * len(source) // count)


def _check_alike(sources: Sequence[Source]) -> None:
    def describe(source: Source) -> object:
        fixed = 1 if source.lengths is None else 2  # The first axis that may not vary.
        form = optree.tree_map(
            lambda leaf: f"{'text' if leaf.dtype.kind in 'OU' else leaf.dtype}{leaf.shape[fixed:]}",
            source.read(np.zeros(1, np.int64)),
        )
        if isinstance(source, ImageSource):
            return form, source.classes
        return form if source.lengths is None else ("sequences", form)

    first = describe(sources[0])
    for number, source in enumerate(sources[1:], 2):
        if (other := describe(source)) != first:
            raise ConfigError(
                f"Source {number} gives {other}, but source 1 gives {first}. "
                "To be mixed they need the same columns, shapes, types and classes."
            )
