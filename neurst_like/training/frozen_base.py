"""LoRA's frozen base in a job: every rank has its own copy, so none is sent or checkpointed."""

from collections.abc import Sequence

import keras

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import layer_state
from neurst_like.checkpoints.identity import require_same_on_all_ranks
from neurst_like.checkpoints.state import sha256_of, share
from neurst_like.run_folder.weights import WarmStart
from neurst_like.step.tables import storage
from neurst_like.step.transforms.patterns import base_of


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
    share([variable for variable in variables if id(variable) not in left_out], backend)
    layer_state.refresh(model)
    layer_state.share(model, backend)
