"""Cuts a global batch into micro-batches, and only then shares those among replicas."""

import dataclasses
import itertools
from typing import Self

from neurst_like.errors import ConfigError

MAX_GLOBAL_BATCH_SIZE = 1 << 24  # Beyond this, float32 can't count the examples of a step.


@dataclasses.dataclass(frozen=True)
class Cutting:
    """What holds for the cuts of all the batches that one traced step is to take.

    Attributes:
        rows: The examples in the largest batch.
        count: The number of micro-batches, if that is fixed.
        size: The examples in each micro-batch but the last, if that is fixed.
        is_whole: Whether every batch is one micro-batch.
        accumulates: Whether a replica may have more than one.
    """

    rows: int
    count: int | None
    size: int | None
    is_whole: bool
    accumulates: bool


@dataclasses.dataclass(frozen=True)
class Cut:
    """The size of each micro-batch of one step."""

    sizes: tuple[int, ...]

    @classmethod
    def of(cls, rows: int, size: int | None, count: int | None, replicas: int) -> Self:
        """Cuts any batch: by `size` with a short last piece, or into near-equal pieces."""
        if size:
            return cls(tuple(min(size, rows - start) for start in range(0, rows, size)))
        pieces = min(count or replicas, rows)
        return cls(tuple(len(share(rows, pieces, index)) for index in range(pieces)))

    @classmethod
    def whole(cls, rows: int, size: int | None, count: int | None, replicas: int) -> Self:
        """Cuts a training run's global batch, which `size` or `count` must divide."""
        require_batch_size(rows)
        for name, value in (("micro_batch_size", size), ("update_cycle", count)):
            if value and rows % value:
                divisors = [d for d in range(1, rows + 1) if rows % d == 0]
                nearest = min(divisors, key=lambda divisor: abs(divisor - (value or 0)))
                raise ConfigError(
                    f"{name} = {value} does not divide global_batch_size = {rows}. Try {name} = "
                    f"{nearest}, or global_batch_size = {-(-rows // value) * value}."
                )
        if size and count and size * count != rows:
            raise ConfigError(
                f"update_cycle = {count} micro-batches of micro_batch_size = {size} don't make "
                f"global_batch_size = {rows}. Set one of the two to None."
            )
        if not size and not count and rows < replicas:
            raise ConfigError(
                f"global_batch_size = {rows} can't be shared among {replicas} replicas. "
                f"Raise it to at least {replicas}, or use fewer replicas."
            )
        return cls.of(rows, size, count, replicas)

    @property
    def starts(self) -> list[int]:
        """Where each micro-batch starts in the global batch, and where the last one ends."""
        return [0, *itertools.accumulate(self.sizes)]

    def cutting(self, replicas: int) -> Cutting:
        count, size = len(self.sizes), self.sizes[0] if len(set(self.sizes)) == 1 else None
        return Cutting(sum(self.sizes), count, size, count == 1, count > replicas)


def require_batch_size(rows: object) -> None:
    if isinstance(rows, int) and rows > MAX_GLOBAL_BATCH_SIZE:
        raise ConfigError(
            f"global_batch_size = {rows:,} is over the limit of {MAX_GLOBAL_BATCH_SIZE:,}. "
            "Lower it."
        )


def share(count: int, parts: int, index: int) -> range:
    """Part `index` of `range(count)`. Where the parts can't be equal, the first are longer."""
    length, longer = divmod(count, parts)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))
