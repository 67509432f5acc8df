"""Reads a model's weights from wherever a run leaves them, and starts a new run from them."""

import collections
import contextlib
import dataclasses
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from neurst_like import private
from neurst_like.api.backend import Alone, Backend
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import format, layer_state, migrations, names
from neurst_like.checkpoints.state import sha256_of
from neurst_like.checkpoints.store import Store
from neurst_like.errors import ConfigError
from neurst_like.readers.models import open_model
from neurst_like.remote.mirror import fetched
from neurst_like.run_folder import adapter, outputs
from neurst_like.run_folder.adapter import InBase, Named
from neurst_like.step.transforms.patterns import listed, selected

_LORA_FACTOR = re.compile(r"(.*)/lora_(kernel|embeddings)_[ab]")

Shapes = list[tuple[str, tuple[int, ...]]]
"""The shapes of some weights, each after its path."""


class Saved(NamedTuple):
    """A model's weights, and its layers' other state, such as vocabularies."""

    weights: Named
    layers: layer_state.LayerState


def read(location: str, observer: Observer) -> Saved:
    """What is in a `.keras` file, an adapter, a checkpoint, or a run: final, or else newest."""
    with fetched(location, checkpoints=True, newest=1) as path:
        if path.suffix == adapter.SUFFIX:
            return Saved(adapter.read_into(None, path), {})
        if path.is_file() or outputs.is_finished(path):
            model = open_model(path if path.is_file() else path / outputs.MODEL)
            weights = [(weight.path, weight.numpy()) for weight in model.weights]
            return Saved(weights, layer_state.saved(model))
        if (path / format.MANIFEST).exists():
            return _saved_in(_read_checkpoint(path))
        if newest := Store(path / "checkpoints").latest(observer.warn):
            observer.notice(f"{location} has not finished. Using its checkpoint {newest.step}.")
            return _saved_in(newest)
    raise ConfigError(f"{location} is not a .keras file, a checkpoint, or a run that has one.")


def load_all(model: keras.Model, location: Path, observer: Observer) -> None:
    """Gives `model` all that is in the same model's file, checkpoint or run."""
    if location.suffix == adapter.SUFFIX:
        load_adapter(model, location)
        return
    if location.is_file():
        try:
            model.load_weights(location)
            if location.suffix == ".keras":
                private.load_assets(model, location)
        except (ValueError, KeyError, OSError, RuntimeError, zipfile.BadZipFile) as error:
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"Can't load {location} into the config's model: {cause}") from error
        return
    _assign_all(model, read(str(location), observer), location)


def load_adapter(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Puts what `save_adapter` wrote on a model that has been built from the same base."""
    found = adapter.read_into(model, Path(path))
    with (Backend.current or Alone()).scope():
        migrations.keep_per_head_factors(model, _shapes(found))
    _assign_all(model, Saved(found, {}), Path(path))


def factor_shapes(saved: Store | str) -> Shapes:
    """Those of LoRA's factors in a store's newest checkpoint, or in what `read` would read."""
    if isinstance(saved, Store):
        newest = saved.latest(lambda fault: None)  # A resume warns of any damage.
        return _shapes(_saved_in(newest).weights) if newest else []
    with fetched(saved, checkpoints=True, newest=1) as path:
        is_merged = path.suffix != adapter.SUFFIX and (path.is_file() or outputs.is_finished(path))
    return [] if is_merged else _shapes(read(saved, Observer()).weights)


def has_lora(checkpoint: Path) -> bool:
    return any(map(_LORA_FACTOR.fullmatch, _read_checkpoint(checkpoint).facts["paths"].values()))


def load_mean(model: keras.Model, checkpoints: Sequence[Path]) -> None:
    """Gives `model` the checkpoints' mean weights. Whole numbers are those of the first."""
    totals: list[np.ndarray] = []
    for folder in checkpoints:
        _assign_all(model, _saved_in(_read_checkpoint(folder)), folder)
        # The product of the factors' means is not the mean of their products.
        with lora_merged(model):
            arrays = model.get_weights()
        totals = totals or [a if a.dtype.kind in "biu" else np.zeros(a.shape) for a in arrays]
        for total, array in zip(totals, arrays, strict=True):
            if total.dtype.kind == "f":
                total += array.astype(np.float64) / len(checkpoints)
    for weight, total in zip(model.weights, totals, strict=True):
        weight.assign(total.astype(weight.dtype))
    layer_state.refresh(model)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Starts from another model's weights, matched by path without the models' own names.

    A layer's other state, such as a vocabulary, is loaded too. The patterns see it as the variable
    `<layer>/state`.

    Args:
        path: A `.keras` file, an adapter, a run's folder or a checkpoint, here or at a URL.
        include: A regular expression for the variables to load. By default, all.
        exclude: One for those to leave as they were initialised.
    """

    path: str
    include: str | None = None
    exclude: str | None = None

    def load(self, model: keras.Model, observer: Observer) -> None:
        paths = [weight.path for weight in model.weights]
        holders, states, chosen = layer_state.holders(model), _states(model), self._chosen(model)
        found, layers = read(self.path, observer)
        keys = _keys([path for path, _ in found], model)
        offered = _without_merged_lora(dict(zip(keys, found, strict=True)))
        ours = dict(zip(_keys(paths, model), model.weights, strict=True))
        loaded, left_out = set(), set()
        fates, other_rows = collections.defaultdict(list), False
        for index, (key, weight) in enumerate(ours.items()):
            array = offered[key][1] if key in offered else None
            if index not in chosen:
                fate = "left out by the patterns"
                left_out.add(key)
            elif array is None:
                fate = "not found"
            elif isinstance(array, InBase):
                fate = "in the frozen base"
                loaded.add(key)
            elif array.shape != tuple(weight.shape):
                fate = "of another shape"
                other_rows |= array.ndim == weight.ndim == 2 and len(array) != weight.shape[0]
            else:
                fate = "loaded"
                loaded.add(key)
                weight.assign(array)
            fates[fate].append(weight.path)
        unused = [path for key, (path, _) in offered.items() if key not in ours]
        if not fates["loaded"]:
            raise ConfigError(
                f"No variable can be loaded from {self.path}, which has "
                f"{listed([path for path, _ in found])}. The model has {listed(paths)}."
            )
        if any(map(_LORA_FACTOR.fullmatch, loaded)):  # Factors are of no use on another base.
            _require_same_base({key: value for key, (_, value) in offered.items()}, ours, self.path)
        for key in sorted(offered.keys() - loaded - left_out):
            if (factor := _LORA_FACTOR.fullmatch(key)) and f"{factor[1]}/{factor[2]}" in loaded:
                raise ConfigError(
                    f"The model has no place for {offered[key][0]} of {self.path}, so what LoRA "
                    "learned would be lost. Enable LoRA with the same rank, or start from that "
                    "run's model.keras or from what `average` writes, where it is merged."
                )
        for index, (name, layer) in enumerate(holders.items(), len(paths)):
            if name in layers:
                fate = "left out by the patterns"
                if index in chosen:
                    fate = self._load_state(layer, layers[name], other_rows)
                fates[fate].append(states[name])
            elif layer_state.entries_of(layer):
                fates["not found"].append(states[name])
        layer_state.refresh(model)
        report = {**fates, "only in that model": unused}
        lines = [
            f"  {len(names)} {fate}: {listed(names)}" for fate, names in report.items() if names
        ]
        observer.notice("\n".join([f"Warm start from {self.path}:", *lines]))

    def loads_factors(self, model: keras.Model) -> bool:
        """Whether the patterns pick any of LoRA's factors in `model`."""
        paths = enumerate(weight.path for weight in model.weights)
        return bool(
            {index for index, p in paths if _LORA_FACTOR.fullmatch(p)} & self._chosen(model)
        )

    def _chosen(self, model: keras.Model) -> set[int]:
        """The indices that the patterns pick, among the weights and then the layers' states."""
        choices = [*(weight.path for weight in model.weights), *_states(model).values()]
        return selected(choices, self.include, self.exclude, "WarmStart")

    def _load_state(
        self, layer: keras.Layer, entries: layer_state.Entries, other_rows: bool
    ) -> str:
        """Returns what became of it. `other_rows` says that a matrix has another number of rows."""
        # Then the table that a vocabulary of another size indexes is new, and fits only that one.
        if other_rows and layer_state.has_other_size(layer, entries):
            return "of another shape"
        try:
            layer_state.load_layer(layer, entries, self.path)
        except ConfigError as error:
            raise ConfigError(
                f"{error} Or leave it out, and the weights that depend on it, with "
                f"WarmStart.exclude = '{layer.name}/state|...'."
            ) from error
        return "loaded"


def _states(model: keras.Model) -> dict[str, str]:
    """The path by which a pattern knows each layer's other state."""
    holders = layer_state.holders(model).items()
    return {name: f"{layer.path or layer.name}/state" for name, layer in holders}


def _shapes(found: Named) -> Shapes:
    factors = ((path, array) for path, array in found if _LORA_FACTOR.fullmatch(path))
    return [(path, array.shape) for path, array in factors if not isinstance(array, InBase)]


def _read_checkpoint(folder: Path) -> format.Checkpoint:
    try:
        return format.read(folder)
    except format.DamagedError as error:
        raise ConfigError(f"The checkpoint {folder} is damaged: {error}.") from None


def _saved_in(checkpoint: format.Checkpoint) -> Saved:
    base = checkpoint.facts.get("base", {"arrays": ()})
    weights: Named = [
        (path, InBase(base["sha256"]) if key in base["arrays"] else checkpoint.arrays[key])
        for key, path in checkpoint.facts["paths"].items()
        if key.startswith(names.MODEL)
    ]
    return Saved(weights, layer_state.from_arrays(checkpoint.arrays))


def _assign_all(model: keras.Model, saved: Saved, origin: Path) -> None:
    """Matches weights by name, as a resume does."""
    found = saved.weights
    ours = names.of_weights([weight.path for weight in model.weights], model)
    theirs = names.of_weights([path for path, _ in found], model)
    renames = names.renames(theirs, ours)
    arrays = {renames.get(n, n): array for n, (_, array) in zip(theirs, found, strict=True)}
    weights = dict(zip(ours, model.weights, strict=True))
    held = {name: array for name, array in arrays.items() if not isinstance(array, InBase)}
    shapes = {n: tuple(w.shape) for n, w in weights.items() if n in held or n not in arrays}
    if shapes != {name: array.shape for name, array in held.items()}:
        raise ConfigError(
            f"The weights of {origin} have shapes {listed([str(a.shape) for a in held.values()])}, "
            f"and the config's model has {listed(list(map(str, shapes.values())))}."
        )
    _require_same_base(arrays, weights, origin)
    for name, array in held.items():
        weights[name].assign(array)
    layer_state.load(model, saved.layers, origin)
    layer_state.refresh(model)


def _require_same_base(
    found: Mapping[str, np.ndarray | InBase], ours: Mapping[str, keras.Variable], origin: object
) -> None:
    """Checks the weights that a file leaves out against the hash that it has for them."""
    hashes = {name: value.sha256 for name, value in found.items() if isinstance(value, InBase)}
    if hashes and sha256_of(ours[name] for name in hashes if name in ours) not in hashes.values():
        raise ConfigError(
            f"{origin} was trained on another frozen base than the model has, and doesn't hold "
            "that base. Build the model from the same pretrained weights, or use the run's "
            f"{outputs.MODEL}."
        )


def _keys(paths: Sequence[str], model: keras.Model) -> list[str]:
    """The weights' names, without the name of the model that they are in."""
    parts = [path.split("/") for path in paths]
    if len({path[0] for path in parts}) == 1 and min(map(len, parts)) > 2:
        paths = ["/".join(path[1:]) for path in parts]
    return names.of_weights(paths, model)


@contextlib.contextmanager
def lora_merged(model: keras.Model) -> Iterator[None]:
    """For a block, adds LoRA's factors into the kernels and zeroes them, as a save and load do."""
    layers = [x for x in private.all_layers(model) if getattr(x, "lora_enabled", False)]
    before = [layer.get_weights() for layer in layers]
    for layer in layers:
        variables: dict[str, keras.Variable] = {}
        layer.save_own_variables(variables)
        layer.load_own_variables(variables)
    yield
    for layer, values in zip(layers, before, strict=True):
        layer.set_weights(values)


def _without_merged_lora(
    weights: dict[str, tuple[str, np.ndarray | InBase]],
) -> dict[str, tuple[str, np.ndarray | InBase]]:
    """A `.keras` file opens with both LoRA factors zero, where neither would get a gradient."""
    factors = {key: match[1] for key in weights if (match := _LORA_FACTOR.fullmatch(key))}
    unmerged = {layer for key, layer in factors.items() if np.any(weights[key][1])}
    return {k: v for k, v in weights.items() if k not in factors or factors[k] in unmerged}
