"""Sends `fit`, `evaluate` and `predict` of a model made in the scope to `GradAccumModel`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.compat.keras_fit.model import GradAccumModel
from neurst_like.compat.tf_distribute import datasets, variables
from neurst_like.compat.tf_distribute.extended import Extended
from neurst_like.errors import ConfigError

_WRAPPER = "_get_job_wrapper"
_LEAVES_XLA_TO_US = "_was_compiled_with_auto_xla"


class _ScriptModel(GradAccumModel):
    """Takes `compile`'s default, `jit_compile="auto"`, as `Trainer` does.

    Keras has turned it into False, since its own step can't compile a strategy's collectives.
    """

    has_fixed_shapes = False
    """Of the data. XLA would compile again for each new length."""

    def _use_compiled(self, jit_compile: bool | str = "auto", *args: Any, **kwargs: Any) -> None:
        if not jit_compile and self.has_fixed_shapes and vars(self.model).get(_LEAVES_XLA_TO_US):
            jit_compile = "auto"
        super()._use_compiled(jit_compile, *args, **kwargs)


def route_to_step(backend: Backend) -> None:
    # Where it is defined: Keras won't compile a loaded model whose class overrides `compile`.
    owner = next(base for base in keras.Model.__mro__ if "compile" in vars(base))
    owner.compile = _noting_auto_xla(owner.compile)
    for name in ("fit", "evaluate", "train_on_batch", "test_on_batch"):
        setattr(keras.Model, name, _through_step(getattr(keras.Model, name), backend))
    for name in ("predict", "predict_on_batch"):
        setattr(keras.Model, name, _on_each_rank(getattr(keras.Model, name), backend))


def _noting_auto_xla(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def compile(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(list(inspect.signature(own).parameters)[1:], args, strict=False))
        vars(model)[_LEAVES_XLA_TO_US] = (by_position | kwargs).get("jit_compile", "auto") == "auto"
        return own(model, *args, **kwargs)

    return compile


def _through_step(own: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    @functools.wraps(own)
    def method(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        strategy = model.distribute_strategy
        if not (model.compiled and _is_the_jobs(strategy)):
            return own(model, *args, **kwargs)
        _, *given = inspect.signature(own).bind(model, *args, **kwargs).arguments.items()
        arguments = dict(given)
        arguments |= arguments.pop("kwargs", {})
        for name in {"x", "validation_data"} & arguments.keys():
            arguments[name] = datasets.for_step(arguments[name], strategy, backend)
        with _without_strategy(model, strategy):
            wrapper = _wrapper_of(model, backend)
            wrapper.has_fixed_shapes = datasets.has_fixed_shapes(arguments.get("x"))
            result = getattr(wrapper, own.__name__)(**arguments)
        for weight in model.weights:  # The step has given every rank the chief's.
            variables.mark_shared(private.storage(weight), backend)
        for metric in wrapper.metrics:  # Each rank now holds the whole job's state.
            for variable in metric.variables:
                variables.count_once(private.storage(variable))
        if own.__name__ == "fit":
            model.history, model.stop_training = result, wrapper.stop_training
        return result

    return method


def _on_each_rank(own: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """As in `GradAccumModel`, a rank predicts all of `x` by itself, so it may do so alone."""

    @functools.wraps(own)
    def method(model: keras.Model, x: Any, *args: Any, **kwargs: Any) -> Any:
        strategy = model.distribute_strategy
        if not isinstance(strategy.extended, Extended):
            return own(model, x, *args, **kwargs)
        if isinstance(x, tf.distribute.DistributedDataset):
            x = private.dataset_behind(x)
            if x is None:
                raise ConfigError(
                    "predict can't tell the order of examples that come from "
                    "distribute_datasets_from_function. Give it the whole tf.data.Dataset."
                )
        creator = functools.partial(variables.create, backend)  # For a model that is not built yet.
        with _without_strategy(model, strategy), tf.variable_creator_scope(creator):
            return own(model, x, *args, **kwargs)

    return method


def _is_the_jobs(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(
        strategy, tf.distribute.MultiWorkerMirroredStrategy | tf.distribute.MirroredStrategy
    )


def _wrapper_of(model: keras.Model, backend: Backend) -> _ScriptModel:
    """It is kept with the model, since it holds the traced step."""
    if _WRAPPER not in vars(model):
        wrapper = _ScriptModel(model, backend)
        # Behind a function, or Keras would take the wrapper for a layer of the model, and save it.
        vars(model)[_WRAPPER] = lambda: wrapper
    return vars(model)[_WRAPPER]()


@contextlib.contextmanager
def _without_strategy(model: keras.Model, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """The step reduces over the backend itself. Only mirrored's own strategy is known to it."""
    if not isinstance(strategy.extended, Extended):
        yield
        return
    with variables.suspended(), private.model_outside_strategy(model):
        yield
