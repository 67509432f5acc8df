"""On any replica count, an epoch has the examples that plain iteration gives, with their labels.

For a long search, run `PROPERTY_EXAMPLES=100 ONLY_CASES=drawn_pipelines pytest` on this file.
"""

import dataclasses
import random

import numpy as np
import pytest

from neurst_like.data.reading.epochs import Epochs
from support import pipelines
from support.groups import groups_of, outcome


@pytest.mark.parametrize("number", range(8 * pipelines.EXAMPLES))
def test_a_rewritten_pipeline_gives_plain_iterations_batches_in_their_order(number, tmp_path):
    recipe = pipelines.Pipeline.drawn(random.Random(number))
    seeded = [("shuffle", c[1], 3, c[3]) if c[0] == "shuffle" else c for c in recipe.calls]
    recipe = dataclasses.replace(recipe, calls=tuple(seeded), sharded=False)
    plain, dataset = recipe.made(tmp_path / "plain"), recipe.made(tmp_path / "ours")
    for _ in range(2):  # As two calls of `fit` would, with a pass of the user's own between them.
        epochs = Epochs.of(pipelines.identity(), dataset)
        for _ in range(2):
            rows = list(epochs.read(0))
            found = epochs.reader.decoded(rows[::-1])[::-1]
            np.testing.assert_equal(found, list(plain.as_numpy_iterator()), str(recipe))
        np.testing.assert_equal(*(list(each.as_numpy_iterator()) for each in (dataset, plain)))


@groups_of("drawn_pipelines")
def test_trainer_fit_and_evaluate_have_the_examples_of_plain_iteration(backend, replicas):
    assert outcome(backend, replicas, "drawn_pipelines") == [[]] * replicas


@groups_of("awkward_pipelines")
@pytest.mark.parametrize(
    "name",
    [
        "shard after a look",
        "shard after other seeds",
        "shard by hand",
        "shard of a generator",
        "file cache",
        "file cache of a shard",
        "map with other arrays",
    ],
)
def test_no_example_is_lost_where_the_ranks_would_disagree(backend, replicas, name):
    assert [each[name] for each in outcome(backend, replicas, "awkward_pipelines")] == [True] * 2


@groups_of("awkward_pipelines")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("shard of other arrays", "other arrays or files on each rank"),
        ("shard of a shuffled generator", "The generator before shard_dataset gives other"),
        ("shard of a chance split", "split by a shuffle that has no seed"),
    ],
)
def test_shards_that_would_overlap_are_refused(backend, replicas, name, cause):
    assert all(cause in each[name] for each in outcome(backend, replicas, "awkward_pipelines"))
