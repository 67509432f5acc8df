"""Holds a case to plain Keras, or to its refusal."""

import collections
import contextlib
import dataclasses
import numbers
import os
import pkgutil
from collections.abc import Mapping

import keras
import numpy as np
import pytest
import tensorflow as tf
from conformance.case import BATCH, cases
from conformance.runs import Run, as_under_run, train
from conformance.settings import Setting

from neurst_like import ConfigError
from neurst_like.api.backend import Alone
from support import shared_job
from support.in_memory import InMemory

_DRAWS = 200
_MOST_KS_DISTANCE = 0.23  # Two samples of one distribution are further apart once in 20,000.


def check(name, setting, folder):
    case = cases()[name]
    skip_if_absent(case)
    if setting.engine:
        chief, *others = _on_engine(name, setting)
    else:
        backend = InMemory(setting.replicas) if setting.replicas > 1 else Alone()
        chief, others = _ours(case, setting, backend, folder / "ours"), []
    if not case.refusal:
        with _graph_optimizer(case.optimized):
            expected = reference(case, setting, _made(folder / "reference"))
        assert_same(chief, expected, case.tolerance)
        for found in others:
            assert_same(found, {key: expected[key] for key in found}, case.tolerance, "a worker")


def _ours(case, setting, backend, folder):
    run = Run(case, setting, _made(folder), backend)
    adapted = as_under_run(backend) if setting.way == "script" else contextlib.nullcontext()
    with adapted, _graph_optimizer(case.optimized):
        if not case.refusal:
            return outcome(run)
        with pytest.raises(ConfigError, match=case.refusal.message):
            outcome(run)
        assert run.steps == 0, "It was refused, but not before the first step."


def _on_engine(name, setting):
    """The outcome in each process of a real job."""
    environment = {"CONFORMANCE_RUN": f"{name}\t{setting}"}
    job = shared_job.of_module(__name__, ("run",), setting.engine, setting.replicas, **environment)
    return job["run"]


def _in_job(backend, folder):
    name, setting = os.environ["CONFORMANCE_RUN"].split("\t")
    case = dataclasses.replace(cases()[name], optimized=True)
    return _ours(case, Setting.parse(setting), backend, folder)


CASES = {"run": _in_job}  # For `shared_job`.


@contextlib.contextmanager
def _graph_optimizer(is_on):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def skip_if_absent(case):
    try:
        pkgutil.resolve_name(case.needs or "keras")
    except (ImportError, AttributeError):
        pytest.skip(f"This installation has no {case.needs}.")


def outcome(run):
    return (run.case.program or train)(run)


def reference(case, setting, folder):
    """What `case` must give: Keras's result, or for a random case that of one replica."""
    if not case.is_random:
        return outcome(Run(case, setting, folder))
    case = dataclasses.replace(case, saves=False, eager_reference=False)
    case = dataclasses.replace(case, full_batches=case.full_batches or setting.way == "trainer")
    alone = Run(case, Setting("fit"), folder, Alone())
    expected = outcome(alone)
    if not case.one_step:
        _assert_distributed_as_in_keras(alone)
    return expected


def _assert_distributed_as_in_keras(ours):
    """Compares the losses of many steps on one batch, by the Kolmogorov-Smirnov distance.

    A draw that examples wrongly share, or that a step repeats, changes their spread.
    """
    theirs = Run(ours.case, ours.setting, ours.folder)
    theirs.build().set_weights(ours.model.get_weights())
    found, expected = _losses(ours), _losses(theirs)
    for name in expected:
        first, second = found[name], expected[name]
        rounding = 1e-3 * first.std() + 2e-4 * abs(first.mean())
        for one, other in [(first, second), (second, first)]:
            below = np.searchsorted(other, one + rounding, "right")
            assert (
                np.searchsorted(one, one, "right") - below
            ).max() < _MOST_KS_DISTANCE * _DRAWS, (
                f"{name} is {first.mean():.5g} ± {first.std():.3g}, and Keras's is "
                f"{second.mean():.5g} ± {second.std():.3g}."
            )


def _losses(run):
    """The sorted losses of each output. The logs have their running means."""
    means = collections.defaultdict(list)

    def note(batch, logs):
        for name in logs:
            means[name].append(float(logs[name]))

    run.driver.optimizer.learning_rate = 0.0
    data = run.case.dataset(run.case.data(), BATCH).cache().repeat(_DRAWS)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    run.driver.fit(data, callbacks=callbacks, shuffle=False, verbose=0)
    counts = np.arange(1, _DRAWS + 1)
    return {n: np.sort(np.diff(counts * means[n], prepend=0)) for n in means if n.endswith("loss")}


def assert_same(found, expected, tolerance, where="the outcome"):
    """Compares two nests, and names the first value that differs."""
    if isinstance(expected, Mapping):
        assert set(found) == set(expected), f"{where} has {list(found)}, not {list(expected)}."
        for key in expected:
            assert_same(found[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), f"{where} is {found}, not {expected}."
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    elif _is_numeric(expected):
        found, expected = np.asarray(found, "float64"), np.asarray(expected, "float64")
        assert not np.isnan(expected).any(), (
            f"{where} is NaN in the reference, so it shows nothing."
        )
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(
            found, expected, 0, tolerance * scale, err_msg=where, strict=True
        )
    else:
        np.testing.assert_equal(found, expected, where)


def _is_numeric(value):
    is_array = isinstance(value, numbers.Number | np.ndarray | np.generic | tf.Tensor)
    return is_array and np.asarray(value).dtype.kind not in "OSU"


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder
