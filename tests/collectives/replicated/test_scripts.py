"""Ranks that reduce their gradients end with equal weights, or the job stops with the cause."""

import numpy as np
import pytest

from support.groups import MULTI_PROCESS
from support.shared_job import of_script

SCRIPT = "tests/collectives/replicated/script.py"
BACKENDS = [pytest.param(name, marks=pytest.mark.cluster) for name in MULTI_PROCESS]


@pytest.fixture(scope="module", params=BACKENDS)
def job(request):
    return of_script(SCRIPT, request.param, 2)


def assert_same(first, second, atol=0.0):
    for mine, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=atol)


@pytest.mark.parametrize("case", ["unshared_start", "chiefs_callbacks"])
@pytest.mark.parametrize("wrapper", ["library", "horovod"])
def test_fit_gives_what_rank_0_would_get_alone_on_all_the_data(job, case, wrapper):
    first, second = job[case]
    assert_same(first[wrapper]["weights"], second[wrapper]["weights"])
    assert_same(first[wrapper]["weights"], first["alone"]["weights"], 1e-6)
    if wrapper == "library":
        assert second[wrapper]["loss"] == pytest.approx(first["alone"]["loss"], abs=1e-6)
    else:  # Logs are each rank's own, as in Horovod.
        assert first[wrapper]["loss"] != second[wrapper]["loss"]


@pytest.mark.parametrize("how", ["unbuilt", "loop"])
def test_frozen_weights_are_shared_in_a_model_built_late_and_in_a_loop(job, how):
    assert_same(*(each[how]["weights"] for each in job["unshared_start"]))


@pytest.mark.parametrize("how", ["library", "horovod", "tape"])
def test_moving_statistics_are_of_all_ranks_batches(job, how):
    first, second = job["batch_norm"]
    assert_same(first[how], second[how])
    np.testing.assert_allclose(first[how][-4], first["alone"]["weights"][-4], atol=1e-6)


def test_synchronized_batch_norm_sees_the_global_batch(job):
    for each in job["batch_norm"]:
        assert_same(each["synchronized"]["weights"], each["alone"]["weights"], 1e-5)


def test_layers_that_adapted_on_their_own_shard_take_rank_0s_state(job):
    assert_same(*job["adapted_on_shards"])


def test_a_local_layer_stays_each_ranks_own(job):
    equal = [np.array_equal(*pair) for pair in zip(*job["local_layer"], strict=True)]
    assert equal == [True, True, False, False, True, True]


def test_a_rank_that_joined_early_catches_up_with_the_last(job):
    (behind, caught_up, later), (ahead, _, later_too) = job["joined"]
    assert not np.array_equal(behind[-1], ahead[-1])
    assert_same(caught_up, ahead)
    assert_same(later, later_too)  # So it took the momentum too.
    assert_same(*job["uneven_fit"])


def test_a_script_that_reduces_nothing_trains_apart_with_a_warning(job):
    (first, warnings), (second, _) = job["apart_on_purpose"]
    assert not np.array_equal(first[-1], second[-1])
    assert warnings == 1


def test_usual_scripts_are_not_taken_for_drifting(job):
    assert_same(*job["broadcast_late_and_chief_goes_on_alone"])
    assert job["nothing_has_drifted"] == [None, None]


def test_what_cannot_be_put_right_stops_fit_with_the_cause(job):
    for own_rate, left_out in job["mistakes"]:
        assert "hold different values in" in own_rate and "same learning rate" in own_rate
        assert "kernel', which the script left out of its broadcast" in left_out


def test_a_loop_that_reduces_by_hand_and_never_broadcasts_fails_as_it_ends(job):
    status, _, err = job.finished
    assert status == 1
    assert "The ranks reduce their gradients, but hold different values in" in err
    assert "forgotten/kernel" in err


def test_a_long_loop_is_stopped_early(cli, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import horovod.tensorflow as hvd, tensorflow as tf
hvd.init()
weight = tf.Variable(1.0 + hvd.rank(), name="scale")

@tf.function(autograph=False)
def step():
    with tf.GradientTape() as tape:
        loss = weight * weight
    weight.assign_sub(0.001 * hvd.DistributedGradientTape(tape).gradient(loss, weight))

while True:
    step()
""")
    done = cli("run", "--backend=horovod", "--replicas=2", script)
    assert done.status == 1
    assert "hold different values in 'scale:0'" in done.err
    assert "Traceback" not in done.err


def test_replicas_in_one_process_share_their_moving_statistics_too(cli, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import neurst_like
backend = neurst_like.get_backend()
import keras, numpy as np

with backend.scope():
    model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization(momentum=0.0)])
    model.compile(backend.wrap_optimizer(keras.optimizers.SGD()), "mse")
x = np.float32([[1], [3], [10], [30]])
model.fit(x, x, 4, verbose=0, shuffle=False)
print(model.layers[0].moving_mean.numpy())
""")
    done = cli("run", "--backend=mirrored", "--replicas=2", script)
    assert (done.status, done.out) == (0, "[11.]\n"), done.err
