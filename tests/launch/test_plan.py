import contextlib
import dataclasses
from pathlib import Path

import pytest

from neurst_like.cluster.launchers.membership import Membership
from neurst_like.launch.job import Job
from neurst_like.launch.local import plan


def job_of(hosts, replicas):
    cluster = Membership("flags", hosts=hosts)
    return Job("multi_worker_mirrored", replicas, "a:b", Path(), cluster=cluster)


def topologies(job, offers):
    parts = [plan.part(job, offers, place, 0) for place in range(len(offers))]
    return [topology for part in parts for topology, _ in part.workers]


@pytest.mark.parametrize(
    ("visible", "gpu_shares"),
    [
        (["0", "1", "2", "3"], [(0, 1)] * 4),
        (["0,1", "2,3"], [(0, 2), (1, 2)] * 2),
        (["0,1,2,3"] * 4, [(0, 4), (1, 4), (2, 4), (3, 4)]),
    ],
)
def test_local_ranks_count_the_machines_workers_whichever_gpus_each_sees(
    monkeypatch, visible, gpu_shares
):
    job, offers = job_of(len(visible), 4), []
    monkeypatch.setattr(plan.network, "EVERY_INTERFACE", "127.0.0.1")
    with contextlib.ExitStack() as stack:
        for gpus in visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
            offers.append(stack.enter_context(plan.offered(job, "127.0.0.1")))
    planned = topologies(job, offers)
    assert [(t.local_rank, t.local_processes) for t in planned] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert [(t.gpu_index, t.gpus_needed) for t in planned] == gpu_shares


@pytest.mark.parametrize("differs", ["name", "boot_id"])
def test_each_machine_has_its_own_local_rank_0(differs):
    one = plan.Offer("node", "10.0.0.1", [50, 51], cpus=1, gpus=1, boot_id="a")
    other = dataclasses.replace(one, address="10.0.0.2", cpus=2, gpus=2, **{differs: "other"})
    planned = topologies(job_of(3, 3), [one, other, one])
    assert [(t.local_rank, t.local_processes) for t in planned] == [(0, 2), (0, 1), (1, 2)]
