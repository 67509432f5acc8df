"""Ray, with nodes that have their own addresses and can't see the user's files."""

import importlib.util
import json
import signal
import sys

import pytest

from neurst_like.checkpoints.store import Store
from support.commands import ENDLESS, alive, metrics, result, saved_steps, train, wait_for
from support.groups import MULTI_PROCESS
from support.namespaces import loopback_only, network, require

SCRIPT = """
import sys, neurst_like, helper
backend = neurst_like.get_backend()
total = float(backend.all_reduce(backend.rank + 1.0))
if backend.is_chief:
    open("total.txt", "w").write(f"{total} {helper.WORD} {sys.argv[1]}")
"""

CALL = """
import json, sys, ray
from neurst_like.launch.pools.commands import train_on
ray.init()
found = train_on("ray", "mine.gin", sys.argv[1], backend=sys.argv[2], replicas=2)
assert ray.is_initialized()
assert {g["state"] for g in ray.util.placement_group_table().values()} == {"REMOVED"}
print("returned", json.dumps(found))
"""

LATE_GROUP = """
import time, ray
from neurst_like.launch.pools.pool import Demand
from neurst_like.launch.pools.ray import RayPool
pool, table = RayPool(Demand(1, 2, 1, None)), ray.util.placement_group_table
def stale(group):
    ray.util.placement_group_table = table
    while table(group)["state"] != "CREATED":
        time.sleep(0.05)
    return {"state": "PENDING"}
ray.util.placement_group_table = stale
while not (hosts := pool.room()):
    time.sleep(0.05)
pool.close()
print(f"room for {hosts}")
"""

GPUS_OF_HOSTS = """
import pathlib, ray
from neurst_like.launch.pools.pool import Demand
from neurst_like.launch.pools.ray import RayPool
ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False)
pool = RayPool(Demand(2, 2, 1, None))
while not pool.room():
    pass
pool.start(2, lambda index, gpus: pathlib.Path(f"gpus-{index}.txt").write_text(gpus))
ray.get(pool._calls)
"""


@pytest.fixture(scope="module", autouse=True)
def _ray():
    require(importlib.util.find_spec("ray"), "needs ray (pip install ray)")


class Cluster:
    """A head without CPUs, on which the driver runs, and nodes of one CPU."""

    def __init__(self, site, hosts):
        self.site, (self.head, *self.spare) = site, hosts
        self.address = f"{self.head.address}:6379"
        self.nodes = {}
        self._ready(self._start(self.head, "--head", "--include-dashboard=false", "--num-cpus=0"))

    def add(self, count=1):
        hosts = [self.spare.pop(0) for _ in range(count)]
        for host in hosts:
            self.nodes[host] = self._start(host, f"--address={self.address}", "--num-cpus=1")
        for host in hosts:
            self._ready(self.nodes[host])

    def ours(self, word="neurst_like"):
        """Our processes on each node that has any."""
        found = {
            host: alive(node.family(), lambda p: any(word in part for part in p.cmdline()))
            for host, node in self.nodes.items()
        }
        return {host: processes for host, processes in found.items() if processes}

    def train(self, model_dir, *bindings, **flags):
        arguments = train(model_dir, *bindings, gin_file="mine.gin", launcher="ray", **flags)
        return self.site.command(self.head, *arguments, RAY_ADDRESS=self.address)

    def _start(self, host, *flags):
        # `ip netns exec` gives each command its own mounts. The driver needs the head's sockets.
        private = [self.site.home, *([self.site.scratch] if host != self.head else [])]
        mounts = "".join(f"mount -t tmpfs none {folder} && " for folder in private)
        hidden = ["sh", "-c", f'{mounts}exec "$@"', "sh"]
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        flags = [*flags, f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
        return self.site.start(host, *hidden, *ray, *flags, "--disable-usage-stats", cwd="/")

    def _ready(self, node):
        node.until(lambda: "Ray runtime started" in node.output)


@pytest.fixture(scope="module")
def cluster(site):
    with network(4) as hosts:
        cluster = Cluster(site, hosts)
        cluster.add(2)
        yield cluster


@pytest.fixture(scope="module")
def reference(site):
    return site.reference()


def newest(model_dir):
    return max(Store(model_dir / "checkpoints").steps(), default=0)


@pytest.mark.cluster
def test_without_a_cluster_a_local_one_is_started_and_stopped(site, reference):
    with loopback_only() as host:
        arguments = train("local", gin_file="mine.gin", backend="horovod", replicas=2)
        job = site.command(host, *arguments, "--launcher=ray")
        job.until(lambda: "Training on" in job.output)
        family = job.family()
        assert "files      local" in job.finish()
    assert result(site.project / "local")["weights_sha256"] == reference
    wait_for(lambda: not alive(family))


@pytest.mark.cluster
def test_a_host_gets_its_gpus_though_ray_is_told_not_to_set_the_variable(site):
    """Ray only counts GPUs, so the machine needs none."""
    command = ["env", "-u", "CUDA_VISIBLE_DEVICES", sys.executable, "-c", GPUS_OF_HOSTS]
    with loopback_only() as host:
        site.start(host, *command, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1").finish()
    assert sorted(path.read_text() for path in site.project.glob("gpus-*.txt")) == ["0", "1"]


@pytest.mark.cluster
def test_a_hangup_saves_the_job_though_the_local_cluster_gets_it_too(site):
    with loopback_only() as host:
        job = site.command(host, *train("hung", *ENDLESS, gin_file="mine.gin", launcher="ray"))
        job.until(lambda: saved_steps(site.project / "hung"))
        job.hang_up()
        output = job.finish(75)
    assert f"Stopped by a signal at step {saved_steps(site.project / 'hung')[-1]}," in output


@pytest.mark.cluster
@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_the_python_call_returns_the_local_runs_hash(site, cluster, reference, backend):
    model_dir = site.home / backend
    command = [sys.executable, "-c", CALL, model_dir, backend]
    output = site.start(cluster.head, *command, RAY_ADDRESS=cluster.address).finish()
    found = json.loads(output.partition("returned")[2].splitlines()[0])
    assert (found["backend"], found["replicas"]) == (backend, 2)
    assert found["weights_sha256"] == reference
    assert found == result(model_dir)
    assert Store(model_dir / "checkpoints").steps() == [8, 10, 12, 14, 16]
    assert {"rank-0.log", "rank-1.log"} <= {log.name for log in (model_dir / "logs").iterdir()}
    assert (model_dir / "model.keras").is_file()


@pytest.mark.cluster
def test_a_script_goes_with_its_modules_and_its_files_come_back(site, cluster):
    (site.project / "script.py").write_text(SCRIPT)
    (site.project / "helper.py").write_text("WORD = 'shipped'\n")
    flags = ["--launcher=ray", "--backend=horovod", "--replicas=2"]
    site.command(
        cluster.head, "run", *flags, "script.py", "--own", RAY_ADDRESS=cluster.address
    ).finish()
    assert (site.project / "total.txt").read_text() == "3.0 shipped --own"


@pytest.mark.cluster
def test_a_mistake_found_on_a_node_is_status_2_and_names_the_users_file(site, cluster):
    (wrong := site.home / "wrong.gin").write_text("Trainer.sead = 1\n")
    arguments = [*train("wrong", gin_file="mine.gin", launcher="ray"), f"--gin_file={wrong}"]
    output = site.command(cluster.head, *arguments, RAY_ADDRESS=cluster.address).finish(2)
    assert f"): {wrong}, line 1: Trainer has no parameter 'sead'" in output
    assert "Traceback" not in output


@pytest.mark.cluster
def test_a_job_too_large_for_the_cluster_says_so(cluster):
    job = cluster.train("large", backend="horovod", replicas=3, join_timeout=1)
    assert "no room for 3 host(s) on ray, each with 1 CPU(s)" in job.finish(1)


@pytest.mark.cluster
def test_all_the_room_is_taken_though_the_first_of_it_comes_between_two_looks(site, cluster):
    job = site.start(cluster.head, sys.executable, "-c", LATE_GROUP, RAY_ADDRESS=cluster.address)
    assert "room for 2" in job.finish()


@pytest.mark.cluster
def test_a_job_outlives_the_chiefs_node_grows_again_and_ends_with_the_same_hash(site, cluster):
    model_dir, hurry = site.home / "elastic", site.folder / "hurry"
    length = ["Trainer.train_steps = 200", "Trainer.checkpoint_steps = 4"]
    bindings = [*length, "Trainer.callbacks = [@Crawl()]", f"Crawl.until = '{hurry}'"]
    flags = {"backend": "horovod", "replicas": 2, "min_replicas": 1}
    job = cluster.train(model_dir, *bindings, **flags)

    def trains_on(replicas, start):
        job.until(lambda: job.output.count("Training on") == start)
        assert f"with {replicas} replica(s)" in job.output.rpartition("Training on")[2]
        before = newest(model_dir)
        job.until(lambda: newest(model_dir) > before)

    trains_on(2, start=1)
    (chief,) = cluster.ours("--host_index=0")
    cluster.nodes.pop(chief).kill()
    trains_on(1, start=2)
    assert f"{chief.address}): its process or its node has gone" in job.output
    cluster.add()
    trains_on(2, start=3)
    assert job.output.count("Resuming from step") == 2

    job.process.send_signal(signal.SIGTERM)
    output = job.finish(75)
    assert f"Stopped by a signal at step {newest(model_dir)}," in output
    assert not cluster.ours()

    hurry.touch()
    cluster.train(model_dir, *bindings, **flags).finish()
    assert result(model_dir)["weights_sha256"] == site.reference(*length)
    assert [line["step"] for line in metrics(model_dir)] == list(range(1, 201))
    assert newest(model_dir) == 200


@pytest.mark.cluster
def test_nothing_outlives_a_killed_driver(cluster):
    job = cluster.train("orphan", "Trainer.train_steps = 10000000", backend="byteps", replicas=2)
    job.until(lambda: "Training on" in job.output)
    assert len(cluster.ours()) == 2
    job.process.kill()
    wait_for(lambda: not cluster.ours())
