"""A library script, for any backend."""

import contextlib
import itertools
import tempfile
import warnings

import keras
import tensorflow as tf
from compat.keras_fit import problems
from compat.keras_fit.problems import CLASS_WEIGHT, CLASSES, FEATURES, QUIET

import neurst_like
from support.shared_job import example, record_script

backend = neurst_like.get_backend()
rank, processes = backend.topology.rank, backend.topology.processes
examples = tf.data.Dataset.from_tensor_slices((FEATURES, CLASSES))
with backend.scope():
    model = neurst_like.GradAccumModel(problems.classifier(rank), update_cycle=4)
    problems.compile_classifier(model, jit_compile=False)
initial = model.get_weights()


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return FEATURES[8 * index : 8 * index + 8], CLASSES[8 * index : 8 * index + 8]


def fitted(data, validation, epochs=2, **options):
    """Ranks start from different weights."""
    model.set_weights(initial)
    options |= {"class_weight": CLASS_WEIGHT, "validation_data": validation}
    history = model.fit(*data, epochs=epochs, **options, **QUIET)
    return {"weights": model.get_weights(), "history": history.history}


def library_example():
    names = example("library.py", "--epochs=2")
    return names["model"].get_weights()


def arrays():
    return fitted([FEATURES, CLASSES, 8], (FEATURES, CLASSES))


def dataset():
    return fitted([examples.batch(8)], examples.batch(5))


def py_dataset():
    return fitted([Batches(workers=2)], Batches())


def shards():
    """On two ranks, five batches on one and four on the other."""
    mine = backend.shard_dataset(examples.take(9)).batch(2 // processes).prefetch(1)
    return fitted([mine], mine)


def unseeded():
    return differing(examples.shuffle(len(FEATURES), seed=rank))


def other_arrays():
    return differing(tf.data.Dataset.from_tensor_slices((FEATURES[::-1], CLASSES[::-1])))


def differing(other):
    """All ranks but 0 read `other`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = fitted([(other if rank else examples).batch(8)], examples.batch(8))
    return found, sum("rank 0's are sent" in str(warning.message) for warning in caught)


def stopped():
    """Only the last rank has a callback, which stops after the first batch."""
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", True)
    )
    callbacks = [stop] if rank == processes - 1 else []
    return fitted([examples.batch(8)], examples.take(8).batch(8), callbacks=callbacks)


def resumed():
    """Every rank fails in the second epoch, and then goes on from rank 0's backup."""

    def fail(*_, **__):
        if next(calls) == 5:
            raise MemoryError

    calls = itertools.count(1)
    with tempfile.TemporaryDirectory() as folder:
        backup = keras.callbacks.BackupAndRestore(folder, save_freq=1)
        failing = keras.callbacks.LambdaCallback(on_train_batch_end=fail)
        data = ([FEATURES, CLASSES, 8], (FEATURES, CLASSES))
        with contextlib.suppress(MemoryError):
            fitted(*data, callbacks=[backup, failing])
        return fitted(*data, callbacks=[backup])


def on_batches():
    """Ranks start from different weights. At the end, all but rank 0 get others again."""
    with backend.scope():
        own = neurst_like.GradAccumModel(problems.classifier(rank))
        problems.compile_classifier(own, jit_compile=False)
    found = problems.on_batches(own)
    own.set_weights([array + rank for array in own.get_weights()])
    return found, own.test_on_batch(FEATURES, CLASSES)


def split_by_hand():
    with contextlib.suppress(neurst_like.TrainingError):
        return model.fit(FEATURES[rank::processes], CLASSES[rank::processes], **QUIET) and "trained"


def tagger():
    with backend.scope():
        wrapped = neurst_like.GradAccumModel(problems.tagger(), update_cycle=4)
        return problems.train_tagger(wrapped, jit_compile=False)


def compiled_already():
    with backend.scope():
        own = problems.compile_classifier(problems.classifier(rank))
    arguments = {"class_weight": CLASS_WEIGHT, "validation_data": (FEATURES, CLASSES), **QUIET}
    wrapped = neurst_like.GradAccumModel(own, update_cycle=4)
    history = wrapped.fit(FEATURES, CLASSES, 8, epochs=2, **arguments).history
    return {"weights": own.get_weights(), "history": history}


def stock_fit():
    """Each process trains on its part of a batch of 8."""
    with backend.scope():
        own = problems.classifier()
        optimizer = backend.wrap_optimizer(keras.optimizers.SGD(0.5))
        own.compile(optimizer, "crossentropy")
    if rank:
        optimizer.learning_rate = 9.0
    batches = backend.shard_dataset(examples.take(16)).batch(8 // processes)
    own.fit(batches, epochs=2, class_weight=CLASS_WEIGHT, **QUIET)
    return own.get_weights()


cases = [arrays, dataset, py_dataset, shards, unseeded, other_arrays, stopped, resumed, on_batches]
record_script(
    backend, [*cases, split_by_hand, tagger, compiled_already, stock_fit, library_example]
)
