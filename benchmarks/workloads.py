"""Trains each bundled config on real data, on two replicas, and prints its figure.

A run that is already under --out is resumed, so use a new folder to measure time.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import digit_strings
from neurst_like.api.source import Source
from neurst_like.config import files
from neurst_like.readers import read_images, read_text, tokenize

REPLICAS = 2
EXAMPLES_A_CLASS = 10
FIRST_WORD_ID = 5
LORA = "Trainer.lora=@LoRA()"
EXACT_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path
    seconds: float

    def result(self) -> dict[str, Any]:
        return json.loads((self.folder / "result.json").read_text())

    def checkpoint_megabytes(self) -> float:
        last = self.folder / "checkpoints" / str(self.result()["step"])
        return round(sum(path.stat().st_size for path in last.iterdir()) / 1e6, 1)

    def validation(self, metric: str) -> float:
        return self.result()["metrics"][metric]


@dataclasses.dataclass(frozen=True)
class Figure:
    """`baseline` names a simpler method, and `baseline_figure` is what it scores."""

    what: str
    figure: float
    train_seconds: float
    baseline: str | None = None
    baseline_figure: float | None = None
    checkpoint_megabytes: float | None = None


@dataclasses.dataclass(frozen=True)
class Bench:
    data: Path
    fashion_mnist: Path
    out: Path
    backend: str

    def train(self, config: str, data: Path, *bindings: str, name: str | None = None) -> Run:
        folder, start = self.out / (name or config), time.monotonic()
        params = [f"--gin_param={binding}" for binding in (f"DATA={str(data)!r}", *bindings)]
        self._command("train", folder, f"--gin_file=configs/{config}.gin", *params)
        return Run(folder, round(time.monotonic() - start, 1))

    def test(self, run: Run, metric: str) -> float:
        output = run.folder / "test.json"
        self._command("evaluate", run.folder, "--split=test", f"--output={output}")
        return json.loads(output.read_text())[metric]

    def distinct_hashes(self, config: str, data: Path, *bindings: str) -> Figure:
        """A short run in exact mode, and the same on another engine with a stop halfway."""
        other = "multi_worker_mirrored" if self.backend == "horovod" else "horovod"
        exact = (*bindings, "Trainer.exact=True", f"STEPS={EXACT_STEPS}", "WARMUP=2")
        whole = self.train(config, data, *exact, name=f"{config}_exact")
        for steps in (EXACT_STEPS // 2, EXACT_STEPS):
            resumed = dataclasses.replace(self, backend=other).train(
                config, data, *exact, f"Trainer.train_steps={steps}", name=f"{config}_resumed"
            )
        hashes = {run.result()["weights_sha256"] for run in (whole, resumed)}
        what = f"distinct hashes, unbroken on {self.backend} and resumed on {other}"
        return Figure(what, len(hashes), whole.seconds)

    def unpacked(self, name: str, compression: str = "gz") -> Path:
        folder = self.out / "data"
        if not (folder / name).exists():
            with tarfile.open(self.data / name / f"{name}.tar.{compression}") as archive:
                archive.extractall(folder / "unpacking", filter="data")
            (folder / "unpacking" / name).rename(folder / name)
        return folder / name

    def _command(self, command: str, folder: Path, *flags: str) -> None:
        job = [f"--model_dir={folder}", f"--backend={self.backend}", f"--replicas={REPLICAS}"]
        subprocess.run([sys.executable, "-m", "neurst_like", command, *job, *flags], check=True)


def fashion_mnist(bench: Bench) -> Figure:
    run = bench.train("fashion_mnist", bench.fashion_mnist)
    return Figure("test accuracy", bench.test(run, "accuracy"), run.seconds)


def cifar10(bench: Bench) -> Figure:
    run = bench.train("cifar10", bench.unpacked("cifar10_subset"))
    return Figure("test accuracy", bench.test(run, "accuracy"), run.seconds)


def finetune(bench: Bench) -> Figure:
    """A backbone learns CIFAR's first five classes. A few images then teach the other five."""
    cifar, folder = bench.unpacked("cifar10_subset"), bench.out / "data" / "transfer"
    classes = sorted(path.name for path in (cifar / "train").iterdir())
    shutil.rmtree(folder, ignore_errors=True)
    for name in classes[:5]:
        shutil.copytree(cifar / "train" / name, folder / "seen" / name)
    for name in classes[5:]:
        shutil.copytree(cifar / "test" / name, folder / "unseen" / "val" / name)
        (few := folder / "unseen" / "train" / name).mkdir(parents=True)
        for image in sorted((cifar / "train" / name).iterdir())[:EXAMPLES_A_CLASS]:
            shutil.copy(image, few)

    def conv_net(data: str, name: str, *bindings: str) -> Run:
        size = "ImageData.size=32"
        return bench.train("fashion_mnist", folder / data, size, *bindings, name=name)

    backbone = conv_net(
        "seen", "backbone", "STEPS=400", "WARMUP=40", "Trainer.global_batch_size=64"
    )
    run = bench.train("finetune", folder / "unseen", f"BACKBONE={str(backbone.folder)!r}")
    config = files.read(["configs/finetune.gin"])
    budget = ("STEPS", "WARMUP", "Trainer.global_batch_size", "Trainer.micro_batch_size")
    scratch = conv_net("unseen", "scratch", *(f"{key}={config.value(key)}" for key in budget))
    return Figure(
        "accuracy on unseen classes",
        run.validation("accuracy"),
        run.seconds,
        "the same network and steps, from scratch",
        scratch.validation("accuracy"),
    )


def translation(bench: Bench) -> Figure:
    run = bench.train("translation", bench.data / "multi30k")
    return Figure("test BLEU", bench.test(run, "bleu"), run.seconds)


def masked_lm(bench: Bench) -> Figure:
    folder = bench.data / "multi30k"
    run = bench.train("masked_lm", folder)
    vocabulary = (run.folder / "assets" / "sentencepiece.model").read_bytes()

    def words(split: str) -> np.ndarray:
        ids = _all_of(tokenize(read_text(folder / f"{split}.*"), vocabulary))
        return ids[ids >= FIRST_WORD_ID]

    guessing = float(np.mean(words("val") == np.bincount(words("train")).argmax()))
    return Figure(
        "validation accuracy on masked tokens",
        run.validation("accuracy"),
        run.seconds,
        "guessing the commonest token",
        guessing,
    )


def segmentation(bench: Bench) -> Figure:
    unlabelled = "SegmentationTask.ignore = 11"
    run = bench.train("segmentation", bench.unpacked("camvid_small"), unlabelled)
    return Figure("test pixel accuracy", bench.test(run, "accuracy"), run.seconds)


def bike_sharing(bench: Bench) -> Figure:
    run = bench.train("bike_sharing", bench.data / "bike_sharing" / "hour.csv")
    return Figure("validation R2", run.validation("r2_score"), run.seconds)


def recommender(bench: Bench) -> Figure:
    """MovieLens-100k's `u.data` has a user, an item, a rating and a time, and no header."""
    table = bench.out / "ratings.tsv"
    table.write_text("user\titem\trating\ttime\n" + (bench.data / "ml-100k/u.data").read_text())
    run = bench.train("recommender", table)
    return Figure("validation RMSE", run.validation("rmse"), run.seconds)


def autoencoder(bench: Bench) -> Figure:
    run = bench.train("autoencoder", bench.fashion_mnist)
    size = files.read(["configs/autoencoder.gin"]).value("AutoencoderTask.code_size")
    pca = _pca_error(bench.fashion_mnist, size)
    error = bench.test(run, "loss")
    return Figure("test squared error", error, run.seconds, f"PCA to {size}", pca)


def banking77(bench: Bench) -> Figure:
    return _intents(bench, "banking77")


def banking77_lora(bench: Bench) -> Figure:
    return _intents(bench, "banking77_lora", LORA)


def _intents(bench: Bench, name: str, *bindings: str) -> Figure:
    run = bench.train("text_classification", bench.data / "banking77", *bindings, name=name)
    accuracy, size = bench.test(run, "accuracy"), run.checkpoint_megabytes()
    return Figure("test accuracy", accuracy, run.seconds, checkpoint_megabytes=size)


def causal_lm(bench: Bench) -> Figure:
    data = bench.data / "multi30k" / "*.en.gz"
    run = bench.train("causal_lm", data)
    # One step at a rate of zero leaves the pretrained weights as they are.
    before = bench.train("causal_lm", data, "RATE=0.0", "Trainer.train_steps=1", name="untuned_lm")
    return Figure(
        "validation perplexity",
        run.validation("perplexity"),
        run.seconds,
        "before fine-tuning",
        before.validation("perplexity"),
    )


def lora_exact(bench: Bench) -> Figure:
    short = "Trainer.micro_batch_tokens=128", "TextClassificationTask.validation_fraction=0"
    return bench.distinct_hashes("text_classification", bench.data / "banking77", LORA, *short)


def speech(bench: Bench) -> Figure:
    run = bench.train("speech", _digit_strings(bench))
    return Figure("test word error rate", bench.test(run, "wer"), run.seconds)


def speech_translation(bench: Bench) -> Figure:
    """The time leaves out the recognition run, which is that of `speech` if it is under --out."""
    data, recognition = _digit_strings(bench), bench.out / "speech"
    if not (recognition / "result.json").exists():
        bench.train("speech", data)
    run = bench.train("speech_translation", data, f"ENCODER={str(recognition)!r}")
    return Figure("test BLEU", bench.test(run, "bleu"), run.seconds)


def speech_exact(bench: Bench) -> Figure:
    return bench.distinct_hashes("speech", _digit_strings(bench))


def _digit_strings(bench: Bench) -> Path:
    folder = bench.out / "data" / "digit_strings"
    if not (folder / "test.csv").exists():  # It is written last.
        digit_strings.write(bench.unpacked("spoken_digits", "xz") / "recordings", folder)
    return folder


def _pca_error(folder: Path, size: int) -> float:
    def pixels(split: str) -> np.ndarray:
        images = _all_of(read_images(folder, split))[0]
        return images.reshape(len(images), -1) / np.float32(255)

    train, test = pixels("train"), pixels("test")
    mean = train.mean(0)
    train, test = train - mean, test - mean
    basis = np.linalg.eigh(train.T @ train).eigenvectors[:, -size:]
    return float(np.mean((test @ basis @ basis.T - test) ** 2))


def _all_of(source: Source | None) -> Any:
    if source is None:
        raise SystemExit("--fashion_mnist needs both the train and the t10k files.")
    return source.read(np.arange(len(source)))


WORKLOADS: dict[str, Callable[[Bench], Figure]] = {
    workload.__name__: workload
    for workload in (
        bike_sharing,
        recommender,
        autoencoder,
        finetune,
        masked_lm,
        segmentation,
        fashion_mnist,
        cifar10,
        translation,
        banking77,
        banking77_lora,
        causal_lm,
        lora_exact,
        speech,
        speech_translation,
        speech_exact,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="See docs/benchmarks.md.")
    parser.add_argument("--fashion_mnist", type=Path, help="Its IDX files' folder.")
    parser.add_argument("--out", type=Path, required=True, help="For runs and results.jsonl.")
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(WORKLOADS)}. By default, all.")
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"No workload is called {min(unknown)}. There are {', '.join(WORKLOADS)}.")
    if not args.fashion_mnist and {"fashion_mnist", "autoencoder"} & set(args.names or WORKLOADS):
        parser.error("The workloads fashion_mnist and autoencoder need --fashion_mnist.")
    fashion = args.fashion_mnist and args.fashion_mnist.resolve()
    bench = Bench(args.data.resolve(), fashion, args.out.resolve(), args.backend)
    bench.out.mkdir(parents=True, exist_ok=True)

    failed = False
    for name in args.names or WORKLOADS:
        record: dict[str, Any] = {"workload": name, "backend": args.backend, "replicas": REPLICAS}
        try:
            record |= dataclasses.asdict(WORKLOADS[name](bench))
        except subprocess.CalledProcessError as error:
            record["failed"], failed = str(error), True
        print(json.dumps(record), flush=True)
        with (bench.out / "results.jsonl").open("a", encoding="utf-8") as results:
            results.write(json.dumps(record) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
