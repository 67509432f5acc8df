"""More of support.cases: drawn recipes in exact mode, for tests/step/test_properties.py."""

import functools
import hashlib

from support.cases import case_on
from support.recipes import EXAMPLES, exact_recipe

_NADAM_WITH_A_LOSS_SCALE = 3  # It has state that Keras doesn't list: see `optimizer_state`.
NUMBERS = sorted({*range(max(2, EXAMPLES // 2)), _NADAM_WITH_A_LOSS_SCALE})
GROUPS = (("horovod", 2), ("mirrored", 3))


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
