"""More of support.cases: decisions that all ranks take together, and ways of sending less."""

import dataclasses
from unittest import mock

import keras
import numpy as np

from neurst_like.step.reducers.compression import PowerSGD, SixteenBits
from neurst_like.step.reducers.local_steps import LocalSteps
from support import problems
from support.cases import Records, case, weights
from support.groups import TWO_KINDS
from support.problems import Problem


@case(2, only=["byteps", "mirrored"])
def split_validation(backend, folder):
    """As w grows, rank 0's example gets better, and rank 1's gets worse by more."""
    ones = np.ones((2, 1), np.float32)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
        keras.callbacks.EarlyStopping(patience=3),
    ]
    problem, records = Problem(problems.scalar, (ones, ones), batch=2, steps=20), Records()
    validation = (ones, np.array([[1], [-3]], np.float32))
    trainer = problem.trainer(validation, eval_steps=1, micro_batch_size=1, callbacks=callbacks)
    return [trainer.train(_observer=records).step, [r["learning_rate"] for r in records.lines]]


@case(2, only=["horovod", "mirrored"])
def overflow_on_rank_1(backend, folder):
    """The second micro-batch of the second step has an input that float16 can't square."""
    x = np.ones((6, 1), np.float32)
    x[problems.stream_indices(3, 4, 6, 1)] = 6e4
    optimizer = lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25), 64.0)  # noqa: E731
    problem, records = Problem(problems.scalar, (x, x), optimizer, batch=2), Records()
    trainer = problem.trainer(precision="mixed_float16", micro_batch_size=1, summary_steps=1)
    model = trainer.train(_observer=records).model
    lines = [[line["loss_scale"], line["skipped_steps"]] for line in records.lines]
    return [model.layers[0].compute_dtype, model.get_weights()[0].item(), lines]


def sent(backend, problem, **settings):
    """The result, and the bytes in the sums that its step was traced with."""
    sizes = []
    sum_each = backend.sum_each

    def counting(vectors):
        sizes.append(vectors[0].shape[0] * vectors[0].dtype.size)
        return sum_each(vectors)

    with mock.patch.object(backend, "sum_each", counting):
        return problem.train(**settings), sizes


@case(2)
def many_buckets(backend, folder):
    result, sizes = sent(backend, problems.WIDE, bucket_megabytes=0.002)
    return {"weights": weights(result), "sizes": sizes}


@case(2)
def rows(backend, folder):
    result, sizes = sent(backend, problems.LOOKUP, bucket_megabytes=1e-5)
    table, *others = result.model.get_weights()
    used = [table[::2000].tolist(), *(array.tolist() for array in others)]
    return {"hash": result.weights_sha256, "weights": used, "sizes": sizes}


@case(2, only=TWO_KINDS)
def sixteen_bits(backend, folder):
    result, sizes = sent(backend, problems.WIDE, compression=SixteenBits())
    return {"weights": weights(result), "sizes": sizes}


@case(2, only=TWO_KINDS)
def power_sgd(backend, folder):
    problems.WIDE.train(folder, compression=PowerSGD(1), train_steps=2)
    result, sizes = sent(backend, problems.WIDE, model_dir=folder, compression=PowerSGD(1))
    return {"weights": weights(result), "sizes": sizes}


@case(2, only=["byteps"])
def local_steps(backend, folder):
    problem = dataclasses.replace(problems.WIDE, steps=5)
    outer = LocalSteps(2, keras.optimizers.SGD(0.7, momentum=0.9, nesterov=True))
    problem.train(folder, compression=outer, train_steps=2)
    return weights(problem.train(folder, compression=outer))


@case(2, only=["mirrored"])
def streamed_local_steps(backend, folder):
    problem = dataclasses.replace(problems.WIDE, steps=7)
    outer = LocalSteps(3, keras.optimizers.SGD(0.7, momentum=0.5, nesterov=True), parts=2)
    problem.train(folder, compression=outer, train_steps=2)
    result, sizes = sent(backend, problem, model_dir=folder, compression=outer)
    return {"weights": weights(result), "sizes": sizes}
