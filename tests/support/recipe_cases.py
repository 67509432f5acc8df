"""More of support.cases: drawn recipes, for tests/step/test_properties.py."""

import functools
import hashlib

from support.cases import case_on
from support.recipes import EXAMPLES, default_recipe, exact_recipe

NUMBERS = range(max(2, EXAMPLES // 2))
GROUPS = (("horovod", 2), ("mirrored", 3))


DEFAULT_GROUPS = dict(
    enumerate([("horovod", 2), ("byteps", 3), ("multi_worker_mirrored", 4), ("mirrored", 3)])
)
"""The group on which each recipe with default settings is trained."""


def default_weights(number, backend, folder):
    return [array.tolist() for array in default_recipe(number).by_fit(backend)[0]]


def weights_hash(number, backend, folder):
    """Even numbers are trained by `Trainer`, and odd ones by `fit`."""
    recipe = exact_recipe(number)
    if number % 2 == 0:
        return recipe.by_trainer().weights_sha256
    weights, _ = recipe.by_fit(backend)
    return hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()


for _name, _replicas in (("single", 1), *GROUPS):
    for _number in NUMBERS:
        _function = functools.partial(weights_hash, _number)
        case_on((_name, _replicas), name=f"recipe_{_number}_on_{_name}")(_function)
for _number, _group in DEFAULT_GROUPS.items():
    case_on(_group, name=f"default_recipe_{_number}")(functools.partial(default_weights, _number))
