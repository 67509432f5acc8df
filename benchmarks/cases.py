"""The sizes of the speed benchmark's three cases. Imports no TensorFlow."""

import dataclasses

REPLICAS = 2


@dataclasses.dataclass(frozen=True)
class Case:
    """`window` steps take about a second; the first window warms up and is not counted."""

    title: str
    batch_per_replica: int
    window: int


CASES = {
    "mlp": Case("MLP", 64, 250),
    "cnn": Case("CNN", 128, 4),
    "transformer": Case("Transformer", 16, 12),
}
