"""Arrays that are split over the replicas are saved and loaded. See tests/checkpoints."""

import contextlib
import hashlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from neurst_like import TrainingError
from neurst_like.checkpoints import format, identity, sharded
from neurst_like.checkpoints.manager import CheckpointManager, RunFacts
from neurst_like.checkpoints.state import TrainState, sha256_of
from neurst_like.data.cut import share
from neurst_like.step.sharding import rows, shards
from neurst_like.training.monitors import KeepBest
from support.cases import Records, case
from support.groups import TWO_KINDS
from support.problems import random

TABLE = random(23, 4)
SHA256 = hashlib.sha256(TABLE.tobytes()).hexdigest()
LAYOUTS = {
    "whole": None,
    "strided": shards.strided,
    "ranges": lambda count, replicas: [share(count, replicas, r) for r in range(replicas)],
    "last_has_all": lambda count, replicas: [*[range(0)] * (replicas - 1), range(count)],
}


@contextlib.contextmanager
def table_run(backend, folder, layout, values):
    """A manager for a model that is one table, whose shards have a spare row."""
    with backend.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(*TABLE.shape)])
    (table,) = model.weights
    if LAYOUTS[layout]:
        owned = LAYOUTS[layout](len(TABLE), backend.size)
        local = [tf.Variable(tf.ones([len(owned[r]) + 1, 4])) for r in backend.local_replicas]
        shards.mark(table, shards.Shards(TABLE.shape, owned, local, backend))
        shards.of(table).fill(lambda wanted: values[wanted])
    else:
        table.assign(values)
    state, facts = TrainState(model, {}, backend), RunFacts(identity.of_model(model), {}, {}, {})
    arguments = (5, KeepBest(monitor="loss"), state, facts, backend, Records())
    with contextlib.closing(CheckpointManager(folder, *arguments)) as manager:
        yield manager


@case(2)
def split_arrays(backend, folder):
    """For some ways to write a table and to read it, the hash of what was read."""
    found = {}
    for written, read, sees in [
        ("whole", "last_has_all", False),
        ("strided", "ranges", True),
        ("ranges", "strided", False),
        ("last_has_all", "whole", True),
    ]:
        name = f"{written}-{read}-{sees}"
        run = folder / name if backend.is_chief else None
        with (
            mock.patch.object(sharded, "can_use", sharded.can_use if sees else lambda _: False),
            mock.patch.object(sharded, "_PIECE_BYTES", 200),
            mock.patch.object(rows, "_PIECE_BYTES", 100),
        ):
            with table_run(backend, run, written, TABLE) as manager:
                manager.save(1, {}, {})
                manager.offer(1, {"loss": 1.0})
                manager.offer(2, {"loss": 2.0})
                manager.wait()
            with table_run(backend, run, read, 0 * TABLE) as manager:
                manager.resume(2)
                found[name] = {"hash": sha256_of(manager.variables.model.weights)}
        if run:
            (best,) = format.read(run / "best/1").arrays.values()
            found[name]["best"] = hashlib.sha256(best.tobytes()).hexdigest()
            found[name]["files"] = sorted(str(p.relative_to(run)) for p in run.glob("*/*/*"))
    return found


@case(2, only=TWO_KINDS)
def one_shard_is_not_finite(backend, folder):
    values = TABLE.copy()
    values[1, 0] = np.inf
    with table_run(backend, folder if backend.is_chief else None, "strided", values) as manager:
        try:
            manager.save(1, {}, {})
        except TrainingError as error:
            backend.barrier()
            return [str(error), [path.name for path in folder.glob("checkpoints/*")]]
