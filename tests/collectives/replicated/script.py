"""Scripts for two ranks that would drift apart if left alone. The last one does, at its end."""

import warnings

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow.keras import callbacks as hvd_callbacks

import neurst_like
from neurst_like.collectives.replicated import watch
from support.shared_job import record_script

hvd.init()
backend, rank = neurst_like.get_backend(), hvd.rank()
X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
x, y = X[rank::2], Y[rank::2]
WRAPPERS = {"library": backend.wrap_optimizer, "horovod": hvd.DistributedOptimizer}


def network(seed, *middle, built=True):
    """Its first layer is frozen."""
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh", trainable=False), *middle, keras.layers.Dense(1)]
    return keras.Sequential([keras.Input([3])] * built + layers)


def fit(model, optimizer, callbacks=(), x=x, y=y):
    """One step an epoch."""
    model.compile(optimizer, "mse")
    history = model.fit(x, y, len(x), 3, 0, list(callbacks), shuffle=False).history
    return {"weights": model.get_weights(), "loss": history["loss"]}


def descend(model, steps, reduce="tape", optimizer=None, x=x, y=y):
    optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.5)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        tape = hvd.DistributedGradientTape(tape) if reduce == "tape" else tape
        gradients = tape.gradient(loss, model.trainable_variables)
        if reduce == "by hand":
            gradients = [tf.clip_by_value(hvd.allreduce(g), -9, 9) for g in gradients]
        optimizer.apply(gradients, model.trainable_variables)

    for _ in range(steps):
        step()
    return model.get_weights()


def sgd():
    return keras.optimizers.SGD(0.1)


def error_of(function):
    try:
        function()
    except (neurst_like.TrainingError, tf.errors.OpError) as error:
        return str(error)


def unshared_start():
    found = {name: fit(network(rank), wrap(sgd())) for name, wrap in WRAPPERS.items()}
    found["unbuilt"] = fit(network(rank, built=False), hvd.DistributedOptimizer(sgd()))
    found["loop"] = {"weights": descend(network(rank), 1, None, backend.wrap_optimizer(sgd()))}
    return found | {"alone": fit(network(0), sgd(), x=X, y=Y)}


def chiefs_callbacks():
    def callbacks():
        def stop(epoch, logs):
            stopper.model.stop_training = epoch == 1

        stopper = keras.callbacks.LambdaCallback(on_epoch_end=stop)
        return [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / 3**epoch), stopper]

    own = callbacks if rank == 0 else list
    found = {name: fit(network(0), wrap(sgd()), own()) for name, wrap in WRAPPERS.items()}
    return found | {"alone": fit(network(0), sgd(), callbacks(), X, Y)}


def batch_norm():
    def normalised(**options):
        return network(0, keras.layers.BatchNormalization(momentum=0.5, **options))

    found = {name: fit(normalised(), wrap(sgd()))["weights"] for name, wrap in WRAPPERS.items()}
    found["tape"] = descend(normalised(center=False, scale=False), 3)
    found["synchronized"] = fit(normalised(synchronized=True), backend.wrap_optimizer(sgd()))
    return found | {"alone": fit(normalised(), sgd(), x=X, y=Y)}


def adapted_on_shards():
    def predictions(wrap, *callbacks):
        scale, lookup = keras.layers.Normalization(), keras.layers.IntegerLookup()
        scale.adapt(x)
        lookup.adapt([rank, 5, 5])
        inputs = keras.Input([3])
        ids = keras.ops.cast(lookup(keras.ops.cast(inputs, "int64")), "float32")
        model = keras.Model(inputs, keras.layers.Dense(1)(scale(inputs) + ids))
        model.predict(X, verbose=0)
        fit(model, wrap(sgd()), callbacks)
        return model.predict(X, verbose=0)

    broadcast = hvd_callbacks.BroadcastGlobalVariablesCallback(0)
    return [predictions(backend.wrap_optimizer), predictions(hvd.DistributedOptimizer, broadcast)]


def local_layer():
    model = network(rank, keras.layers.Dense(2))
    optimizer = hvd.PartialDistributedOptimizer(sgd(), local_layers=model.layers[1])
    return fit(model, optimizer)["weights"]


def joined():
    model, optimizer = network(0), keras.optimizers.SGD(0.1, momentum=0.5)
    descend(model, 2 + 2 * rank, optimizer=optimizer)
    before = model.get_weights()
    hvd.join()
    return before, model.get_weights(), descend(model, 2, optimizer=optimizer)


def uneven_fit():
    model = network(0)
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    model.fit(x[: 2 + rank], y[: 2 + rank], 1, 2, 0)
    hvd.join()
    return model.get_weights()


def broadcast_late_and_chief_goes_on_alone():
    """Both are usual, and the job must not hold them against the script as it ends."""
    model = network(rank)
    descend(model, 1)
    hvd.broadcast_variables(model.variables, 1)
    weights = descend(model, 2)
    model.weights[-1].assign([7.0 * rank])
    return weights


def apart_on_purpose():
    descend(network(0), 1, "by hand")  # Of the same shapes, which must not hide the next.
    with warnings.catch_warnings(record=True, action="always") as caught:
        broadcast = hvd_callbacks.BroadcastGlobalVariablesCallback(0)
        weights = fit(network(rank), sgd(), [broadcast])["weights"]
    return weights, sum("drift apart" in str(each.message) for each in caught)


def nothing_has_drifted():
    return error_of(lambda: watch.require_last_updates_equal(backend.peers))


def mistakes():
    model = network(0)

    def own_rate():
        change = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: model.optimizer.learning_rate.assign(0.1 + rank)
        )
        fit(model, backend.wrap_optimizer(sgd()), [change])

    def left_out():
        model = network(rank)
        hvd.broadcast_variables(model.trainable_variables, 0)
        fit(model, hvd.DistributedOptimizer(sgd()))

    errors = error_of(own_rate), error_of(left_out)
    hvd.broadcast_variables(model.variables, 0)
    return errors


fits = [unshared_start, chiefs_callbacks, batch_norm, adapted_on_shards, local_layer]
loops = [joined, uneven_fit, broadcast_late_and_chief_goes_on_alone, apart_on_purpose]
record_script(backend, [*fits, *loops, nothing_has_drifted, mistakes])
descend(network(rank, keras.layers.Dense(2, name="forgotten")), 2, "by hand")
