"""Jobs on drawn pipelines and loaders: see tests/data/test_examples.py."""

import functools
import warnings

import keras
import numpy as np
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from support import pipelines
from support.cases import case_on
from support.pipelines import Seen, identity, seen

_PASSES = 2


@functools.cache
def _model(backend):
    model = GradAccumModel(identity(), backend)
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Seen()], jit_compile=False)
    return model


def _by_fit(backend, train, validation):
    history = _model(backend).fit(train, epochs=_PASSES, validation_data=validation, verbose=0)
    epochs = [{name: logs[n] for name, logs in history.history.items()} for n in range(_PASSES)]
    return [seen(logs) for logs in epochs], [seen(logs, "val_") for logs in epochs]


def _by_trainer(backend, train, validation, rows):
    """A step is `rows` examples, and a validation follows each."""
    task = SupervisedTask(identity, "mse", train, validation, metrics=[Seen()])
    settings = {"global_batch_size": rows, "micro_batch_size": 1, "jit_compile": False}
    settings |= {"train_steps": _PASSES, "eval_steps": 1, "optimizer": keras.optimizers.SGD(0.0)}
    lines = Trainer(task, **settings).train(backend=backend, _observer=Observer()).history
    return [seen(line) for line in lines], [seen(line, "val_") for line in lines]


def _differences(number, backend, folder):
    recipe, own = pipelines.drawn(number), folder / f"rank-{backend.rank}"
    expected = pipelines.plain_passes(recipe, own / "plain", _PASSES)
    # By chance, a pass may hold any of these.
    most = recipe.is_chance and pipelines.plain_passes(recipe.unselected(), own / "all", 1)[0]
    sizes = {size for each in expected for size in backend.all_gather_object(each.total())}
    if min(sizes) < 4:
        return

    def made(name):  # Only the chief looks at a dataset, so the ranks' shuffles are out of step.
        return recipe.made(folder / name, backend.is_chief, backend.shard_dataset)

    found = dict(
        zip(("fit", "its validation"), _by_fit(backend, made("a"), made("b")), strict=True)
    )
    found["evaluate"] = [seen(_model(backend).evaluate(made("c"), verbose=0, return_dict=True))]
    is_even = len(sizes) == 1 and not (most and "filter" in recipe.names)
    if is_even and not recipe.sharded:
        both = _by_trainer(backend, made("d"), made("e"), *sizes)
        found |= dict(zip(("Trainer", "Trainer's validation"), both, strict=True))
    for door, passes in found.items():
        for index, (got, wanted) in enumerate(zip(passes, expected, strict=False)):
            is_right = (
                got <= most and (not is_even or got.total() in sizes) if most else got == wanted
            )
            if not is_right:
                yield f"{number}: {door}, pass {index}: +{got - wanted} -{wanted - got}: {recipe}"


@case_on(("single", 1), ("horovod", 2), ("byteps", 3))
def drawn_pipelines(backend, folder):
    """Each group takes other numbers."""
    numbers = range(backend.size - 1, 3 * pipelines.EXAMPLES, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The ranks read different batches")
        return [line for n in numbers for line in _differences(n, backend, folder / str(n))]


def _pairs():
    ids = np.arange(pipelines.IDS, dtype="float32")[:, None]
    return tf.data.Dataset.from_tensor_slices((ids, ids))


@case_on(("horovod", 2))
def awkward_pipelines(backend, folder):
    """For each, whether two epochs and two validations had every example once, or the error."""
    folder.mkdir(exist_ok=True)
    tf.random.set_seed(None)  # An earlier case's would seed every shuffle.
    shard, ids = backend.shard_dataset, np.arange(pipelines.IDS, dtype="float32")[:, None]
    own_order = np.random.default_rng(backend.rank).permutation(ids)

    def looked_at():
        dataset = shard(_pairs().shuffle(99)).batch(3)
        return dataset if backend.rank or list(dataset) else None

    def generated(ids):
        dataset = tf.data.Dataset.from_generator(lambda: ids, output_signature=tf.TensorSpec([1]))
        return dataset.map(lambda value: (value, value))

    def looked_up(n):
        return (tf.gather(own_order, n),) * 2

    made = {
        "shard after a look": looked_at,
        "shard after other seeds": lambda: shard(_pairs().shuffle(99, backend.rank)).batch(3),
        "shard by hand": lambda: _pairs().shuffle(99).shard(2, backend.rank).batch(3),
        "shard of a generator": lambda: shard(generated(ids).shuffle(9)).batch(3),
        "file cache": lambda: _pairs().cache(str(folder / "all")).shuffle(99).batch(5),
        "file cache of a shard": lambda: shard(_pairs()).cache(str(folder / "part")).batch(5),
        "map with other arrays": lambda: tf.data.Dataset.range(len(ids)).map(looked_up).batch(5),
        "shard of other arrays": lambda: shard(tf.data.Dataset.from_tensor_slices(own_order)),
        "shard of a shuffled generator": lambda: shard(generated(own_order)).batch(3),
        "shard of a chance split": lambda: shard(_pairs().shuffle(99, None, False).skip(4)),
    }
    once, found = pipelines.counted([(ids, ids)]), {}
    for name, make in made.items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ranks read different batches")
                dataset = make()
                found[name] = _by_fit(backend, dataset, dataset) == ([once] * _PASSES,) * 2
        except ConfigError as error:
            found[name] = str(error)
    return found
