"""Every public name of the installed Horovod's TensorFlow modules is ours too."""

import importlib
import inspect
import pkgutil

import pytest

import neurst_like.hvd as hvd
from neurst_like.compat import imports

WALKED = [name for name in imports.MODULES if name.startswith(("horovod.tens", "horovod.keras"))]
# The innards of Horovod's TensorFlow 1 optimizer and of its build, which it imports as it goes.
INTERNAL = {
    "LocalGradientAggregationHelper",
    "check_extension",
    "check_installed_version",
    "get_average_backwards_compatibility_fun",
    "get_ext_suffix",
    "is_version_greater_equal_than",
    "run_fn",
}
# Modules that import a good deal for their own use. Only what they define is theirs.
INNER = ("elastic", "functions", "mpi_ops", "sync_batch_norm")


def public(module):
    inner = module.__name__.endswith(INNER)
    for name, value in vars(module).items():
        home = getattr(value, "__module__", None) or ""
        if name.startswith("_") or name in INTERNAL or inspect.ismodule(value):
            continue
        if home == module.__name__ or (not inner and (home.startswith("horovod") or not home)):
            yield name, value


def parameters(function):
    def plain(default):
        return getattr(default, "__name__", getattr(default, "process_set_id", default))

    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, plain(p.default)) for p in found if p.kind != p.KEYWORD_ONLY]


def test_each_module_is_served_but_the_data_service_and_the_optimizers_innards():
    installed = {
        found.name
        for name in ("horovod.tensorflow", "horovod.tensorflow.keras", "horovod.keras")
        for found in pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}.")
    }
    absent = {name.rpartition(".")[2] for name in installed - set(WALKED)}
    assert absent - {"mpi_lib"} == {"data", "gradient_aggregation", "gradient_aggregation_eager"}


@pytest.mark.parametrize("name", WALKED)
def test_each_name_is_there_with_the_same_arguments(name):
    theirs, ours = importlib.import_module(name), importlib.import_module(imports.MODULES[name])
    found = dict(public(theirs))
    assert found
    assert not found.keys() - vars(ours).keys()
    for key, value in found.items():
        mine = getattr(ours, key)
        if isinstance(value, int):
            assert mine == value, key
        elif callable(value) and key not in ("init", "gpu_available"):  # Those pass `*args` on.
            assert parameters(mine) == parameters(value), key


def test_the_public_modules_lead_to_the_same_objects():
    from neurst_like.hvd.callbacks import MetricAverageCallback
    from neurst_like.hvd.elastic import KerasState

    assert MetricAverageCallback is hvd.callbacks.MetricAverageCallback
    assert KerasState is hvd.elastic.KerasState
