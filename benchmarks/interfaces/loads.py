"""Counts the examples that a process loads, when loading is slower than training."""

import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from benchmarks.interfaces.cases import Size, one_pass, train
from neurst_like.api.backend import Backend

_SIZE = Size(inputs=32, width=64, rows=8, batches=128)
_SECONDS_AN_EXAMPLE = 0.0005


class _SlowExamples:
    def __init__(self) -> None:
        self.loads = 0

    def __len__(self) -> int:
        return _SIZE.rows * _SIZE.batches

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        self.loads += 1
        time.sleep(_SECONDS_AN_EXAMPLE)
        return tuple(array[index] for array in _SIZE.arrays)


class _SlowBatches(keras.utils.PyDataset):
    def __init__(self, examples: _SlowExamples) -> None:
        super().__init__()
        self._examples = examples

    def __len__(self) -> int:
        return _SIZE.batches

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        rows = [self._examples[index * _SIZE.rows + row] for row in range(_SIZE.rows)]
        return tuple(map(np.stack, zip(*rows, strict=True)))


def _loader(kind: str, examples: _SlowExamples) -> Any:
    if kind == "DataLoader":
        import torch

        order = torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(examples, _SIZE.rows, shuffle=True, generator=order)
    if kind == "TorchDataset":
        import torch

        dataset = torch.utils.data.Subset(examples, range(len(examples)))
        dataset.fingerprint = lambda: "slow"  # Or each process reads them all once more, to hash.
        return dataset
    if kind == "Grain":
        import grain

        return grain.MapDataset.source(examples).batch(_SIZE.rows)
    return _SlowBatches(examples)


def counted(backend: Backend, _: object, kinds: Sequence[str]) -> dict[str, list[float]]:
    """For each call and loader: its loads, the examples used, and any speed over a bare loop's."""
    examples, found = _SlowExamples(), {}
    started = time.perf_counter()
    for index in range(len(examples)):
        examples[index]
    alone = time.perf_counter() - started
    model = _SIZE.model(ours=True)
    for call in ("fit", "evaluate"):
        one_pass(call, model, _SIZE.arrays, _SIZE)  # It traces the step.
        for kind in kinds:
            loader = _loader(kind, examples)
            examples.loads, started = 0, time.perf_counter()
            one_pass(call, model, loader, _SIZE)
            seconds = time.perf_counter() - started
            found[f"{call}, {kind}"] = [examples.loads, len(examples), alone / seconds]
    for kind in kinds:
        examples.loads = 0
        train(_SIZE, _loader(kind, examples), 1)  # Its time would be mostly tracing.
        found[f"Trainer, {kind}"] = [examples.loads, len(examples)]
    return found
