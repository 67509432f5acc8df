"""Names for weights and optimizer slots that are unique, and the same in every process.

Keras's own paths are neither. It numbers `dense_7` by how many Dense layers the process has made,
and two layers may share a name. All of this works on strings, so that the paths in a checkpoint of
format 1 get the same names as live variables do.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

import keras

from neurst_like import private

# An array is `model/<weight>`, `optimizers/<optimizer>/<weight>/<slot>`, or, for a step count and
# the like, `optimizers/<optimizer>/<variable>`. A layer's other state is `layers/<layer>/<entry>`.
MODEL = "model/"
OPTIMIZERS = "optimizers/"
LAYERS = "layers/"


def of_weights(paths: Sequence[str], model: keras.Model) -> list[str]:
    """The paths, with the names that Keras made up numbered within the model, in order."""
    kinds = {"variable", *(_kind(type(layer).__name__) for layer in private.all_layers(model))}
    numbers: dict[str, dict[tuple[str, int], int]] = collections.defaultdict(dict)
    repeats: collections.Counter[str] = collections.Counter()

    def renumbered(name: str, repeat: int) -> str:
        stem = re.sub(r"_\d+$", "", name)
        if _kind(stem) not in kinds:
            return name
        number = numbers[stem].setdefault((name, repeat), len(numbers[stem]))
        return f"{stem}_{number}" if number else stem

    names = []
    for path in paths:
        parts = path.split("/")
        # A path that comes again is of another layer: a loaded `dense` beside a new one, say.
        layer_repeats = {len(parts) - 2: repeats[path]}
        names.append("/".join(renumbered(p, layer_repeats.get(i, 0)) for i, p in enumerate(parts)))
        repeats[path] += 1
    return _unique(names)


def of_slots(
    optimizer: str, variables: Sequence[str], weights: Iterable[tuple[str, str]]
) -> list[str]:
    """The array name of each of an optimizer's variables.

    Keras keeps no link from a slot to its weight, but calls the momentum of `dense/kernel`
    `dense_kernel_momentum`.

    Args:
        optimizer: The optimizer's name.
        variables: Keras's name for each of its variables, in order.
        weights: The path and the name of each weight that it trains, in order.
    """
    by_prefix = collections.defaultdict(list)
    leaves = {}
    for path, name in weights:
        by_prefix[path.replace("/", "_")].append(name)
        leaves[name] = path.rpartition("/")[2]
    repeats: collections.Counter[str] = collections.Counter()
    found = []
    for variable in variables:
        prefix = variable
        while (prefix := prefix.rpartition("_")[0]) and prefix not in by_prefix:
            pass
        if prefix:
            namesakes = by_prefix[prefix]
            weight = namesakes[repeats[variable] % len(namesakes)]
            found.append((weight, variable.removeprefix(f"{prefix}_")))
            repeats[variable] += 1
        else:
            found.append(("", re.sub(r"^variable_\d+$", "variable", variable)))

    # Adafactor calls a weight's two factors just `kernel`, and makes them before its velocity.
    for index in reversed(range(len(found) - 1)):
        weight = found[index + 1][0]
        if weight and not found[index][0] and variables[index] == leaves[weight]:
            found[index] = (weight, "factor")
    # A LossScaleOptimizer lists its own variables first, and they end with the scale.
    wrapper = variables.index("dynamic_scale") + 1 if "dynamic_scale" in variables else 0
    found[:wrapper] = [(weight, f"loss_scale/{slot}") for weight, slot in found[:wrapper]]

    slots = [f"{weight}/{slot}" if weight else slot for weight, slot in found]
    return [f"{OPTIMIZERS}{optimizer}/{slot}" for slot in _unique(slots)]


def renames(saved: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Nothing if two models have the same weight names. Otherwise, pairs them in order.

    Layers may be renamed between runs, by hand or by a counter of the user's own.
    """
    if set(saved) == set(present) or len(saved) != len(present):
        return {}
    return {old: new for old, new in zip(saved, present, strict=True) if old != new}


def with_renames(array: str, renames: Mapping[str, str]) -> str:
    """The name of an array, once the weights have been renamed."""
    parts = re.fullmatch(f"({MODEL})(.+)()", array) or re.fullmatch(
        f"({OPTIMIZERS}[^/]+/)(.+)(/[^/]+)", array
    )
    return parts[1] + renames.get(parts[2], parts[2]) + parts[3] if parts else array


def _kind(name: str) -> str:
    return name.replace("_", "").lower()


def _unique(names: Sequence[str]) -> list[str]:
    """The second of a name gets `#2`, and so on."""
    seen: collections.Counter[str] = collections.Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(f"{name}#{seen[name]}" if seen[name] > 1 else name)
    return unique
