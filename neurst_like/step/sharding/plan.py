"""Says which replica updates which rows of each weight."""

import math
from collections.abc import Sequence

from neurst_like.step.core.layout import ALIGNMENT
from neurst_like.step.sharding.rows import matrix_shape

Owners = tuple[range, ...]
"""The rows of one weight that each replica owns."""

LEAST_SPLIT = 1 << 14
"""A weight of so many values is worth splitting, in a model of any size."""


def assigned(
    shapes: Sequence[Sequence[int]], may_split: Sequence[bool], replicas: int
) -> list[Owners]:
    """Splits the large weights evenly, where that is allowed. The others go whole, by size.

    An even split keeps every link of the network busy in every bucket. Small weights aren't worth
    it, and each goes to the replica that has least so far.
    """
    sizes = [math.prod(shape) for shape in shapes]
    least = min(LEAST_SPLIT, sum(sizes) / replicas / 2)
    loads, found = [0] * replicas, {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        count, width = matrix_shape(shapes[index])
        rows = range(count)
        if may_split[index] and sizes[index] >= least:
            each = _rows_each(count, width, replicas)
        else:
            each = count
        if each < count:
            owners = [rows[each * replica : each * (replica + 1)] for replica in range(replicas)]
        else:
            owners = [range(0)] * replicas
            owners[loads.index(min(loads))] = rows
        loads = [load + len(own) * width for load, own in zip(loads, owners, strict=True)]
        found[index] = tuple(owners)
    return [found[index] for index in range(len(sizes))]


def is_split(owners: Owners) -> bool:
    return sum(map(bool, owners)) > 1


def _rows_each(count: int, width: int, replicas: int) -> int:
    """Shares start at multiples of `ALIGNMENT` values.

    A CPU kernel takes the values after the last whole vector one by one, and may round those
    differently. This way they are the same values in a share as in the whole weight.
    """
    unit = ALIGNMENT // math.gcd(width, ALIGNMENT)
    return -(-count // (unit * replicas)) * unit
