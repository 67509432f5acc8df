"""LoRA's frozen base in a job: every rank has its own copy, so none is sent or checkpointed."""

from collections.abc import Sequence

import keras

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import layer_state, migrations
from neurst_like.checkpoints.identity import require_same_on_all_ranks
from neurst_like.checkpoints.state import sha256_of, share
from neurst_like.checkpoints.store import Store
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.run_folder.weights import Shapes, WarmStart, factor_shapes
from neurst_like.step.sharding import shards
from neurst_like.step.tables import storage
from neurst_like.step.transforms.patterns import base_of


def keep_stored_factors(
    model: keras.Model,
    saved: Store | str | None,
    warm_start: WarmStart | None,
    backend: Backend,
    observer: Observer,
) -> None:
    """A collective, before any trace: gives LoRA's factors the form of those that will be loaded.

    `saved` is the chief's: the checkpoints to resume from, or the place of trained weights.
    """
    if not any(map(private.has_matrix_factors, private.all_layers(model))):
        return
    shapes: Shapes = []
    if backend.is_chief:
        shapes = factor_shapes(saved) if saved else []
        if not shapes and warm_start and warm_start.loads_factors(model):
            shapes = factor_shapes(warm_start.path)
    shapes = backend.peers.broadcast_object(shapes)
    with backend.scope():
        if migrations.keep_per_head_factors(model, shapes):
            observer.notice(
                "The stored LoRA factors are for each head of attention, as release 0.1 made "
                "them, and stay so. Their rank is that of LoRA times the number of heads."
            )


def warm_start_base(
    warm_start: WarmStart, model: keras.Model, backend: Backend, observer: Observer
) -> None:
    """A collective, for every start: a checkpoint has no base, so a resume needs this one too."""
    storage.load_on_chief(model.weights, backend, lambda: warm_start.load(model, observer))
    base = base_of(model.weights)
    if len(set(backend.peers.all_gather_object(sha256_of(base)))) > 1:
        share(base, backend)  # The file may be on the chief's host alone.


def share_all_but_base(
    model: keras.Model, backend: Backend, slots: Sequence[keras.Variable] = ()
) -> None:
    """A collective: gives every process the chief's model and `slots`, and compares their bases."""
    variables, base = [*model.weights, *slots], base_of(model.weights)
    if base and backend.topology.processes > 1:
        require_same_on_all_ranks(backend, {"frozen base": sha256_of(base)})
    left_out = set(map(id, base))
    variables = [v for v in variables if id(v) not in left_out and not shards.of(v)]
    if backend.topology.processes > 1:  # They are as a rule equal, and a hash is quicker to send.
        hashes = backend.peers.all_gather_object(sha256_of(variables), CollectiveKind.BROADCAST)
        if len(set(hashes)) > 1:
            share(variables, backend)
    layer_state.refresh(model)
    layer_state.share(model, backend)
