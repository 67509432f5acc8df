import importlib.util

import pytest

from support import shared_job
from support.namespaces import require

pytestmark = pytest.mark.cluster


def outcome(case, backend, replicas):
    require(importlib.util.find_spec("torch"), "It needs the extra dev-torch.")
    names = ("trainer", "fit")
    return shared_job.of_module("support.torch_datasets", names, backend, replicas)[case]


@pytest.mark.parametrize("case", ["trainer", "fit"])
def test_a_random_dataset_gives_one_hash_on_any_replicas_and_after_a_resume(case):
    found = [*outcome(case, "single", 1), *outcome(case, "horovod", 2)]
    assert len(found) == 3
    assert len({run["weights"] for process in found for run in process.values()}) == 1


def test_a_process_loads_only_its_share_and_a_resume_none_that_it_skips():
    [alone], shared = outcome("trainer", "single", 1), outcome("trainer", "horovod", 2)
    assert alone["resumed"]["loads"] < alone["unbroken"]["loads"] / 3
    assert all(each["unbroken"]["loads"] < 0.75 * alone["unbroken"]["loads"] for each in shared)
