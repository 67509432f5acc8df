"""Keeps the ranks in step through Keras's own `fit`, for a model whose optimizer is wrapped.

Equal gradients are not enough: the ranks must also start alike, and each runs its own callbacks.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints import layer_state
from neurst_like.checkpoints.state import share
from neurst_like.collectives import wrapping
from neurst_like.collectives.checksums import checksums
from neurst_like.collectives.peers import CollectiveKind, Peers
from neurst_like.collectives.replicated import layers, watch
from neurst_like.errors import ConfigError
from neurst_like.step.sharding import shards

Logs = dict[str, Any] | None


def intercept() -> None:
    """Takes effect for the rest of the process, in Keras 3 and in tf_keras if that is imported."""
    for module in layers.keras_modules():
        _intercept_fit(module)


def average_logs(logs: dict[str, Any], peers: Peers) -> None:
    """A collective: replaces each number with its mean over the ranks that have it."""
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    mine = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    everyone = peers.all_gather_object(mine, CollectiveKind.METRICS)
    for name in dict.fromkeys(itertools.chain(*everyone)):
        mean = np.mean([own[name] for own in everyone if name in own], axis=0)
        logs[name] = mean if mean.ndim else float(mean)


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Makes the slots of an optimizer of either Keras, unless it has them."""
    if not isinstance(optimizer, keras.Optimizer):
        private.build_tf_keras_optimizer(optimizer, variables)
    elif not optimizer.built:
        optimizer.build(variables)


def optimizer_variables(optimizer: Any) -> list[Any]:
    """With the learning rate, which tf_keras leaves out."""
    listed = list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)
    rate = None if isinstance(optimizer, keras.Optimizer) else optimizer.learning_rate
    return [*listed, rate] if isinstance(rate, tf.Variable) else listed


def same_optimizer_variables(model: keras.Model, peers: Peers) -> list[Any]:
    """A collective. A rank that has loaded a checkpoint has slots that others have yet to make."""
    if len(set(peers.all_gather_object(len(optimizer_variables(model.optimizer))))) > 1:
        build_optimizer(model.optimizer, model.trainable_variables)
    return optimizer_variables(model.optimizer)


def once_built(model: keras.Model, peers: Peers, action: Callable[[], None]) -> None:
    """A collective, in `fit`: calls `action` as soon as `model` has weights, before any step."""
    if all(peers.all_gather_object(_is_built(model))):
        action()
    elif isinstance(model.train_function, _FirstCall):
        model.train_function.actions.append(action)
    else:
        model.train_function = _FirstCall(model, model.train_function, [action])


@dataclasses.dataclass
class _FirstCall:
    """Stands in for `train_function` once. No hook is given a batch to build the model with."""

    model: keras.Model
    train: Any
    actions: list[Callable[[], None]]

    def __call__(self, batches: Iterator[Any]) -> Any:
        model, is_keras_3 = self.model, isinstance(self.model, keras.Model)
        model.train_function = self.train
        builds_by_tracing = not (is_keras_3 or model.run_eagerly)
        if builds_by_tracing:
            self.train.get_concrete_function(batches)
        else:
            _build(model, batch := next(batches))
        for action in self.actions:
            action()
        if builds_by_tracing:
            return self.train(batches)
        if is_keras_3:
            return self.train(itertools.chain([batch], batches))
        return model.train_step(batch)


class _Before(private.CallbackForBoth):
    """Comes before the user's callbacks.

    Attributes:
        meets_each_epoch: False if a rank may run out of data first, and go on to `join`.
        layer_digest: Of the constants that layers had before any callback could broadcast.
    """

    def __init__(self, model: keras.Model, backend: Backend, as_in_horovod: bool) -> None:
        super().__init__()
        self.set_model(model)
        self.backend, self.peers = backend, backend.peers
        self.meets_each_epoch = True
        self.layer_digest = layer_state.digest(model) if isinstance(model, keras.Model) else None
        self._as_in_horovod = as_in_horovod

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._as_in_horovod:
            mine = [(self.params or {}).get(name) for name in ("steps", "epochs")]
            everyone = self.peers.all_gather_object(mine, CollectiveKind.FIT)
            self.meets_each_epoch = None not in mine and all(each == mine for each in everyone)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self.meets_each_epoch:
            return
        weights = [w for w in self.model.trainable_weights if not layers.is_local(w)]
        mine = watch.fingerprints(list(map(tf.convert_to_tensor, weights))).numpy()
        with self.waiting_after(epoch):
            everyone = self.peers.all_gather_object(mine, CollectiveKind.METRICS)
        if (apart := watch.are_apart(np.array(everyone), everyone[0]).any(axis=0)).any():
            raise watch.drifted(layers.name_of(weights[apart.argmax()]))
        if not self._as_in_horovod and logs is not None:
            average_logs(logs, self.peers)  # So that every rank's callbacks decide alike.

    def waiting_after(self, epoch: int | None) -> contextlib.AbstractContextManager[None]:
        """The chief's last validation or save is no stall, however long it takes."""
        is_last = epoch is None or epoch + 1 == (self.params or {}).get("epochs")
        return private.replaced(self.peers, "leaving", is_last)


class _After(private.CallbackForBoth):
    """Comes after the user's callbacks, and gives every rank what they have done on rank 0."""

    def __init__(self, before: _Before) -> None:
        super().__init__()
        self.set_model(before.model)
        self._before, self._peers = before, before.peers
        self._has_begun = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if not self._has_begun:
            self._has_begun = True
            once_built(self.model, self._peers, self._start)
        elif self._before.meets_each_epoch:
            self._share()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._before.meets_each_epoch:
            with self._before.waiting_after(epoch):
                stops = self._peers.all_gather_object(self.model.stop_training, CollectiveKind.FIT)
            self.model.stop_training = any(stops)

    def on_train_end(self, logs: Logs = None) -> None:
        if self._has_begun and self._before.meets_each_epoch:
            with self._before.waiting_after(None):
                self._peers.barrier(CollectiveKind.FIT)
            self._share()

    def _start(self) -> None:
        """Also shares what a layer holds beside its weights, as `adapt` on a shard leaves it."""
        model, weights = self.model, self._shared_weights()
        if any(map(layers.was_broadcast, weights)):
            _require_none_left_out(_differing(weights, self._peers))
        if not isinstance(model, keras.Model):
            self._share()
            _start_tf_keras_layers(model, self._peers)
            return
        self._share()
        if not any(map(layers.is_local, model.weights)):
            layer_state.share(model, self._before.backend)
        layer_state.refresh(model)
        if layer_state.digest(model) != self._before.layer_digest:
            # Functions that were traced earlier hold the old constants.
            model.make_train_function(force=True)
            model.test_function = model.predict_function = None

    def _share(self) -> None:
        state = same_optimizer_variables(self.model, self._peers)
        # A weight that each rank keeps for itself has slots of its own too, so only the optimizer's
        # scalars are shared.
        if any(map(layers.is_local, self.model.weights)):
            state = [variable for variable in state if not variable.shape]
        differing = _differing([*self._shared_weights(), *state], self._peers)
        watch.forget(differing)
        share(differing, self._before.backend)

    def _shared_weights(self) -> list[Any]:
        weights = layers.weights_of(self.model)
        return [weight for weight in weights if not (layers.is_local(weight) or shards.of(weight))]


def _start_tf_keras_layers(model: Any, peers: Peers) -> None:
    """A collective: has layers such as `Normalization` take up their weights' new values."""
    lookups = [layer for layer in private.all_layers(model) if hasattr(layer, "get_vocabulary")]
    mine = [zlib.crc32(str(layer.get_vocabulary()).encode()) for layer in lookups]
    for layer, *sums in zip(lookups, *peers.all_gather_object(mine), strict=False):
        if len(set(sums)) > 1:
            raise ConfigError(
                f"The ranks have different vocabularies in the layer {layer.name}. Adapt it on the "
                "same data on every rank."
            )
    for layer in private.all_layers(model):
        if layer.built and layer not in lookups:
            layer.finalize_state()


def _differing(variables: Sequence[Any], peers: Peers) -> list[Any]:
    """A collective: those of which some rank has another value."""
    if not variables:
        return []
    mine = [tuple(variable.shape) for variable in variables], checksums(variables).numpy()
    shapes, sums = zip(*peers.all_gather_object(mine, CollectiveKind.FIT), strict=True)
    if any(each != shapes[0] for each in shapes):
        raise ConfigError(
            "The ranks reduce their gradients, but their models' weights have different shapes. "
            "Give any weight that is meant to be one rank's own to register_local_var."
        )
    return list(itertools.compress(variables, (np.array(sums) != sums[0]).any(axis=0)))


def _require_none_left_out(differing: Sequence[Any]) -> None:
    """A script that broadcast only some weights may mean the rest to differ, or may have erred."""
    for weight in differing:
        if not (layers.was_broadcast(weight) or layers.is_moving_statistic(weight)):
            raise ConfigError(
                f"The ranks hold different values in '{layers.name_of(weight)}', which the script "
                "left out of its broadcast. Broadcast it too, or if each rank is to keep its own, "
                "give it to the optimizer's register_local_var."
            )


@functools.cache
def _intercept_fit(module: Any) -> None:
    own = module.Model.fit

    @functools.wraps(own)
    def fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        wrapped = _wrapped_for(model, module)
        if not (wrapped and (backend := wrapped.backend())):
            return own(model, *args, **kwargs)
        call = inspect.signature(own).bind(model, *args, **kwargs)
        given = call.arguments.get("callbacks")
        before = _Before(model, backend, wrapped.as_in_horovod)
        if isinstance(given, module.callbacks.CallbackList):
            before.set_params(given.params)
            given = copy.copy(given)
            given.callbacks = [before, *given.callbacks, _After(before)]
        else:
            given = [before, *tf.nest.flatten(given or []), _After(before)]
        call.arguments["callbacks"] = given
        return own(*call.args, **call.kwargs)

    module.Model.fit = fit


def _wrapped_for(model: keras.Model, module: Any) -> wrapping.Wrapped | None:
    """None unless all of its optimizers are wrapped: one that isn't may train ranks apart."""
    if model.distribute_strategy.num_replicas_in_sync > 1:  # The strategy keeps them in step.
        return None
    held = [v for v in vars(model).values() if isinstance(v, module.optimizers.Optimizer)]
    optimizers = [getattr(model, "optimizer", None), *held]
    found = [wrapping.wrapped_for(optimizer) for optimizer in optimizers]
    return found[0] if all(found) else None


def _is_built(layer: keras.Layer) -> bool:
    return layer.built and all(map(_is_built, getattr(layer, "layers", ())))


def _build(model: keras.Model, batch: Any) -> None:
    """Makes the variables that the first step would make, and takes no step."""
    if type(model).train_step is keras.Model.train_step or model.run_eagerly:
        model(keras.utils.unpack_x_y_sample_weight(batch)[0])
    else:  # A GAN, say, which may have no `call`.
        tf.function(model.train_step).get_concrete_function(batch)
