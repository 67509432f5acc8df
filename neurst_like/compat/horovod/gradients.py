"""Optimizers and tapes whose gradients are reduced over ranks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.collectives import wrapping
from neurst_like.collectives.replicated import layers, watch
from neurst_like.compat import stock_fit
from neurst_like.compat.horovod import drift, session
from neurst_like.compat.horovod.errors import NotOfferedError
from neurst_like.compat.horovod.process_sets import (
    ProcessSet,
    communicator,
    global_process_set,
    group_of,
)
from neurst_like.compat.horovod.reduction import Adasum, Average, Compression, Reduction, Sum
from neurst_like.compat.keras2 import optimizers, versions
from neurst_like.errors import ConfigError, require_positive


class _Gradients:
    """Reduces the gradients of all variables but the local ones."""

    def __init__(
        self,
        device_dense: str,
        device_sparse: str,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        factor: float,
        groups: Any,
        process_set: ProcessSet,
        scale_local_gradients: bool,
    ) -> None:
        require_positive(False, gradient_predivide_factor=factor)
        if factor != 1 and op != Average:
            raise ConfigError("gradient_predivide_factor needs op=hvd.Average.")
        # A number of groups asks Horovod to fuse the gradients. We always fuse dense ones, so the
        # number is only checked.
        if not isinstance(groups, list):
            require_positive(True, groups=groups)
        self._reduction = Reduction(
            op,
            compression,
            1 / factor,
            factor,
            device_dense,
            device_sparse,
            process_set,
            by_hand=False,
        )
        self._sparse_as_dense = sparse_as_dense
        self._scale_local = scale_local_gradients
        self._local: dict[int, Any] = {}
        if session.is_initialized() and session.size() > 1:
            drift.watch_optimizers()  # The script may have imported tf_keras since `init`.

    def keep_local(self, variable: Any) -> None:
        """Leaves `variable`'s gradient on this rank."""
        # A tape may be given a Keras 3 variable, or the TensorFlow variable inside it.
        inner = variable.value if isinstance(variable, keras.Variable) else variable
        self._local.update({id(variable): variable, id(inner): inner})
        if isinstance(inner, tf.Variable):
            layers.mark_local(variable)

    def backend(self) -> Backend | None:
        members = self._reduction.process_set
        has_peers = session.is_initialized() and group_of(members)
        return communicator(members).backend if has_peers else None

    def is_local(self, variable: Any) -> bool:
        return id(variable) in self._local

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if not (group := group_of(self._reduction.process_set)):
            return list(gradients)
        local = [self.is_local(variable) for variable in variables]
        shared = [None if mine else g for g, mine in zip(gradients, local, strict=True)]
        reduced = wrapping.where_present(self._reduce, shared)
        sources = [None if mine else v for v, mine in zip(variables, local, strict=True)]
        watch.after_reduction(reduced, sources, group)
        return [
            _divided(own, len(group.ranks) if self._scale_local else 1) if mine else total
            for own, total, mine in zip(gradients, reduced, local, strict=True)
        ]

    def _reduce(self, gradients: list[Any]) -> list[Any]:
        if self._sparse_as_dense:
            gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return self._reduction(gradients)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes `optimizer` reduce its gradients over ranks before all else, and returns it.

    Args:
        use_locking: Has no effect, as on a Keras optimizer in Horovod.
        backward_passes_per_step: How many calls add their gradients up for one update.
        average_aggregated_gradients: Whether that sum is divided by the number of calls.
        scale_local_gradients: Whether the gradient of a variable that is given to the optimizer's
            `register_local_var`, and so is not reduced, is divided by the number of ranks.
    """
    require_positive(True, backward_passes_per_step=backward_passes_per_step or 0)
    if op == Adasum:
        raise NotOfferedError(
            "Adasum for a Keras optimizer, and nor does Horovod",
            "Give op=hvd.Adasum to DistributedGradientTape.",
        )
    if op not in (Average, Sum):
        raise ConfigError("An optimizer's op must be hvd.Average or hvd.Sum.")
    reduce = _Gradients(
        *(device_dense, device_sparse, compression, sparse_as_dense, op),
        *(gradient_predivide_factor, groups, process_set, scale_local_gradients),
    )
    passes, average = backward_passes_per_step, average_aggregated_gradients
    if isinstance(optimizer, keras.Optimizer):
        wrapping.distribute(optimizer, reduce, passes, average, takes_variables=True)
    else:
        optimizers.distribute(optimizer, reduce, passes, average)
    optimizer.register_local_var = reduce.keep_local
    wrapping.mark_wrapped(optimizer, wrapping.Wrapped(reduce.backend, as_in_horovod=True))
    stock_fit.intercept()
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that doesn't reduce the gradients of `local_layers`' weights."""
    local = _weights_of(local_layers)
    DistributedOptimizer(
        *(optimizer, name, False, device_dense, device_sparse, compression, sparse_as_dense, 1, op),
        *(gradient_predivide_factor, False, 0, groups, process_set, scale_local_gradients),
    )
    for variable in local:
        optimizer.register_local_var(variable)
    return optimizer


class DistributedGradientTape:
    """Wraps a tape, so that `gradient` returns gradients reduced over ranks."""

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self._tape = gradtape
        self._reduce = _Gradients(
            *(device_dense, device_sparse, compression, sparse_as_dense, op),
            *(gradient_predivide_factor, groups, process_set, scale_local_gradients),
        )

    def register_local_source(self, source: Any) -> None:
        """Leaves the gradient of `source` on this rank."""
        self._reduce.keep_local(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self, target: Any, sources: Any, *args: Any, use_generic_names: bool = False, **kwargs: Any
    ) -> Any:
        own = self._tape.gradient(target, sources, *args[:1], **kwargs)
        reduced = self._reduce(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: Any = False,
    ) -> tuple[list[Any], list[Any]]:
        """The pairs of a source and its gradient: for the local sources, and for the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        local = [pair for pair in pairs if self._reduce.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._reduce.is_local(pair[0])]

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._tape.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)


@tf.autograph.experimental.do_not_convert
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """A `DistributedGradientTape` that doesn't reduce the gradients of `local_layers`' weights."""
    tape = DistributedGradientTape(
        *(gradtape, device_dense, device_sparse, compression, sparse_as_dense, op),
        *(gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients),
    )
    for variable in _weights_of(local_layers):
        tape.register_local_source(variable)
    return tape


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Loads a Keras model, and distributes its optimizer, whose state is kept.

    Args:
        legacy_opts: Whether a saved name such as "SGD" means tf_keras's `legacy` optimizer.
    """
    module, kinds = versions.in_use(), list(custom_optimizers or ())
    if legacy_opts and module is keras:
        raise NotOfferedError("legacy_opts on Keras 3", "Set TF_USE_LEGACY_KERAS=1.")
    known = {kind.__name__: kind for kind in kinds}
    if legacy_opts:
        legacy = module.optimizers.legacy.Optimizer.__subclasses__()
        known |= {kind.__name__.lower(): kind for kind in legacy}
    model = module.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
        model.jit_compile = False  # It may have been saved on a GPU, where True is the default.
    return model


def _weights_of(given: Any) -> list[Any]:
    listed = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if not all(hasattr(layer, "trainable_weights") for layer in listed):
        raise ConfigError(f"local_layers must be a Keras layer or a list of them, not {given!r}.")
    return [v for layer in listed for v in getattr(layer, "weights", layer.trainable_weights)]


def _divided(gradient: Any, divisor: int) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / divisor
