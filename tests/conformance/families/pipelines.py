"""Every way to make or transform a `tf.data.Dataset`, and Keras's dataset utilities.

Each gives 16 examples, whose input and label are one number. The logs count how often each came,
and how many came with another's label. They are held to plain iteration of the dataset. Keras's own
`fit` opens iterators that it never reads, which moves a seeded shuffle on by a pass.
"""

import functools
import itertools
import tempfile
import wave
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from conformance.case import BATCH, ROWS, Case, Family
from conformance.runs import EPOCHS, train
from keras import utils

from support.pipelines import Seen, counted, identity, seen

Dataset = tf.data.Dataset
IDS = np.arange(ROWS, dtype="float32")[:, None]


class Batches(keras.callbacks.Callback):
    """Notes the examples of the epoch so far, after each batch."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(seen(logs))


class Loader(utils.PyDataset):
    def __len__(self):
        return ROWS // BATCH

    def __getitem__(self, index):
        return (IDS[index * BATCH : (index + 1) * BATCH],) * 2


@functools.cache
def _files():
    """For each example, a folder with a text, an image and a sound that hold its number."""
    folder = tempfile.TemporaryDirectory()
    for index in range(ROWS):
        (own := Path(folder.name, "classes", f"{index:02}")).mkdir(parents=True)
        (own / "a.txt").write_text(str(index))
        utils.save_img(own / "a.png", np.full((2, 2, 1), index), scale=False)
        with wave.open(str(own / "a.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(np.full(2, index, "<i2").tobytes())
    return folder


def _path(name):
    return f"{_files().name}/{name}"


def _column(values):
    return tf.reshape(tf.cast(values, tf.float32), [-1, 1])


def _pair(number):
    return (tf.reshape(tf.cast(number, tf.float32), [1]),) * 2


def _pairs(count=ROWS):
    """A map comes first, so that the transformation decides whether it can be deferred."""
    return Dataset.range(count).map(_pair)


def _id(x, *_):
    return tf.cast(x[0], tf.int64)


def _texts():
    return Dataset.list_files(_path("classes/*/a.txt"), seed=1).map(tf.io.read_file)


def _stored():
    if not Path(_path("stored")).exists():
        _pairs().save(_path("stored"))
    return Dataset.load(_path("stored"))


def _uneven():
    """An example's number comes one to three times."""
    return Dataset.range(ROWS).map(
        lambda n: (tf.fill([n % 3 + 1], tf.cast(n, tf.float32)), _pair(n)[0])
    )


def _firsts(x, y):
    return x[:, :1], y


def _unordered():
    options = tf.data.Options()
    options.deterministic = False
    return options


# These are batched afterwards.
EXAMPLES = {
    "from_tensor_slices": lambda: Dataset.from_tensor_slices((IDS, IDS)),
    "from_tensors": lambda: Dataset.from_tensors((IDS, IDS)).unbatch(),
    "from_generator": lambda: Dataset.from_generator(
        lambda: zip(IDS, IDS, strict=True), output_signature=(tf.TensorSpec([1]),) * 2
    ),
    "range": lambda: Dataset.range(ROWS - 1, -1, -1).map(_pair),
    "counter": lambda: Dataset.counter(2).map(_pair).take(ROWS),
    "random": lambda: Dataset.random(1, True).map(lambda n: _pair(n % ROWS)).take(ROWS),
    "list_files": lambda: _texts().map(lambda text: _pair(tf.strings.to_number(text))),
    "load": _stored,
    "zip": lambda: Dataset.zip(*(_pairs().map(lambda x, y: x).shuffle(9, 1) for _ in "xy")),
    "concatenate": lambda: _pairs(5).concatenate(_pairs(11)),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets(
        [_pairs(4).repeat(), _pairs().skip(4).repeat()], [0.3, 0.7], 1, False, True
    ).take(ROWS),
    "choose_from_datasets": lambda: Dataset.choose_from_datasets(
        [_pairs(8), _pairs().skip(8)], Dataset.range(2).repeat(8)
    ),
    "map": lambda: _pairs().map(lambda x, y: (15 - x, 15 - y), tf.data.AUTOTUNE),
    "prefetch": lambda: _pairs().prefetch(3),
    "repeat": lambda: _pairs(8).shuffle(8, 1).repeat(2),
    "enumerate": lambda: _pairs().enumerate(3).map(lambda n, pair: (pair[0] + 3, _pair(n)[0])),
    "shuffle": lambda: _pairs(20).shuffle(20, 1).take(ROWS),
    "shuffle once": lambda: _pairs(20).shuffle(20, 1, reshuffle_each_iteration=False).skip(4),
    "cache": lambda: _pairs().cache().shuffle(5, 1),
    "take": lambda: _pairs(20).take(ROWS),
    "skip": lambda: _pairs(20).skip(4),
    "shard": lambda: _pairs().repeat(3).shard(3, 1),
    "flat_map": lambda: _pairs(8).flat_map(lambda *pair: Dataset.from_tensors(pair).repeat(2)),
    "interleave": lambda: Dataset.range(4).interleave(
        lambda n: _pairs().shard(4, n), 2, 3, tf.data.AUTOTUNE
    ),
    "filter": lambda: _pairs(20).filter(lambda *pair: _id(*pair) % 5 > 0),
    "ignore_errors": lambda: (
        _pairs(20)
        .map(lambda x, y: (tf.debugging.check_numerics(x * (x % 5) / (x % 5), "zero"), y))
        .ignore_errors()
    ),
    "apply": lambda: _pairs(20).apply(lambda dataset: dataset.skip(4)),
    "window": lambda: _pairs(9).window(2, 1, drop_remainder=True).flat_map(Dataset.zip),
    "unbatch": lambda: _pairs().batch(5).unbatch(),
    "with_options": lambda: _pairs().with_options(_unordered()),
    "snapshot": lambda: _pairs().snapshot(tempfile.mkdtemp(dir=_files().name)),
    "scan": lambda: _pairs().scan(
        IDS[0], lambda total, pair: ((total + pair[0]) % 7, (total, total))
    ),
    "take_while": lambda: _pairs(20).take_while(lambda *pair: _id(*pair) < ROWS),
    "unique": lambda: Dataset.range(ROWS).repeat(2).unique().map(_pair),
    "rejection_resample": lambda: (
        _pairs()
        .repeat()
        .rejection_resample(lambda *pair: _id(*pair) % 2, [0.2, 0.8], [0.5, 0.5], seed=1)
        .map(lambda _, pair: pair)
        .take(ROWS)
    ),
}
BATCHED = {
    "batch": lambda: _pairs(19).batch(BATCH, drop_remainder=True),
    "rebatch": lambda: _pairs().batch(5).rebatch([3, 13]),
    "padded_batch": lambda: _uneven().padded_batch(6).map(_firsts),
    "ragged_batch": lambda: _uneven().ragged_batch(6).map(lambda x, y: _firsts(x.to_tensor(), y)),
    "sparse_batch": lambda: (
        _pairs()
        .map(lambda x, y: x)
        .sparse_batch(6, [1])
        .map(lambda x: (tf.sparse.to_dense(x),) * 2)
    ),
    "group_by_window": lambda: _pairs().group_by_window(
        lambda *pair: _id(*pair) % 3, lambda _, window: window.batch(4), 4
    ),
    "bucket_by_sequence_length": lambda: (
        _uneven().bucket_by_sequence_length(lambda x, y: tf.size(x), [2], [4, 7]).map(_firsts)
    ),
    "split_dataset": lambda: utils.split_dataset(_pairs(20), ROWS, None, True, 1)[0].batch(BATCH),
    "timeseries_dataset_from_array": lambda: utils.timeseries_dataset_from_array(
        IDS[:, 0], IDS, 1, batch_size=BATCH, shuffle=True, seed=1
    ),
    "text_dataset_from_directory": lambda: _from_directory(
        utils.text_dataset_from_directory, tf.strings.to_number
    ),
    "image_dataset_from_directory": lambda: _from_directory(
        utils.image_dataset_from_directory, lambda x: x[:, 0, 0, 0], image_size=(2, 2)
    ),
    "audio_dataset_from_directory": lambda: _from_directory(
        utils.audio_dataset_from_directory, lambda x: x[:, 0, 0] * 2**15
    ),
    "PyDataset": Loader,
    "PyDataset with workers": lambda: Loader(workers=2),
}


def _from_directory(make, number, **options):
    dataset = make(_path("classes"), batch_size=BATCH, seed=1, verbose=False, **options)
    return dataset.map(lambda x, y: (_column(number(x)), _column(y)))


def _examples(run):
    """The counts of each epoch, of an evaluation, and after each batch."""
    if run.backend:
        logs = train(run)["logs"]
        epochs, held_out = [seen(each) for each in logs.values()], seen(logs[0], "val_")
        batches = run.callbacks[0].seen
    else:
        data = run.dataset()
        passes = [[counted([batch]) for batch in data] for _ in range(EPOCHS)]
        running = [list(itertools.accumulate(each)) for each in passes]
        epochs, batches = [each[-1] for each in running], list(itertools.chain(*running))
        held_out = counted(run.dataset())
    # `Trainer` makes batches of its own, so only its epochs compare.
    batches = [] if run.setting.way == "trainer" else batches
    return {"epochs": epochs, "validation": held_out, "batches": batches}


def _case(name, make):
    return Case(
        name,
        also_covers=["save"] if name == "load" else [],
        model=identity,
        compile=lambda: {"optimizer": keras.optimizers.SGD(0.0), "metrics": [Seen()]},
        data=lambda: (IDS, IDS),
        dataset=lambda arrays, rows: make(),
        callbacks=lambda folder: [Batches()],
        program=_examples,
        saves=False,
    )


def _public():
    names = [name for name in vars(Dataset) if not name.startswith("_")]
    found = {name: object() for name in names}
    return found | {k: v for k, v in vars(utils).items() if "dataset" in k.lower()}


FAMILY = Family(
    title="`tf.data` and Keras's dataset utilities",
    public=_public,
    cases=[
        *(_case(name, lambda make=make: make().batch(BATCH)) for name, make in EXAMPLES.items()),
        *(_case(name, make) for name, make in BATCHED.items()),
    ],
    exempt=dict.fromkeys(
        [
            "options",
            "element_spec",
            "cardinality",
            "fingerprint",
            "as_numpy_iterator",
            "reduce",
            "get_single_element",
        ],
        "They give no dataset",
    ),
)
