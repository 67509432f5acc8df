"""A tf.distribute script of many cases. Each takes a strategy, and returns what it found.

Under the default strategy, in one process, a case gives the reference for the other strategies.
"""

import functools
import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

Policy = tf.data.experimental.AutoShardPolicy
BATCH = 12
# The last batch has one example, so all replicas but one get none of it.
X = np.random.default_rng(0).normal(size=(25, 3)).astype("float32")
Y = (X @ [[1.0], [-2.0], [0.5]]).astype("float32")


def pairs(policy=Policy.AUTO, rows=slice(None), batch=BATCH):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(batch).with_options(options)


def process_index():
    return json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]


def small_model(built=True):
    """Each process draws other weights, and rank 0 draws the reference's."""
    start = keras.initializers.RandomNormal(stddev=0.5, seed=1 + process_index())
    layers = [keras.layers.Dense(n, "tanh", kernel_initializer=start) for n in (4, 1)]
    return keras.Sequential([keras.Input((3,))] * built + layers)


def replica_id():
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def train(strategy, model, optimizer, data, metric=None):
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            errors = tf.reduce_sum((model(x, training=True) - y) ** 2, 1)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
            scaled = optimizer.scale_loss(loss)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(scaled, weights), weights, strict=True))
        if metric:
            metric.update_state(errors)
        return loss

    @tf.function(reduce_retracing=True)
    def step(batch):
        return strategy.reduce("SUM", strategy.run(on_replica, batch), axis=None)

    return [float(step(batch)) for batch in strategy.experimental_distribute_dataset(data)]


def custom_loop(strategy):
    with strategy.scope():
        model, metric = small_model(built=False), keras.metrics.Mean()
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5)
    losses = train(strategy, model, optimizer, pairs(), metric)
    mean = float(metric.result())
    metric.reset_state()
    counts = [int(optimizer.iterations.numpy()), float(metric.count.numpy())]
    return {"weights": model.get_weights(), "losses": losses, "mean": mean, "counts": counts}


def moving_mean(strategy):
    """Keras 3 gives it no aggregation, so it would be of one replica's examples."""
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.5)])
        optimizer = keras.optimizers.SGD(0.1)
    train(strategy, model, optimizer, pairs(rows=slice(24)))
    return model.layers[0].moving_mean.numpy()


def loss_scaling(strategy):
    """One example overflows, on one replica, and all of them skip that step."""
    with strategy.scope():
        model = small_model()
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 4.0)
        optimizer.build(model.trainable_variables)
    y = np.where(np.arange(24)[:, None] == 11, np.inf, Y[:24]).astype("float32")
    train(strategy, model, optimizer, tf.data.Dataset.from_tensor_slices((X[:24], y)).batch(BATCH))
    return {"weights": model.get_weights(), "scale": optimizer.dynamic_scale.numpy()}


def sparse_gradients(strategy):
    with strategy.scope():
        table = keras.layers.Embedding(5, 1, embeddings_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        optimizer = keras.optimizers.SGD(0.1)
    data = tf.data.Dataset.from_tensor_slices((np.arange(25, dtype="int32") % 4, Y)).batch(BATCH)
    train(strategy, model, optimizer, data)
    return model.get_weights()


def collectives(strategy):
    def on_replica(rows):
        context = tf.distribute.get_replica_context()
        own = tf.cast(replica_id() + 1, tf.float32)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(own)
            total = context.all_reduce("SUM", own * own)
            joined = context.all_gather(tf.fill([1, 2], own), axis=1)
        gradients = [tape.gradient(total, own), tape.gradient(joined, own)]
        return total, context.all_reduce("MEAN", {"a": own}), joined, gradients

    def everything():
        rows = strategy.experimental_distribute_values_from_function(
            lambda c: tf.fill([c.replica_id_in_sync_group + 1], float(c.replica_id_in_sync_group))
        )
        return {
            "local": strategy.experimental_local_results(strategy.run(on_replica, (rows,))),
            "gathered": strategy.gather(rows, axis=0),
            "sum": strategy.reduce("SUM", rows, axis=0),
            "mean": strategy.reduce("MEAN", rows, axis=0),
        }

    found = {"eager": everything(), "graph": tf.function(everything)()}
    return tf.nest.map_structure(lambda tensor: tensor.numpy().tolist(), found)


def aggregation(strategy):
    kinds = ("SUM", "MEAN", "ONLY_FIRST_REPLICA")
    with strategy.scope():
        made = {
            f"{when} {kind}": tf.Variable(
                0.0,
                aggregation=tf.VariableAggregation[kind],
                synchronization=tf.VariableSynchronization[when],
            )
            for when in ("ON_WRITE", "ON_READ")
            for kind in kinds
        }

    def add():
        for variable in made.values():
            variable.assign_add(tf.cast(replica_id() + 1, tf.float32))

    strategy.run(add)
    tf.function(lambda: strategy.run(add))()
    added = {name: float(variable.numpy()) for name, variable in made.items()}
    for variable in made.values():
        variable.assign(6.0)
    return added, [float(tf.identity(variable)) for variable in made.values()]


def metric_arithmetic(strategy):
    """R2Score's `result` subtracts, multiplies and compares its variables."""
    with strategy.scope():
        score, total = keras.metrics.R2Score(), keras.metrics.Sum()
    for x, y in strategy.experimental_distribute_dataset(pairs(rows=slice(24))):
        strategy.run(lambda x, y: score.update_state(y, x[:, :1]), (x, y))
        strategy.run(total.update_state, (y,))
    read = total.total
    return [float(value) for value in (score.result(), read * 2, read - 1, read**2, -read)]


def shard_policies(strategy):
    folder = Path(sys.argv[1]) / f"files-{process_index()}"
    folder.mkdir()
    for index in range(strategy.num_replicas_in_sync):
        (folder / f"{index}.txt").write_text("\n".join(str(10 * index + n) for n in range(2)))
    lines = tf.data.Dataset.from_tensor_slices(sorted(map(str, folder.iterdir())))
    lines = lines.flat_map(tf.data.TextLineDataset).map(tf.strings.to_number)

    def steps(distributed):
        return [strategy.gather(batch, 0).numpy().tolist() for batch in distributed]

    found = {}
    for policy in (Policy.AUTO, Policy.FILE, Policy.DATA, Policy.OFF):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policy
        data = lines.batch(strategy.num_replicas_in_sync).with_options(options)
        found[policy.name] = steps(strategy.experimental_distribute_dataset(data))

    def own(context):
        numbers = tf.data.Dataset.range(5)
        return numbers.shard(context.num_input_pipelines, context.input_pipeline_id).batch(1)

    distributed = strategy.distribute_datasets_from_function(own)

    @tf.function
    def total():
        so_far = tf.constant(0, tf.int64)
        for batch in distributed:
            so_far += strategy.reduce("SUM", batch, axis=0)
        return so_far

    return found | {"function": steps(distributed), "total": int(total())}


def checkpoint(strategy):
    """Trains on from a checkpoint, as the reference does from its own."""

    def made():
        with strategy.scope():
            parts = {"model": small_model(), "optimizer": keras.optimizers.Adam(0.1)}
            parts["optimizer"].build(parts["model"].trainable_variables)
            seen = tf.Variable(
                0.0,
                aggregation=tf.VariableAggregation.SUM,
                synchronization=tf.VariableSynchronization.ON_READ,
            )
            return tf.train.Checkpoint(**parts, seen=seen)

    first, second = made(), made()
    train(strategy, first.model, first.optimizer, pairs(rows=slice(BATCH)))
    strategy.run(lambda: first.seen.assign_add(6.0 / strategy.num_replicas_in_sync))
    folder = Path(sys.argv[1]) / f"checkpoint-{process_index()}"
    second.restore(tf.train.CheckpointManager(first, folder, 1).save()).assert_consumed()
    train(strategy, second.model, second.optimizer, pairs(rows=slice(BATCH, 24)))
    return {"weights": second.model.get_weights(), "seen": second.seen.numpy()}


def compiled(strategy, built=True):
    with strategy.scope():
        model = small_model(built)
        metrics = [keras.metrics.MeanAbsoluteError(), TargetSum()]
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", metrics=metrics)
    return model


@keras.saving.register_keras_serializable()
class TargetSum(keras.metrics.Sum):
    """Unlike a mean, it shows if a replica is counted twice."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true)


def fit(strategy):
    model = compiled(strategy, built=False)
    predicted = model.predict(X, verbose=0)
    model.fit(X, Y, BATCH, epochs=2, shuffle=False, validation_data=pairs(), verbose=0)
    history = model.history.history
    with strategy.scope():
        model.fit(strategy.experimental_distribute_dataset(pairs()), verbose=0)
    scores = model.evaluate(pairs(), verbose=0)
    if process_index() == 0:  # Neither is a collective.
        model.save(path := Path(sys.argv[1]) / "model.keras")
        loaded = keras.saving.load_model(path)
        assert loaded.optimizer.iterations.numpy() == 9
        np.testing.assert_allclose(loaded.predict(X, verbose=0), model.predict(X, verbose=0), 1e-5)
    train(strategy, model, model.optimizer, pairs(rows=slice(BATCH)))
    return {"before": predicted, "history": history, "scores": scores, "after": model.get_weights()}


def metric_after_evaluate(strategy):
    with strategy.scope():
        model, total = small_model(), TargetSum()
        model.compile("sgd", "mse", metrics=[total])
    loss, score = model.evaluate(pairs(), verbose=0)
    np.testing.assert_allclose(total.result(), score, 1e-6)
    np.testing.assert_allclose(list(model.get_metrics_result().values()), [loss, score], 1e-5)
    return score


def fit_own_shards(strategy):
    def own(context):
        rows = slice(context.input_pipeline_id, 24, context.num_input_pipelines)
        return pairs(rows=rows, batch=context.get_per_replica_batch_size(BATCH)).repeat()

    model = compiled(strategy)
    model.fit(strategy.distribute_datasets_from_function(own), steps_per_epoch=3, verbose=0)
    processes = (
        len(strategy.cluster_resolver.cluster_spec().as_dict()["worker"])
        if strategy.cluster_resolver
        else 1
    )
    model.fit(pairs(Policy.OFF, slice(process_index(), 24, processes)), verbose=0)
    return {"weights": model.get_weights(), "steps": model.optimizer.iterations.numpy()}


def fit_own_train_step(strategy):
    class Own(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(tf.abs(self(x) - y)[:, 0])
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    with strategy.scope():
        model = Own([keras.Input((3,)), *small_model().layers])
        model.compile(keras.optimizers.SGD(0.1))
    model.fit(pairs(rows=slice(24)), verbose=0)
    return model.get_weights()


def xla(strategy):
    """What the step is told of XLA: by default, when it is refused, and when lengths vary."""

    def choice(data, **options):
        with strategy.scope():
            model = small_model()
            model.compile("sgd", "mse", **options)
        found = []

        class Asks(keras.callbacks.Callback):
            def on_test_begin(self, logs=None):
                found.append(self.model.step_cache.learner._jit_compile)

        model.evaluate(data, verbose=0, callbacks=[Asks()])
        return found[0]

    unknown = tf.data.Dataset.from_generator(lambda: [(X, Y)], (tf.float32, tf.float32))
    return [choice(pairs()), choice(pairs(), jit_compile=False), choice(unknown)]


def fit_resumes(strategy):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def run(*more):
        model, callbacks = compiled(strategy), keras.callbacks
        saving = [callbacks.BackupAndRestore(f"{folder}/backup"), callbacks.ModelCheckpoint(path)]
        return model.fit(pairs(), epochs=4, verbose=0, callbacks=[*saving, *more]).epoch, model

    folder = sys.argv[1]
    path = f"{folder}/latest.keras"
    stopped = error_of(lambda: run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)))
    assert "InterruptedError" in stopped, stopped
    epochs, model = run()
    saved = keras.saving.load_model(path, compile=False) if process_index() == 0 else model
    return {"epochs": epochs, "weights": model.get_weights(), "saved": saved.get_weights()}


def keras_2(strategy):
    """tf_keras trains with its own `fit`, on the strategy."""
    import tf_keras

    with strategy.scope():
        start = tf_keras.initializers.RandomNormal(stddev=0.5, seed=1 + process_index())
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer=start)])
        model.compile(tf_keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    data = pairs(Policy.DATA, slice(24))
    saving = tf_keras.callbacks.ModelCheckpoint(f"{sys.argv[1]}/keras2", save_weights_only=True)
    history = model.fit(data, epochs=2, verbose=0, callbacks=[saving]).history
    with strategy.scope():
        model.compile(tf_keras.optimizers.legacy.SGD(0.1, momentum=0.9), "mse")
    model.fit(data, verbose=0)
    scores = [model.evaluate(data, verbose=0), model.predict(X, BATCH, verbose=0)]
    return {"weights": model.get_weights(), "history": history, "scores": scores}


def example_loop(strategy):
    from support.shared_job import example

    names = example("tf_distribute_loop.py", "--epochs=2")
    return {"weights": names["model"].get_weights(), "accuracy": float(names["accuracy"].result())}


def facts(strategy):
    resolver = strategy.cluster_resolver
    experimental = tf.distribute.experimental.MultiWorkerMirroredStrategy(
        tf.distribute.experimental.CollectiveCommunication.RING
    )
    return {
        "config": json.loads(os.environ["TF_CONFIG"]),
        "task": (resolver.task_type, resolver.task_id, resolver.cluster_spec().as_dict()),
        "replicas": [strategy.num_replicas_in_sync, experimental.num_replicas_in_sync],
    }


def mistakes(strategy):
    outside = functools.partial(train, strategy, small_model(), keras.optimizers.SGD(), pairs())
    return {
        "mirrored": error_of(tf.distribute.MirroredStrategy),
        "devices": error_of(lambda: tf.distribute.MirroredStrategy(["CPU:0"])),
        "servers": error_of(lambda: tf.distribute.ParameterServerStrategy(None)),
        "outside": error_of(outside),
    }


CASES = [
    custom_loop,
    moving_mean,
    loss_scaling,
    sparse_gradients,
    collectives,
    aggregation,
    metric_arithmetic,
    shard_policies,
    checkpoint,
    fit,
    metric_after_evaluate,
    fit_own_shards,
    fit_own_train_step,
    xla,
    fit_resumes,
    keras_2,
    example_loop,
    facts,
    mistakes,
]

if __name__ == "__main__":
    import neurst_like
    from support import shared_job

    backend = neurst_like.get_backend()
    mirrored = backend.name == "mirrored"
    strategy = (
        tf.distribute.MirroredStrategy if mirrored else tf.distribute.MultiWorkerMirroredStrategy
    )()
    if mirrored:
        assert tf.distribute.MultiWorkerMirroredStrategy() is strategy
    cases = {case.__name__: functools.partial(case, strategy) for case in CASES}
    shared_job.record(backend, cases, Path(sys.argv[1]))
