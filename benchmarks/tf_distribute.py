"""Milliseconds a step of an unedited tf.distribute `fit`, beside `Trainer` on the same engine."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import CASES, CLASSIFIERS, REPLICAS
from benchmarks.revision import ratio
from benchmarks.speed import Contender
from benchmarks.turns import in_turn, median_and_range, warmed_up

# An epoch is a window of steps, since a callback on each batch would stop the compiled loop.
_SCRIPT = """
import sys
sys.path.insert(0, {root!r})

import keras
import tensorflow as tf

from benchmarks.models import bench_data, bench_model

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = bench_model({case!r})
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

def report(epoch, logs):
    print(f"step {{(epoch + 1) * {window}}}/", flush=True)

data = tf.data.Dataset.from_tensor_slices(bench_data({case!r})).repeat().batch({batch})
model.fit(
    data.prefetch(tf.data.AUTOTUNE),
    epochs=10**6,
    steps_per_epoch={window},
    verbose=0,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)],
)
"""
_WINDOWS_AN_EPOCH = 4


def measure(backend: str, case: str, rounds: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "fit.py")
        script.write_text(
            _SCRIPT.format(
                root=str(Path(__file__).parents[1]),
                case=case,
                window=_WINDOWS_AN_EPOCH * CASES[case].window,
                batch=REPLICAS * CASES[case].batch_per_replica,
            )
        )
        job = [f"--backend={backend}", f"--replicas={REPLICAS}", f"--log_dir={folder}/logs"]
        jobs = {
            "Trainer": ([Contender(backend).command(case, Path(folder, "run"))], {}),
            "fit": ([[sys.executable, "-m", "neurst_like", "run", *job, str(script)]], {}),
        }
        with warmed_up(jobs) as runners:
            return in_turn(runners, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="multi_worker_mirrored")
    parser.add_argument("--cases", nargs="+", choices=CLASSIFIERS, default=CLASSIFIERS[:3])
    parser.add_argument("--rounds", type=int, default=21, help="turns that each of the two gets")
    options = parser.parse_args()
    print(
        "| Model | `Trainer` | tf.distribute `fit` | `fit` over `Trainer` |\n" + "| --- " * 4 + "|"
    )
    for case in options.cases:
        trainer, fit = measure(options.backend, case, options.rounds).values()
        cells = median_and_range(trainer), median_and_range(fit), ratio(fit, trainer)
        print(f"| {CASES[case].title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
