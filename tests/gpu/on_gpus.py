"""What each process does for test_on_gpus.py: see support.shared_job."""

import dataclasses

import keras
import tensorflow as tf

from neurst_like.step.reducers.compression import PowerSGD, SixteenBits
from support import own_models, problems


def devices(backend, folder):
    """It comes first, and leaves float32 products at full precision for the cases after it."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    result = problems.ADAMW.train()
    kernel = backend.copies(result.model.weights[0])
    placed = [tf.DeviceSpec.from_string(copy.device).device_type for copy in kernel]
    return {"shown": list(result.devices), "placed": placed}


def accumulated(backend, folder):
    return problems.WEIGHTED.train(micro_batch_size=3).model.get_weights()


def xla(backend, folder):
    return problems.WEIGHTED.train(jit_compile=True).model.get_weights()


def rows(backend, folder):
    return problems.LOOKUP.train(exact=False).model.get_weights()


def mixed_precision(backend, folder):
    optimizer = lambda: keras.optimizers.LossScaleOptimizer(  # noqa: E731
        problems.WEIGHTED.optimizer(), initial_scale=64.0
    )
    problem = dataclasses.replace(problems.WEIGHTED, optimizer=optimizer)
    model = problem.train(precision="mixed_float16").model
    return model.layers[0].compute_dtype, model.get_weights()


def compressed(backend, folder):
    ways = (SixteenBits(), PowerSGD(1))
    return [problems.WIDE.train(compression=way).model.get_weights() for way in ways]


def own_step(backend, folder):
    learner, _ = own_models.bare_epoch(*own_models.MODELS["gan"], backend, update_cycle=2)
    return learner.model.get_weights()


def exact(backend, folder):
    """It comes last, since on a GPU it turns op determinism on for good."""
    problems.CONV.train(folder, train_steps=3)
    runs = {"conv": problems.CONV.train(), "resumed": problems.CONV.train(folder)}
    runs["rows"] = problems.LOOKUP.train()
    return {name: result.weights_sha256 for name, result in runs.items()}


def references(backend, folder):
    """Plain Keras, in a job that sees no GPU."""
    names = ("WEIGHTED", "LOOKUP", "WIDE")
    found = {name: getattr(problems, name).reference()[0].get_weights() for name in names}
    found["power_sgd"] = problems.WIDE.train(compression=PowerSGD(1)).model.get_weights()
    return found | {"gan": own_models.plain_keras("gan")[0]}


_IN_ORDER = (devices, accumulated, xla, rows, mixed_precision, compressed, own_step, exact)
TRAINING = tuple(case.__name__ for case in _IN_ORDER)
CASES = {case.__name__: case for case in (*_IN_ORDER, references)}
