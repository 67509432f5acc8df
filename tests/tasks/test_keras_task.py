"""`KerasTask` through `Trainer` and the commands, with a GAN that has two optimizers."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, KerasTask, Trainer
from neurst_like.api.observer import Observer
from support import commands
from support.compiled import GAN, noise_and_real, small_gan
from support.problems import assert_close

DATA = noise_and_real()
TRAINER = Trainer(
    KerasTask(small_gan, DATA, DATA),
    global_batch_size=8,
    update_cycle=2,
    train_steps=4,
    eval_steps=2,
    exact=True,
    jit_compile=False,
)
CONFIG = """
import support.compiled
Trainer.task = @KerasTask()
KerasTask.model_fn = @small_gan
KerasTask.train = @noise_and_real()
KerasTask.validation = @noise_and_real()
Trainer.global_batch_size = 8
Trainer.update_cycle = 2
Trainer.train_steps = 4
Trainer.jit_compile = False
"""


def train(model_dir=None, **changes):
    return dataclasses.replace(TRAINER, **changes).train(model_dir, _observer=Observer())


def test_it_trains_as_keras_does_and_resumes_with_every_optimizer(tmp_path):
    heard = []
    listener = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: heard.append((listener.model.generator, sorted(logs)))
    )
    whole = train(
        callbacks=[listener, keras.callbacks.EarlyStopping("val_g_loss", 0, 9, mode="min")]
    )
    assert heard == [(whole.model.generator, ["d_loss", "g_loss", "val_d_loss", "val_g_loss"])] * 2

    keras.utils.set_random_seed(0)
    plain = small_gan()
    plain.run_eagerly = True
    plain.fit(*DATA, 8, epochs=4, verbose=0)
    assert_close(whole.model.get_weights(), plain.get_weights())
    assert whole.metrics == pytest.approx(plain.evaluate(*DATA, return_dict=True, verbose=0))

    train(tmp_path, train_steps=3)
    assert train(tmp_path).weights_sha256 == whole.weights_sha256
    saved = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_equal(saved.get_weights(), whole.model.get_weights())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"optimizer": "sgd"}, "Trainer.optimizer can't apply to a KerasTask"),
        ({"task": KerasTask(GAN, DATA)}, "must return a compiled model"),
    ],
)
def test_what_cannot_apply_is_refused(change, words):
    with pytest.raises(ConfigError, match=words):
        train(**change)


def test_a_model_that_takes_other_input_than_its_training_data_is_given_the_file_as_it_is(tmp_path):
    task, model = KerasTask(small_gan, DATA[1]), small_gan()
    np.savez(tmp_path / "noise.npz", DATA[0])
    found = task.predict(model, task.inputs(str(tmp_path / "noise.npz")).read(np.arange(8)))
    assert_close([found["prediction"]], [model(DATA[0])])
    with pytest.raises(ConfigError, match="export the part that you need"):
        task.serving(model)


def test_a_run_is_evaluated_predicted_with_and_exported(cli, tmp_path):
    (config := tmp_path / "gan.gin").write_text(CONFIG)
    run = tmp_path / "run"
    np.save(tmp_path / "noise.npy", DATA[0])
    assert (done := cli(*commands.train(run, gin_file=config))).status == 0, done.err
    for command in [
        ("evaluate", f"--output={tmp_path}/scores.json"),
        ("predict", f"--input={tmp_path}/noise.npy", f"--output={tmp_path}/samples.npz"),
        ("export", f"--output={tmp_path}/served"),
    ]:
        assert (done := cli(*command, f"--model_dir={run}")).status == 0, done.err
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores == pytest.approx(commands.result(run)["metrics"])
    expected = keras.saving.load_model(run / "model.keras", compile=False)(DATA[0])
    exported = tf.saved_model.load(tmp_path / "served")
    served = exported.serve(DATA[0])
    assert_close([np.load(tmp_path / "samples.npz")["prediction"], served], [expected] * 2)

    recorded = (run / "config.gin").read_text()
    again = cli(*commands.train(run, "Trainer.clip_norm = 0.1", gin_file=config))
    assert "has ended, at step 4, with other settings: the clip_norm" in again.err
    assert (run / "config.gin").read_text() == recorded


@pytest.mark.cluster
def test_parity_compares_its_weights_over_backends(cli, tmp_path):
    (config := tmp_path / "gan.gin").write_text(CONFIG)
    flags = ["--steps=3", "--backend=horovod", "--backend=mirrored"]
    done = cli("parity", f"--gin_file={config}", *flags)
    assert "All are equal, bit for bit." in done.out, done.out + done.err
