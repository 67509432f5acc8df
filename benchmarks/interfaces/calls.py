"""Times calls, by us and by Keras in turn, so that both meet the same drift in speed."""

import dataclasses
import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from benchmarks.interfaces.cases import SIZES, Size, data_for, one_pass, train
from neurst_like.api.backend import Backend

_READ_AHEAD_EPOCHS = 2  # The last epochs of a run find their input ready, so they are not timed.


def _first_call(call: str, kind: str, size: Size, ours: bool) -> tuple[keras.Model | None, float]:
    """A new model, and the seconds that it took to make it and to call it on one batch."""
    size = dataclasses.replace(size, batches=1)
    data, model, started = data_for(kind, size, call, ours), None, time.perf_counter()
    if call == "Trainer":
        train(size, data, 1)
    else:
        one_pass(call, model := size.model(ours), data, size)
    return model, time.perf_counter() - started


def _later_passes(call: str, model: Any, data: Any, size: Size, count: int) -> list[float]:
    """The seconds a batch in each of `count` passes, once all is traced."""
    if call == "Trainer":
        ends = train(size, data, 1 + count + _READ_AHEAD_EPOCHS)[:-_READ_AHEAD_EPOCHS]
    else:
        ends = [time.perf_counter()]
        for _ in range(count):
            one_pass(call, model, data, size)
            ends.append(time.perf_counter())
    return list(np.diff(ends) / size.batches)


def timed(
    backend: Backend,
    _: object,
    rows: Sequence[Sequence[str]],
    sides: Sequence[str],
    rounds: int,
    batches: int | None,
) -> list[dict[str, dict[str, float | None]]]:
    """For each row and side, the seconds of a batch and, on one replica, of a first call.

    Keras's `fit` stands for `Trainer`. A large model's first call is timed on arrays only.
    """
    warnings.filterwarnings("ignore", "`shuffle=True` was passed")
    for side in sides:  # What a process pays only once belongs to no row.
        _first_call("fit", "map", SIZES["small"], side == "ours")
    sizes = {n: dataclasses.replace(s, batches=batches or s.batches) for n, s in SIZES.items()}
    models: dict[tuple[str, str, str], Any] = {}
    found = []
    for name, kind, size_name in rows:
        size = sizes[size_name]
        calls = {side: "fit" if (name, side) == ("Trainer", "keras") else name for side in sides}
        firsts: dict[str, float] = {}
        times_first = backend.size == 1 and (size_name == "small" or kind == "arrays")
        data = {side: data_for(kind, size, name, side == "ours") for side in sides}
        for side, call in calls.items():
            key = (call, size_name, side)
            if times_first or not (key in models or call == "Trainer"):
                models[key], firsts[side] = _first_call(call, kind, size, side == "ours")
            elif call != "Trainer":
                one = dataclasses.replace(size, batches=1)
                one_pass(call, models[key], data_for(kind, one, call, side == "ours"), one)
        turns, count = (1, rounds) if name == "Trainer" else (rounds, 1)
        passes: dict[str, list[float]] = {side: [] for side in sides}
        for _turn in range(turns):
            for side, call in calls.items():
                model = models.get((call, size_name, side))
                passes[side] += _later_passes(call, model, data[side], size, count)
        mean = statistics.mean if name == "Trainer" else statistics.median
        found.append(
            {
                side: {"first": firsts[side] if times_first else None, "pass": mean(passes[side])}
                for side in sides
            }
        )
    return found
