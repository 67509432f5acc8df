import subprocess
import sys

import pytest
import tensorflow as tf

from neurst_like.training.layout import Segment, in_buckets
from support.commands import result, train
from support.namespaces import network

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


@pytest.mark.cluster
@pytest.mark.parametrize("backend", ["horovod", "byteps", "multi_worker_mirrored"])
def test_across_hosts_a_bucket_is_summed_before_the_backward_pass_ends(backend, tmp_path):
    (config := tmp_path / "gated.gin").write_text(CONFIG)
    with network(2) as hosts:
        job = {"backend": backend, "replicas": 2, "gin_file": config, "hosts": 2}
        arguments = train(tmp_path / "run", coordinator=f"{hosts[0].address}:29400", **job)
        command = [sys.executable, "-m", "neurst_like", *arguments]
        launchers = [
            subprocess.Popen(host.command(*command, f"--host_index={index}"))
            for index, host in enumerate(hosts)
        ]
        assert [launcher.wait() for launcher in launchers] == [0, 0]
    assert result(tmp_path / "run")["step"] == 3
