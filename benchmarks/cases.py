"""The sizes of the benchmarks' cases, and their random data. Imports no TensorFlow."""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

REPLICAS = 2
GIN_FILE = str(Path(__file__).with_name("speed.gin"))
EXAMPLES = 8192
VOCABULARY = 1000
LENGTH = 32
WIDTH = 128
ROWS = 1_000_000
STOCK_HOROVOD = {"HOROVOD_WAKE_ON_WORK": "0", "HOROVOD_SHARED_MEMORY": "0"}
"""The variables that turn off what our build adds to Horovod."""


@dataclasses.dataclass(frozen=True)
class Case:
    """Every loop reports after each `window` steps."""

    title: str
    batch_per_replica: int
    window: int


CASES = {
    "mlp": Case("MLP", 64, 100),
    "cnn": Case("CNN", 128, 2),
    "transformer": Case("Transformer", 16, 5),
    "cnn_bn": Case("CNN with batch norm", 128, 2),
    "mlp_dropout": Case("MLP with dropout", 64, 100),
    "transformer_dropout": Case("Transformer with dropout", 16, 5),
    "lstm": Case("LSTM", 32, 5),
    "pairs": Case("A Transformer that encodes pairs of texts", 128, 1),
    "mlp_18m": Case("MLP of 18 million parameters", 64, 2),
    "deep": Case("16 layers of 512", 384, 1),
    "balanced_1000": Case("16 layers of 512, for 1 Gbit/s", 512, 1),
    "balanced_100": Case("16 layers of 512, for 100 Mbit/s", 4096, 1),
    "large": Case("100 million parameters", 64, 100),
    "table": Case("A table of a million rows", 64, 2),
    "fashion_128": Case("The model of fashion_mnist.gin", 64, 4),
    "fashion_1024": Case("The same, with 1,024 hidden units", 64, 1),
}
CLASSIFIERS = [name for name in CASES if name != "pairs"]
"""The cases that train under `speed.gin`'s own loss."""


def bindings(case: str, replicas: int = REPLICAS, steps: int = 10**8) -> list[str]:
    return [
        f"CASE = '{case}'",
        f"Trainer.global_batch_size = {replicas * CASES[case].batch_per_replica}",
        f"Trainer.train_steps = {steps}",
        f"Trainer.summary_steps = {CASES[case].window}",
    ]


def peer_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that every peer's loop takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("case", choices=CLASSIFIERS)
    parser.add_argument("--bfloat16", action="store_true", help="in mixed precision")
    parser.add_argument("--micro_batches", type=int, default=REPLICAS, help="of a global batch")
    return parser


def batches(case: str) -> np.ndarray:
    """An epoch: the numbers of the examples of each global batch."""
    order = np.random.default_rng(0).permutation(EXAMPLES)
    return order.reshape(-1, REPLICAS * CASES[case].batch_per_replica)


def examples(case: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if case.startswith(("transformer", "lstm")):
        tokens = rng.integers(0, VOCABULARY, (EXAMPLES, LENGTH), np.int32)
        return tokens, np.roll(tokens, -1, axis=1)
    if case in ("table", "pairs"):
        ids = rng.integers(0, ROWS if case == "table" else VOCABULARY, (EXAMPLES, LENGTH), np.int32)
        return ids, ids[:, 0] % 10
    shape = (28, 28, 1) if case.startswith(("cnn", "fashion")) else (784,)
    return rng.random((EXAMPLES, *shape), np.float32), rng.integers(0, 10, EXAMPLES, np.int32)
