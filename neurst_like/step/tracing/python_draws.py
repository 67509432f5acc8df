"""Seeds the draws that a model makes in Python while it is traced, as `AugMix` does.

As in Keras, such a draw is a constant of the graph. Every rank and every restart traces the model
anew, and all must get the same graph.
"""

import contextlib
import functools
import random
from collections.abc import Iterator

import numpy as np

from neurst_like.private.patches import Patch, instead


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """In the block, this thread's calls of `random.*` and `np.random.*` go to new generators.

    The global ones are not reseeded, since a data loader's thread may be drawing from them.
    """
    generators = {random: random.Random(seed), np.random: np.random.RandomState(seed)}
    with contextlib.ExitStack() as patches:
        for module, generator in generators.items():
            for name in filter(functools.partial(hasattr, generator), module.__all__):
                own = instead(getattr(generator, name))
                patches.enter_context(Patch(module, name).in_this_thread(own))
        yield
