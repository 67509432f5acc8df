"""Processes share the loading of a loader that is read by index, if that changes no batch."""

import pytest

from neurst_like import private
from neurst_like.api.source import digest
from neurst_like.data.reading.epochs import Epochs
from support.groups import on_groups, outcome
from support.loader_cases import BATCHES, GROUPS, LOADERS, SHARED
from support.problems import scalar

jobs = on_groups(GROUPS[1:])


@pytest.mark.parametrize("name", LOADERS)
def test_one_process_reads_the_batches_that_keras_reads(name):
    epochs, plain = Epochs.of(scalar(), LOADERS[name]()), private.data_adapter(LOADERS[name]())
    for seed in range(2):
        plain.on_epoch_begin()
        assert digest(list(epochs.read(seed))) == digest(list(plain.get_numpy_iterator()))
        plain.on_epoch_end()


@jobs
def test_every_process_gets_the_batches_that_one_would_load(backend, replicas):
    (alone,) = outcome("single", 1, "batches_of_loaders")
    expected = {name: [hashes, name in SHARED] for name, (hashes, _) in alone.items()}
    assert outcome(backend, replicas, "batches_of_loaders") == [expected] * replicas


@jobs
def test_a_job_loads_each_batch_once_and_ends_as_one_replica_does(backend, replicas):
    (alone,) = outcome("single", 1, "training_on_a_loader")
    found = outcome(backend, replicas, "training_on_a_loader")
    for each in found:
        assert each["fit"]["weights"] == each["resumed"]["weights"] == alone["fit"]["weights"]
        assert each["Trainer"]["weights"] == alone["Trainer"]["weights"]
        assert each["evaluate"]["loss"] == pytest.approx(alone["evaluate"]["loss"])
    for call, passes in {"fit": 3, "evaluate": 1, "Trainer": 3}.items():
        # To compare them, all load the first batch of each pass, and that of the first pass twice.
        compared = (replicas - 1) * (passes + 1)
        assert sum(each[call]["loads"] for each in found) == passes * BATCHES + compared
