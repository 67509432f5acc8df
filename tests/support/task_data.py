"""Tiny data for each bundled config, and the bindings that make a run on it cheap."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

from support import tones

NAMES = (
    "fashion_mnist",
    "cifar10",
    "finetune",
    "translation",
    "masked_lm",
    "segmentation",
    "bike_sharing",
    "autoencoder",
    "speech",
    "speech_translation",
    "recommender",
)

_BATCH = ["Trainer.global_batch_size = 12", "Trainer.micro_batch_size = 4"]
_TEXT = [
    "Trainer.micro_batch_tokens = 48",
    "Trainer.update_cycle = 3",
    "Transformer.layers = 1",
    "Transformer.width = 8",
    "Transformer.heads = 2",
    "Transformer.feed_forward = 16",
    "Transformer.dropout = 0.1",
]
_WORDS = {"a": "ein", "dog": "Hund", "runs": "läuft", "red": "rot", "ball": "Ball", "big": "groß"}
_CODED = ("season", "yr", "mnth", "hr", "holiday", "weekday", "workingday", "weathersit")


def small_run(name, folder):
    """Writes data under `folder`, and returns bindings for configs/<name>.gin, but no steps."""
    data = Path(folder) / name
    data.mkdir(parents=True, exist_ok=True)
    bindings = _WRITERS[name](data, np.random.default_rng(0))
    return [f"DATA = {str(data)!r}", "WARMUP = 2", "Trainer.jit_compile = False", *bindings]


def _save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def _idx_files(data, rng):
    for split, count in (("train", 40), ("t10k", 6)):
        labels = np.arange(count) % 3
        images = rng.integers(0, 80, (count, 8, 8)) + 80 * labels[:, None, None]
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            content = gzip.compress(header + array.astype(np.uint8).tobytes())
            (data / f"{split}-{kind}-ubyte.gz").write_bytes(content)
    return [*_BATCH, "ImageData.size = 8", "ImageData.validation_fraction = 0.2"]


def _class_folders(data, rng):
    for split, count in (("train", 36), ("test", 6)):
        for i in range(count):
            pixels = rng.integers(0, 50, (8, 8, 3)) + 40 * (i % 6)
            _save(pixels, data / split / f"class_{i % 6}" / f"{i}.png")
    return [*_BATCH, "ImageData.validation_fraction = 0.2"]


def _fashion_mnist(data, rng):
    return [*_idx_files(data, rng), "conv_net.filters = [2, 4]", "conv_net.units = 8"]


def _autoencoder(data, rng):
    sizes = [f"AutoencoderTask.{size}" for size in ("code_size = 3", "filters = 2", "units = 8")]
    return [*_idx_files(data, rng), *sizes]


def _cifar10(data, rng):
    mixing = [f"ImageClassificationTask.{kind} = 0.4" for kind in ("mixup", "cutmix")]
    sizes = ["ImageData.size = 8", "resnet.depth = 8", "resnet.filters = 2"]
    return [*_class_folders(data, rng), *mixing, *sizes]


def _finetune(data, rng):
    import keras

    def seeded(seed):
        return {"kernel_initializer": keras.initializers.GlorotUniform(seed)}

    path = data.parent / "backbone.keras"
    keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.Rescaling(1 / 255, name="rescale"),
            keras.layers.Conv2D(4, 3, name="conv", **seeded(1)),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(2, name="old_head", **seeded(2)),
        ],
        name="pretrained",
    ).save(path)
    return [*_class_folders(data, rng), f"BACKBONE = {str(path)!r}"]


def _segmentation(data, rng):
    for split, count in (("train", 16), ("val", 4), ("test", 4)):
        for i in range(count):
            mask = rng.choice([0, 1, 2, 11], (6, 10))
            _save(mask, data / split / "masks" / f"{i}.png")
            pixels = 20 * mask[..., None] + rng.integers(0, 20, (6, 10, 3))
            _save(pixels, data / split / "images" / f"{i}.png")
    sizes = ["ImageData.size = (6, 10)", "unet.filters = [2, 4]"]
    return [*_BATCH, *sizes, "SegmentationTask.ignore = 11"]


def _bike_sharing(data, rng):
    lines = [",".join(["instant", "dteday", *_CODED, "temp", "casual", "registered", "cnt"])]
    for i in range(50):
        coded, temp = rng.integers(0, 3, len(_CODED)), round(rng.random(), 2)
        count = int(100 * temp + 30 * coded[3])
        cells = [i, "2011-01-01", *coded, "" if i % 7 == 0 else temp, 0, count, count]
        lines.append(",".join(map(str, cells)))
    (data / "hour.csv").write_text("\n".join(lines) + "\n")
    return [*_BATCH, f"DATA = {str(data / 'hour.csv')!r}", "TableTask.units = [8]"]


def _recommender(data, rng):
    clicks = "".join(f"u{user},i{item}\n" for user, item in rng.integers(0, 12, (60, 2)))
    (data / "clicks.csv").write_text("user,item\n" + clicks)
    described = "".join(f"i{i},{1990 + i},{('film', 'book')[i % 2]}\n" for i in range(10))
    (data / "items.csv").write_text("item,year,kind\n" + described)
    settings = ("rating = None", "width = 4", f"item_features = {str(data / 'items.csv')!r}")
    path = f"DATA = {str(data / 'clicks.csv')!r}"
    return [*_BATCH, path, *(f"RecommenderTask.{setting}" for setting in settings)]


def _parallel_text(data, rng):
    for split, count in (("train", 60), ("val", 5), ("test_2016_flickr", 4)):
        sentences = [rng.choice(list(_WORDS), rng.integers(2, 7)) for _ in range(count)]
        english = "".join(" ".join(words) + ".\n" for words in sentences)
        german = "".join(" ".join(map(_WORDS.get, words)) + ".\n" for words in sentences)
        (data / f"{split}.en").write_text(english, encoding="utf-8")
        (data / f"{split}.de.gz").write_bytes(gzip.compress(german.encode()))
    return _TEXT


def _translation(data, rng):
    sizes = ("vocabulary_size = 64", "max_length = 16", "beam_size = 2")
    return [*_parallel_text(data, rng), *(f"TranslationTask.{size}" for size in sizes)]


def _masked_lm(data, rng):
    sizes = ("vocabulary_size = 64", "max_length = 16")
    return [*_parallel_text(data, rng), *(f"MaskedLMTask.{size}" for size in sizes)]


def _speech(data, rng):
    tones.write_tables(data, {"train": 30, "val": 5}, rng)
    sizes = ("mels = 12", "subsampling = 4", "convolutions = 1")
    frames = ["Trainer.micro_batch_tokens = 200", "Trainer.length_buckets = 2"]
    return [*_TEXT, *frames, *(f"SpeechEncoder.{size}" for size in sizes)]


def _speech_translation(data, rng):
    encoder = f"ENCODER = {str(data / 'recognition')!r}"  # For whoever trains it to fill.
    return [*_speech(data, rng), encoder, "SpeechTask.max_length = 8"]


_WRITERS = {
    "fashion_mnist": _fashion_mnist,
    "cifar10": _cifar10,
    "finetune": _finetune,
    "translation": _translation,
    "masked_lm": _masked_lm,
    "segmentation": _segmentation,
    "bike_sharing": _bike_sharing,
    "autoencoder": _autoencoder,
    "recommender": _recommender,
    "speech": _speech,
    "speech_translation": _speech_translation,
}
