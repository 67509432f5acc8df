"""Each engine on more than ten replicas, where an order by name is no longer that of the ranks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import GradAccumModel
from neurst_like.api.observer import Observer
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch
from support.groups import ENGINES

REPLICAS = 12
RANKS = list(range(REPLICAS))
ROOT = 10
SUBGROUP = [1, 2, 10, 11]


def trained(wrap):
    """The weights after two steps, of a model that is large enough for its optimizer to be cut."""
    x = np.random.default_rng(0).normal(size=(48, 480)).astype("float32")
    dense = keras.layers.Dense(480, kernel_initializer=keras.initializers.GlorotUniform(seed=1))
    model = wrap(keras.Sequential([keras.Input((480,)), dense]))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", jit_compile=False)
    model.fit(x, x, batch_size=48, epochs=2, verbose=0)
    return dense.kernel.numpy()


def in_worker(backend, observer, folder):
    def collectives():
        rank = backend.rank
        mine, to_each = tf.constant([rank], tf.float32), tf.range(REPLICAS, dtype=tf.float32)
        return {
            "all_reduce": backend.all_reduce(mine),
            "broadcast": backend.broadcast(mine, ROOT),
            "all_gather": backend.all_gather(tf.repeat(mine, 1 + rank % 2)),
            "reduce_scatter": backend.reduce_scatter(to_each + 100 * mine),
            "all_to_all": backend.all_to_all(to_each + 100 * mine)[0],
        }

    results = [{k: v.numpy().tolist() for k, v in own.items()} for own in backend.run(collectives)]
    with backend.scope():
        kernel = trained(lambda model: GradAccumModel(model, shard_optimizer=True))
    np.save(f"{folder}/{backend.topology.rank}.npy", kernel)
    among = None
    if backend.name in ("horovod", "multi_worker_mirrored"):
        group = backend._subgroup(SUBGROUP)
        among = group and group.all_gather([float(backend.rank)]).numpy().tolist()
    return {"replicas": results, "subgroup": among}


@pytest.mark.cluster
@pytest.mark.parametrize("engine", ENGINES)
def test_the_collectives_and_a_sharded_optimizer_are_right(engine, tmp_path):
    target, arguments = "collectives.test_twelve_replicas:in_worker", {"folder": str(tmp_path)}
    processes = launch(Job(engine, REPLICAS, target, tmp_path, arguments), Observer())

    assert [own for process in processes for own in process["replicas"]] == [
        {
            "all_reduce": [sum(RANKS)],
            "broadcast": [ROOT],
            "all_gather": [other for other in RANKS for _ in range(1 + other % 2)],
            "reduce_scatter": [REPLICAS * rank + 100 * sum(RANKS)],
            "all_to_all": [rank + 100 * other for other in RANKS],
        }
        for rank in RANKS
    ]
    if engine in ("horovod", "multi_worker_mirrored"):
        assert [p["subgroup"] for p in processes] == [
            SUBGROUP if rank in SUBGROUP else None for rank in RANKS
        ]
    plain = trained(lambda model: model)
    for rank in range(len(processes)):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), plain, atol=1e-6)
