"""Spark barrier stages, and the Parquet folders that Spark writes."""

import importlib.util
import json
import sys

import numpy as np
import pytest

from neurst_like.readers import read_table
from support.commands import ENDLESS, result, saved_steps, train
from support.groups import MULTI_PROCESS
from support.namespaces import loopback_only, require, require_tool

pytestmark = pytest.mark.cluster

TABLE = """
import gin, numpy as np
from neurst_like.readers import read_table

@gin.configurable
def rows(path):
    table = read_table(path, "y", numeric=["a", "price", "year"], categorical=[])
    columns, y = table.read(np.arange(len(table)))
    return np.stack([columns["a"], columns["price"], columns["year"] - 2020], axis=1), y
"""

BINDINGS = ["import table", "SupervisedTask.train = @rows()", "rows.path = 'rows.parquet'"]

# Executors in processes of their own, under a session that was there before the call.
SESSION = f"""
import json, neurst_like
from pyspark.sql import SparkSession

builder = SparkSession.builder.master("local-cluster[2,1,512]").config("spark.ui.enabled", False)
spark = builder.config("spark.executor.memory", "512m").getOrCreate()
spark.range(0, 60, 1, 2).selectExpr(
    "sin(id) as a",
    "cast(id / 8 as decimal(8, 3)) as price",
    "2020 + id % 3 as year",
    "if(id % 5 = 0, null, concat('a b/', id % 2)) as shop",
    "timestamp'2024-01-02 03:04:05' as moment",
    "cos(id) as y",
).write.partitionBy("year", "shop").parquet("rows.parquet")
found = dict()
for backend in {MULTI_PROCESS}:
    found[backend] = neurst_like.train_on(
        "spark", "mine.gin", backend, backend=backend, replicas=2, gin_param={BINDINGS}
    )
found["count"] = spark.range(3).count()
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def host():
    require(importlib.util.find_spec("pyspark"), "needs pyspark (pip install pyspark)")
    require_tool("java", "default-jre-headless")
    with loopback_only() as host:
        yield host


@pytest.fixture(scope="module")
def found(site, host):
    (site.project / "table.py").write_text(TABLE)
    variables = {"PYSPARK_PYTHON": sys.executable, "SPARK_WORKER_DIR": str(site.scratch)}
    site.start(host, sys.executable, "-c", SESSION, **variables).finish()
    return json.loads((site.project / "found.json").read_text())


@pytest.fixture(scope="module")
def reference(site, found):
    return site.reference(*BINDINGS)


@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_the_python_call_returns_the_local_runs_hash(found, reference, backend):
    assert (found[backend]["backend"], found[backend]["replicas"]) == (backend, 2)
    assert found[backend]["weights_sha256"] == reference


def test_the_users_session_goes_on(found):
    assert found["count"] == 3


def test_a_partitioned_folder_is_read_as_spark_wrote_it(site, found):
    table = read_table(site.project / "rows.parquet", "y")
    columns, y = table.read(np.arange(len(table)))
    ids = np.rint(columns["price"] * 8).astype(int)
    assert sorted(ids) == list(range(60))
    np.testing.assert_allclose(y, np.cos(ids), atol=1e-6)
    np.testing.assert_array_equal(columns["year"], 2020 + ids % 3)
    assert list(columns["shop"]) == [f"a b/{n % 2}" if n % 5 else "" for n in ids]


def test_without_a_session_a_local_one_has_a_slot_for_each_replica(site, host, reference):
    arguments = train("local", *BINDINGS, gin_file="mine.gin", backend="horovod", replicas=3)
    site.command(host, *arguments, "--launcher=spark").finish()
    assert result(site.project / "local")["replicas"] == 3
    assert result(site.project / "local")["weights_sha256"] == reference


def test_a_local_master_with_too_few_slots_is_refused(site, host):
    arguments = train("few", gin_file="mine.gin", backend="horovod", replicas=2, launcher="spark")
    assert "Use local[2]" in site.command(host, *arguments, MASTER="local[1]").finish(2)


def test_a_task_may_have_a_fraction_of_a_cpu(site, host):
    (site.project / "empty.py").touch()
    half = {"PYSPARK_SUBMIT_ARGS": "--conf spark.task.cpus=0.5 pyspark-shell", "MASTER": "local[1]"}
    flags = ["--launcher=spark", "--backend=horovod", "empty.py"]
    assert "0.5 CPU(s)" in site.command(host, "run", "--replicas=2", *flags, **half).finish()
    assert "Use local[2]" in site.command(host, "run", "--replicas=3", *flags, **half).finish(2)


def test_a_hangup_saves_the_job_though_the_local_cluster_gets_it_too(site, host):
    job = site.command(host, *train("hung", *ENDLESS, gin_file="mine.gin", launcher="spark"))
    job.until(lambda: saved_steps(site.project / "hung"))
    job.hang_up()
    output = job.finish(75)
    assert f"Stopped by a signal at step {saved_steps(site.project / 'hung')[-1]}," in output
