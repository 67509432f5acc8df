"""How values combine: those of a step's micro-batches, and those of several steps."""

import enum


class Merge(enum.StrEnum):
    """What becomes of the micro-batches' values."""

    SUM = "sum"
    WEIGHTED = "weighted"  # Summed, and then divided by the loss's total weight.
    JOINED = "joined"  # Along the first axis, in the order of the micro-batches.
    KEPT = "kept"  # Each replica keeps that of its only micro-batch, for its next pass.


class Across(enum.StrEnum):
    """How a reported value goes on from one batch to the next."""

    SUM = "sum"
    MAX = "maximum"
    MIN = "minimum"
    LAST = "last"
    CARRIED = "carried"  # Each batch starts from the value that the last one left.
