"""Finds the line of the user's code that a message should name."""

import contextlib
import itertools
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

_STEP = f"{Path(__file__).parents[1]}/"
_LIBRARIES = (
    f"{Path(keras.__file__).parent}/",
    f"{Path(tf.__file__).parent}/",
    contextlib.__file__,
)


def users_line(frames: Sequence[Any] | None = None) -> str:
    """` at FILE:LINE`, for the innermost call in the model's own code, or else nothing."""
    places = (
        [(frame.filename, frame.lineno) for frame in reversed(frames)]
        if frames is not None
        else [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    )
    # The step's own frames lie on both sides: its hooks within, and what called the model without.
    callers = itertools.dropwhile(lambda place: place[0].startswith(_STEP), places)
    for name, line in itertools.takewhile(lambda place: not place[0].startswith(_STEP), callers):
        if not name.startswith(_LIBRARIES):
            return f" at {name}:{line}"
    return ""


def line_of_op(graph: tf.Graph, kind: str) -> str:
    """`users_line` for the first op of that type, unless it lies within a branch or a call."""
    return next((users_line(op.traceback) for op in graph.get_operations() if op.type == kind), "")
