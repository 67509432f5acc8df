"""What each process does for test_optimizer.py: see support.shared_job."""

import functools
import hashlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

from neurst_like import ConfigError, GradAccumModel, TrainingError, hvd
from neurst_like.checkpoints import format
from neurst_like.checkpoints.state import sha256_of
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import Finish, Update
from neurst_like.step.graphs.xla import running_eagerly
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.compression import PowerSGD
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.parameters import ShardedParameters
from neurst_like.step.transforms.pruning import Pruning
from support import own_models, table_models
from support.cases import Spy
from support.problems import Problem, random

DATA = random(29, 12), random(29, 1, seed=1)
EXACT = {"exact": True, "micro_batch_size": 2}


def net():
    """Has kernels that are split, one of them of three axes, and others that stay whole."""
    return keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(64, "tanh", use_bias=False, kernel_regularizer="l2", name="regularised"),
            layers.Dense(21, "tanh", name="odd"),
            layers.Dense(16, use_bias=False, kernel_constraint="unit_norm", name="constrained"),
            layers.EinsumDense("ab,bcd->acd", (7, 8), name="cube"),
            layers.Flatten(name="flat"),
            layers.Dense(1, use_bias=False, name="head"),
        ],
        name="net",
    )


class OwnCounts(optimizers.Optimizer):
    """Keeps a scalar for each weight, which nothing but its update links to that weight."""

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable((), name=f"sum{n}") for n in range(len(variables))]

    def total(self, variable):
        return self.sums[self._get_variable_index(variable)]

    def update_step(self, gradient, variable, learning_rate):
        total = self.total(variable)
        self.assign_add(total, ops.sum(gradient**2))
        self.assign_sub(variable, learning_rate * gradient / ops.sqrt(total + 1e-6))


class OneCount(OwnCounts):
    def total(self, variable):
        return self.sums[0]


class Lookahead(optimizers.SGD):
    """Uses its slots outside `update_step`, and so for weights that a replica doesn't own."""

    def build(self, variables):
        super().build(variables)
        self.slow = self.add_optimizer_variables(variables, "slow")

    def apply(self, grads, trainable_variables):
        super().apply(grads, trainable_variables)
        for slow, weight in zip(self.slow, trainable_variables, strict=True):
            slow.assign((slow + weight) / 2)


def adamw():
    schedule = optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    optimizer = optimizers.AdamW(schedule, 0.1, use_ema=True, ema_momentum=0.5)
    optimizer.exclude_from_weight_decay(var_names=["odd/kernel", "bias"])
    return optimizer


def several():
    by_path = {".*odd.*": optimizers.Lamb(0.01)}
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(0.01, global_clipnorm=0.1), by_path)
    )


def overwriting():
    return optimizers.SGD(0.1, 0.9, True, use_ema=True, ema_overwrite_frequency=2, clipvalue=0.01)


def overflowing():
    return optimizers.LossScaleOptimizer(optimizers.Adam(0.01), initial_scale=2.0**18)


STOCK = (
    *("SGD", "RMSprop", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl", "Lion"),
    *("ScheduleFreeAdamW", "Lamb", "Adafactor", "Muon"),
)
OPTIMIZERS = {
    **{name: functools.partial(getattr(optimizers, name), 0.01) for name in STOCK},
    **{make.__name__: make for make in (adamw, several, overwriting, overflowing)},
    "custom": lambda: OwnCounts(0.1),
}
# For each: the optimizer, and other settings.
RECIPES = {
    "adamw": (adamw, {"clip_norm": 0.5}),
    "several": (several, {}),
    "pruned": (lambda: optimizers.Adam(0.01), {"pruning": Pruning(frequency=2), "clip_value": 0.1}),
    "clipnorm": (
        lambda: optimizers.RMSprop(0.01, clipnorm=0.1, loss_scale_factor=8.0),
        {"freeze_variables": "cube", "bucket_megabytes": 0.001, "jit_compile": True},
    ),
    "loss_scale": (overflowing, {"precision": "mixed_float16"}),
}


def every_optimizer(backend, folder):
    """For each, its variables and the weights after eager updates, with sharding and without."""
    return {
        name: [_updated(make(), backend, shard) for shard in (True, False)]
        for name, make in OPTIMIZERS.items()
    }


def _applier(model, optimizer, backend, shard, use_xla=False, **options):
    """A function that applies the gradients which its argument computes."""
    kind = ShardedParameters if shard and backend.size > 1 else Parameters
    parameters = kind(model, backend, StepOptions(**options))
    parameters.build(optimizer, model.weights)

    def apply(gradients):
        def compute(local):
            return Update(gradients=list(zip(model.weights, gradients(), strict=True))), {}

        parameters.apply(Finish(optimizer=optimizer), compute, use_xla)

    return apply


def _updated(optimizer, backend, shard):
    with backend.scope():
        model = own_models.seeded(net)
    apply = _applier(model, optimizer, backend, shard, clip_norm=5.0)
    with running_eagerly(True):
        for step in range(3):
            apply(
                lambda step=step: [tf.constant(random(*w.shape, seed=step)) for w in model.weights]
            )
    optimizer.finalize_variable_values(model.weights)
    return [sha256_of([v]) for v in (*model.weights, *optimizer.variables)], _share(optimizer)


def regrouped(backend, folder):
    """Optimizers that start with a product, which Grappler and XLA may join to the mean's."""
    makers = {
        "plain": lambda: optimizers.SGD(0.1),
        "nesterov": lambda: optimizers.SGD(0.1, 0.9, True),
        "clipped": lambda: optimizers.SGD(0.1, global_clipnorm=0.3),
        "lion": lambda: optimizers.Lion(0.1),
    }
    return {
        f"{name}, XLA {xla}": [_traced(make(), backend, shard, xla) for shard in (True, False)]
        for name, make in makers.items()
        for xla in (False, True)
    }


def _traced(optimizer, backend, shard, xla):
    model = own_models.seeded(net)
    apply = _applier(model, optimizer, backend, shard, xla)

    @tf.function(autograph=False)
    def step(totals, per_weight):
        apply(lambda: [total * per_weight for total in totals])

    for seed in range(3):
        step([random(*w.shape, seed=seed) for w in model.weights], tf.constant(1 / 12))
    return sha256_of([*model.weights, *optimizer.variables])


def _share(optimizer):
    """How much of the optimizer's state this process's first replica holds."""
    slots = [slot for slot in optimizer.variables if len(slot.shape)]
    storage = [part for slot in slots for part in (slot.value, *_parts(slot)[:1])]
    whole = sum(slot.shape.num_elements() for slot in slots)
    return sum(part.numpy().size for part in storage) / max(1, whole)


def trained(recipe, backend, folder, **settings):
    """The final weights, the last checkpoint's arrays, and the share of the state held here."""
    optimizer, own = RECIPES[recipe]
    spy, settings = Spy(), {"shard_optimizer": True, "train_steps": 4, **own, **settings}
    result = Problem(net, DATA, optimizer).train(folder, callbacks=[spy], **settings)
    saved = format.read(folder / f"checkpoints/{result.step}").arrays
    backend.barrier()
    return {
        "hash": result.weights_sha256,
        "weights": result.model.get_weights(),
        "state": {name: saved[name] for name in saved if name.startswith(("model", "optimizers"))},
        "share": _share(spy.optimizer),
    }


def _parts(slot):
    return list(shards.of(slot).local) if shards.of(slot) else []


def compressed(backend, folder):
    train = functools.partial(Problem(net, DATA).train, compression=PowerSGD(1))
    return [train(shard_optimizer=on).weights_sha256 for on in (True, False)]


def not_finite(backend, folder):
    """The loss is finite, so only the scattered gradient shows the fault."""

    def model():
        root = layers.Lambda(lambda x: ops.sqrt(ops.abs(x)))
        zero = layers.Dense(16, use_bias=False, kernel_initializer="zeros", name="zero")
        return keras.Sequential([keras.Input((12,)), zero, root])

    with pytest.raises(TrainingError) as error:
        Problem(model, DATA).train(shard_optimizer=True)
    return str(error.value)


def refusals(backend, folder):
    found = []
    for optimizer, callbacks in [
        (OneCount(0.1), []),
        (Lookahead(0.1), []),
        (adamw(), [keras.callbacks.SwapEMAWeights()]),
    ]:
        problem = Problem(net, DATA, lambda optimizer=optimizer: optimizer)
        with pytest.raises(ConfigError) as error:
            problem.train(shard_optimizer=True, callbacks=callbacks)
        found.append(str(error.value))
    return found


def _scaled_teacher():
    return own_models.compiled(own_models.MeanTeacher, optimizer=overflowing)()


OWN_STEPS = {
    **{name: own_models.MODELS[name][0] for name in ("gan", "sharpness_aware")},
    "scaled_teacher": _scaled_teacher,
}


def own_step(name, backend, folder):
    learner, logs = own_models.bare_epoch(
        OWN_STEPS[name], own_models.POINTS, backend, shard_optimizer=True, **EXACT
    )
    weights = b"".join(array.tobytes() for array in learner.model.get_weights())
    return hashlib.sha256(weights).hexdigest(), logs


def scattered_own_step(backend, folder):
    """In float mode, where the gradients of an own step are reduce-scattered."""
    options = {"shard_optimizer": True, "update_cycle": 4, "clip_norm": 0.1}
    build = own_models.compiled(own_models.OwnStep.around(net), optimizer=overflowing)
    return own_models.bare_epoch(build, DATA, backend, **options)[0].model.get_weights()


def tables(backend, folder, **settings):
    """Sparse updates of three tables, beside dense layers, under one global norm."""
    result = table_models.train(clip_norm=0.5, jit_compile=False, shard_optimizer=True, **settings)
    return {"hash": result.weights_sha256, "dense": result.model.get_layer("hidden").get_weights()}


def horovods_callbacks(backend, folder):
    """One broadcasts the optimizer's slots, and the other scales its momentum."""
    hvd.init()
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda e: 0.5**e, staircase=False),
    ]
    problem = Problem(net, DATA, lambda: optimizers.SGD(0.1, 0.9))
    return problem.train(shard_optimizer=True, callbacks=callbacks, **EXACT).weights_sha256


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


def fit(backend, folder):
    """An epoch unsharded, an epoch sharded that is backed up, and one more from that backup."""

    def wrapped(**options):
        with backend.scope():
            model = own_models.seeded(net)
            model.compile(optimizers.Adam(0.01), "mse", jit_compile=False)
        GradAccumModel(model, **EXACT).fit(*DATA, batch_size=10, verbose=0)
        return GradAccumModel(model, shard_optimizer=True, **EXACT)

    def run(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(folder / "backup")
        model.fit(*DATA, batch_size=10, epochs=2, verbose=0, callbacks=[backup, *callbacks])

    with pytest.raises(InterruptedError):
        run(wrapped(), Interrupt())
    backend.barrier()
    run(model := wrapped())
    path = folder / f"{backend.rank}.keras"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save(path)
        opened = keras.saving.load_model(path)
    np.testing.assert_equal(opened.get_weights(), model.get_weights())
    refused = []
    for misuse in [
        lambda: model.model.fit(*DATA, verbose=0),
        lambda: GradAccumModel(model.model).fit(*DATA, verbose=0),
        lambda: model.optimizer.variables[-1].numpy(),
    ] * (backend.size > 1):
        with pytest.raises(ConfigError) as error:
            misuse()
        refused.append(str(error.value))
    return model.get_weights(), [str(warning.message) for warning in caught], refused


CASES = {
    **{f"float-{name}": functools.partial(trained, name, update_cycle=3) for name in RECIPES},
    **{f"exact-{name}": functools.partial(trained, name, **EXACT) for name in RECIPES},
    "xla-adamw": functools.partial(trained, "adamw", jit_compile=True, **EXACT),
    **{f"own-{name}": functools.partial(own_step, name) for name in OWN_STEPS},
    "tables-exact": functools.partial(tables, exact=True, shard_embeddings=True),
    "tables-float": functools.partial(tables, sparse_updates=True),
    "every_optimizer": every_optimizer,
    "regrouped": regrouped,
    **{f.__name__: f for f in (compressed, not_finite, refusals, fit, horovods_callbacks)},
    "scattered_own_step": scattered_own_step,
}
