"""Nearest-neighbour accuracy on Banking77, before and after `embedding.gin`, on 1 and 2 replicas.

Each test text takes the label of the training text whose vector is nearest.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

from neurst_like.config import files
from neurst_like.readers.indexed import in_order
from neurst_like.tasks.pretrained.embedding import EmbeddingTask

CONFIG = "configs/embedding.gin"
ROWS_AT_ONCE = 128
SCORED_TOKENS = 128


def embedded(task: EmbeddingTask, model: keras.Model, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The vectors and labels of a split's texts, from the shortest to the longest."""
    source = task.data(split)
    assert source is not None
    order, vectors, labels = np.argsort(np.asarray(source.lengths), kind="stable"), [], []
    for rows in in_order(len(source), ROWS_AT_ONCE):
        batch = source.read(order[rows])
        vectors.append(task.predict(model, batch)["embedding"])
        labels.append(batch[1][0])
    return np.concatenate(vectors), np.concatenate(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="The folder of train.csv and test.csv")
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--gin_param", action="append", default=[])
    flags = parser.parse_args()
    params = [f"DATA={flags.data!r}", *flags.gin_param]
    backbone = files.read([CONFIG], params).value("BACKBONE")
    task = EmbeddingTask(flags.data, backbone, max_length=SCORED_TOKENS, validation_fraction=0)

    def report(name: str, model: keras.Model, first: np.ndarray | None = None) -> np.ndarray:
        (known, labels), (new, truth) = (embedded(task, model, s) for s in ("train", "test"))
        figures = {"accuracy": float(np.mean(labels[(new @ known.T).argmax(1)] == truth))}
        if first is not None:
            figures["largest difference from the first run"] = float(np.abs(new - first).max())
        print(json.dumps({"encoder": name, **figures}), flush=True)
        return new if first is None else first

    report("untuned", task.build_model())
    first = None
    for replicas in flags.replicas:
        with tempfile.TemporaryDirectory() as run:
            job = [f"--model_dir={run}", f"--backend={flags.backend}", f"--replicas={replicas}"]
            job += [f"--gin_file={CONFIG}", *(f"--gin_param={param}" for param in params)]
            subprocess.run(
                [sys.executable, "-m", "trainer", *job], check=True, stdout=subprocess.DEVNULL
            )
            model = keras.saving.load_model(Path(run, "model.keras"))
        first = report(f"tuned on {replicas} replica(s)", model, first)


if __name__ == "__main__":
    main()
