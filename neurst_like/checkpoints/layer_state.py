"""What Keras saves with a model beside its weights, such as vocabularies, and how it is moved.

It moves through the methods that Keras's own files use: a layer's `save_own_variables`,
`save_assets`, and their `load_` twins. Loading also renews what a layer works out from its weights
and keeps as a constant, as `Normalization` does. A function that was traced before still holds the
old tables and constants, so whoever keeps one watches `digest`.
"""

import hashlib
import io
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints import names
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.errors import ConfigError

Entries = dict[str, bytes]
"""One layer's state: its `assets/<file>` and its `values/<key>`, which are in NumPy's format."""

LayerState = dict[str, Entries]
"""By a name for the layer that is the same in every process."""

_ASSETS, _VALUES = "assets/", "values/"
_TOKENS = "tokens"  # A hash of the vocabulary, which shows whether loading has given the same one.
_SIZE = "vocabulary_size"
_BOUNDARIES = "bin_boundaries"  # Keras keeps what `Discretization.adapt` found in its config.
_LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization)


def holders(model: keras.Model) -> dict[str, keras.Layer]:
    """The layers that save or load more than their weights, by name."""
    layers = [layer for layer in private.all_layers(model) if private.saves_more(layer)]
    vectorizers = (layer for layer in layers if isinstance(layer, keras.layers.TextVectorization))
    covered = {id(inner) for layer in vectorizers for inner in private.all_layers(layer)[1:]}
    layers = [layer for layer in layers if id(layer) not in covered]
    keys = names.of_weights([f"{layer.name}/" for layer in layers], model) if layers else []
    return {key.replace("/", ""): layer for key, layer in zip(keys, layers, strict=True)}


def saved(model: keras.Model) -> LayerState:
    """The state of each layer that has some."""
    return {name: found for name, layer in holders(model).items() if (found := entries_of(layer))}


def entries_of(layer: keras.Layer) -> Entries | None:
    """None if the layer has not been given its state yet, as before `adapt`."""
    found: Entries = {}
    if isinstance(layer, _LOOKUPS):
        if not (tokens := layer.get_vocabulary(include_special_tokens=False)):
            return None
        found[_TOKENS] = hashlib.sha256(json.dumps(list(map(str, tokens))).encode()).digest()
        found[_SIZE] = str(len(tokens)).encode()
    if isinstance(layer, keras.layers.Discretization) and layer.num_bins:
        if layer.bin_boundaries is None:
            return None
        found[_BOUNDARIES] = json.dumps(list(layer.bin_boundaries)).encode()
    try:
        return found | _values(layer) | _assets(layer)
    except (AttributeError, TypeError):  # What the layer would save is missing, or is None.
        return None


def is_complete(model: keras.Model) -> bool:
    """False if a layer still waits for its vocabulary or the like, so that it can't be called."""
    return all(entries_of(layer) is not None for layer in holders(model).values())


def load(model: keras.Model, state: LayerState, origin: object) -> None:
    """Gives layers the `state` of the same model. Renamed layers are matched in order."""
    if not state:
        return
    layers = {name: layer for name, layer in holders(model).items() if entries_of(layer) != {}}
    renames = names.renames(list(state), list(layers))
    state = {renames.get(name, name): entries for name, entries in state.items()}
    for name, layer in layers.items():
        load_layer(layer, state.get(name, {}), origin)


def refresh(model: keras.Model) -> None:
    """To call once weights have been assigned: has each layer take up their values."""
    for layer in holders(model).values():
        if layer.weights and not _has_lora(layer):
            layer.load_own_variables(_stored_arrays(layer))


def load_layer(layer: keras.Layer, entries: Entries, origin: object) -> None:
    if matches(layer, entries):
        return
    try:
        _load_entries(layer, entries)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"The layer {layer.name} has other state than in {origin}, and can't load that: {cause}"
        ) from error
    if _TOKENS in entries and not matches(layer, entries):
        raise ConfigError(
            f"The layer {layer.name} has another vocabulary than in {origin}, and can't load that "
            "one: either its own was given as an argument, or a token holds a line break, which "
            "Keras's files can't keep. Give the layer the same vocabulary."
        )


def matches(layer: keras.Layer, entries: Entries) -> bool:
    """Whether `layer` has that state already."""
    if not entries:
        return True
    own = entries_of(layer) or {}
    # A vocabulary that was given as an argument has no file, but is the same if its hash is.
    compared = [key for key in entries if _TOKENS not in entries or not key.startswith(_ASSETS)]
    return all(own.get(key) == entries[key] for key in compared)


def has_other_size(layer: keras.Layer, entries: Entries) -> bool:
    """Whether `layer` has a vocabulary already, of another size than the one in `entries`."""
    own = entries_of(layer) or {}
    return _SIZE in own and own[_SIZE] != entries.get(_SIZE)


def share(model: keras.Model, backend: Backend, kind: CollectiveKind = CollectiveKind.FIT) -> None:
    """A collective: gives every rank's layers the chief's state. Weights are not sent."""
    if backend.topology.processes == 1 or not holders(model):
        return
    state = saved(model)
    if len(set(backend.peers.all_gather_object(_sha256(state), kind))) > 1:
        chiefs, failure = backend.peers.broadcast_object(state, 0, kind), None
        try:
            load(model, chiefs, "rank 0's model")
        except ConfigError as error:
            failure = str(error)
        if failure := next(filter(None, backend.peers.all_gather_object(failure, kind)), None):
            raise ConfigError(failure)


def digest(model: keras.Model) -> str | None:
    """A hash of all that a traced function may hold as constants, or None if there is nothing."""
    if not (layers := holders(model)):
        return None
    fixed = {
        name: {str(i): w.numpy().tobytes() for i, w in enumerate(layer.non_trainable_weights)}
        for name, layer in layers.items()
    }
    return _sha256(saved(model)) + _sha256(fixed)


def as_arrays(state: LayerState) -> dict[str, np.ndarray]:
    """For a checkpoint."""
    return {
        f"{names.LAYERS}{name}/{key}": np.frombuffer(content, np.uint8)
        for name, entries in state.items()
        for key, content in entries.items()
    }


def from_arrays(arrays: Mapping[str, np.ndarray]) -> LayerState:
    state: LayerState = {}
    for array in arrays:
        if array.startswith(names.LAYERS):
            name, _, key = array.removeprefix(names.LAYERS).partition("/")
            state.setdefault(name, {})[key] = arrays[array].tobytes()
    return state


def _has_lora(layer: keras.Layer) -> bool:
    """Under LoRA, saving and loading would merge the factors into the kernel."""
    return bool(getattr(layer, "lora_enabled", False))


def _store(layer: keras.Layer) -> dict[str, Any]:
    """What the layer would put in a weights file."""
    store: dict[str, Any] = {}
    if not _has_lora(layer):
        layer.save_own_variables(store)
    return store


def _stored_arrays(layer: keras.Layer) -> dict[str, np.ndarray]:
    return {key: np.asarray(value) for key, value in _store(layer).items()}


def _values(layer: keras.Layer) -> Entries:
    """What the layer would put in a weights file, other than its weights."""
    found, weights = {}, set(map(id, layer.weights))
    for key, value in _store(layer).items():
        if id(value) not in weights:
            array = np.asarray(value)
            np.save(file := io.BytesIO(), np.array(array.tolist()) if array.dtype == "O" else array)
            found[_VALUES + key] = file.getvalue()
    return found


def _assets(layer: keras.Layer) -> Entries:
    if not hasattr(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        return {_ASSETS + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _load_entries(layer: keras.Layer, entries: Entries) -> None:
    def under(prefix: str) -> Entries:
        return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}

    if _BOUNDARIES in entries:
        layer.bin_boundaries = json.loads(entries[_BOUNDARIES])
    if values := {key: np.load(io.BytesIO(content)) for key, content in under(_VALUES).items()}:
        own = {} if entries_of(layer) is None else _stored_arrays(layer)
        layer.load_own_variables(own | values)
    if assets := under(_ASSETS):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in assets.items():
                if not (path := Path(folder, name).resolve()).is_relative_to(
                    Path(folder).resolve()
                ):
                    raise ValueError(f"{name} is not the name of an asset.")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            layer.load_assets(folder)


def _sha256(state: LayerState) -> str:
    sha = hashlib.sha256()
    for entries in state.values():
        for key, content in entries.items():
            sha.update(key.encode() + hashlib.sha256(content).digest())
    return sha.hexdigest()
