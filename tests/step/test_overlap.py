import subprocess
import sys

import keras
import pytest
import tensorflow as tf

from neurst_like.step.core.layout import Segment, in_buckets
from support.commands import result, train
from support.groups import MULTI_PROCESS
from support.namespaces import network
from support.problems import assert_close

CONFIG = """
import support.overlap
Trainer.task = @SupervisedTask()
SupervisedTask.model_fn = @gated_model
SupervisedTask.train = @gated_data()
SupervisedTask.loss = 'mse'
Trainer.global_batch_size = 8
Trainer.micro_batch_size = 4
Trainer.train_steps = 3
Trainer.jit_compile = False
Trainer.bucket_megabytes = 1
"""


@pytest.mark.parametrize(("count", "sizes"), [(7, [7]), (37, [2, 8, 8, 6, 4, 3, 2, 2, 2])])
def test_the_buckets_that_leave_soonest_are_smaller(count, sizes):
    segments = [Segment("gradient", "", (16,), index) for index in range(count)]
    buckets = in_buckets(segments, tf.float32, 8 * 64, None)
    assert [len(bucket.segments) for bucket in buckets] == sizes


@pytest.mark.parametrize(("count", "sizes"), [(8, [8]), (9, [1, 8]), (16, [8, 8])])
def test_buckets_that_do_not_grow_are_as_few_as_may_be(count, sizes):
    segments = [Segment("gradient", "", (16,), index) for index in range(count)]
    buckets = in_buckets(segments, tf.float32, 8 * 64, None, grows=False)
    assert [len(bucket.segments) for bucket in buckets] == sizes


def across_two_hosts(backend, config, model_dir, *bindings):
    with network(2) as hosts:
        job = {"backend": backend, "replicas": 2, "gin_file": config, "hosts": 2}
        arguments = train(model_dir, *bindings, coordinator=f"{hosts[0].address}:29400", **job)
        command = [sys.executable, "-m", "neurst_like", *arguments]
        launchers = [
            subprocess.Popen(host.command(*command, f"--host_index={index}"))
            for index, host in enumerate(hosts)
        ]
        assert [launcher.wait() for launcher in launchers] == [0, 0]


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "gated.gin").write_text(CONFIG)
    return path


@pytest.mark.cluster
@pytest.mark.parametrize("backend", MULTI_PROCESS)
def test_across_hosts_a_bucket_is_summed_before_the_backward_pass_ends(backend, config, tmp_path):
    across_two_hosts(backend, config, tmp_path / "run")
    assert result(tmp_path / "run")["step"] == 3


@pytest.mark.cluster
@pytest.mark.parametrize("exact", [False, True])
def test_across_hosts_xla_gives_one_replicas_weights(exact, config, cli, tmp_path):
    bindings = ["gated_model.gate = False", "Trainer.jit_compile = True"]
    bindings += [f"Trainer.exact = {exact}", "Trainer.micro_batch_size = 2"]
    bindings += ["Trainer.optimizer = @keras.optimizers.SGD()"]
    across_two_hosts("byteps", config, tmp_path / "two", *bindings)
    assert cli(*train(tmp_path / "one", *bindings, gin_file=config)).status == 0
    models = (keras.saving.load_model(tmp_path / run / "model.keras") for run in ("one", "two"))
    assert_close(*(model.get_weights() for model in models), within=0 if exact else 1e-6)
