"""LoRA by one binding: what is trained, and what is written."""

import functools
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import neurst_like
from neurst_like import ConfigError, GradAccumModel, LoRA, SupervisedTask, Trainer, WarmStart
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import format
from neurst_like.run_folder import weights
from support.problems import assert_close, random

X, Y = random(8, 4), random(8, 1, seed=1)


class Counter(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False, name="calls")

    def call(self, x, training=False):
        if training:
            self.calls.assign_add(1.0)
        return x


def network(base=0, *more):
    """A `backbone`, whose weights follow `base`, and a `head`."""
    kernel = keras.initializers.GlorotUniform(base)
    inner = [layers.Dense(4, name=name, kernel_initializer=kernel) for name in ("query", "key")]
    inner += [layers.BatchNormalization(name="norm"), *more]
    x = keras.Input((4,))
    backbone = keras.Model(x, functools.reduce(lambda x, f: f(x), inner, x), name="backbone")
    return keras.Model(x, layers.Dense(1, name="head")(backbone(x)))


def train(folder, base=0, **settings):
    task = SupervisedTask(functools.partial(network, base), "mse", (X, Y))
    settings = {"lora": LoRA(2), "train_steps": 4, "checkpoint_steps": 2} | settings
    return Trainer(task, optimizer=keras.optimizers.Adam(0.05), **settings).train(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(folder)


def trained_paths(model):
    return ["/".join(weight.path.split("/")[-2:]) for weight in model.trainable_weights]


FACTORS = ["query/lora_kernel_a", "query/lora_kernel_b"]
HEAD = ["head/kernel", "head/bias"]


def test_the_factors_and_the_head_are_trained_and_start_as_the_base():
    model = network()
    before = model(X)
    LoRA(also_train="key/bias").apply(model)
    assert trained_paths(model) == [*FACTORS, "key/bias", *HEAD]
    np.testing.assert_array_equal(model(X), before)


def projection(equation, shape):
    """A model of one `EinsumDense` called `query`, from 12 inputs to 12 outputs."""
    x = keras.Input((5, 4, 3) if equation.startswith("btnh") else (5, 12))
    return keras.Model(x, layers.EinsumDense(equation, (5, *shape), name="query")(x))


def with_random_factors(model, **settings):
    LoRA(**settings).apply(model)
    for seed, factor in enumerate(model.trainable_weights):
        factor.assign(random(*factor.shape, seed=seed))
    return [factor.numpy() for factor in model.trainable_weights]


@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        pytest.param("btd,dnh->btnh", (4, 3), id="Keras's query"),
        pytest.param("btd,ndh->btnh", (4, 3), id="Gemma's query"),
        pytest.param("btnh,nhd->btd", (12,), id="attention's output"),
        pytest.param("btnh,dnh->btd", (12,), id="outputs first"),
    ],
)
def test_the_update_is_the_papers_and_a_saved_file_has_it_merged(equation, shape, tmp_path):
    model = projection(equation, shape)
    x = random(2, *model.input_shape[1:])
    before = model(x).numpy()
    a, b = with_random_factors(model, rank=2, alpha=6)
    assert a.size + b.size == 2 * 12 * 2
    expected = before + (6 / 2 * x.reshape(-1, 12) @ a.reshape(12, 2) @ b).reshape(before.shape)
    np.testing.assert_allclose(model(x), expected, atol=1e-4)
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(opened(x), expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantised_kernel_gets_the_same_update(mode, tmp_path):
    (model := projection("btd,dnh->btnh", (4, 3))).quantize(mode)
    before = model(x := random(2, 5, 12)).numpy()
    a, b = with_random_factors(model, rank=2, alpha=1)
    expected = before + (x @ a @ b / 2).reshape(before.shape)
    with tf.GradientTape() as tape:
        np.testing.assert_allclose(y := model(x), expected, atol=1e-4)
    assert all(np.any(g) for g in tape.gradient(y, model.trainable_weights))
    model.save(tmp_path / "model.keras")  # Keras quantises the merged kernel anew.
    error = keras.saving.load_model(tmp_path / "model.keras")(x) - expected
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(expected - before)


def test_the_first_factor_starts_as_pefts_does():
    x = keras.Input((2, 400))
    LoRA().apply(model := keras.Model(x, layers.MultiHeadAttention(4, 5)(x, x)))
    assert [tuple(w.shape) for w in model.trainable_weights] == [(400, 8), (8, 20)] * 2
    assert np.abs(model.trainable_weights[0]).max() == pytest.approx(400**-0.5, rel=0.01)


def test_with_no_inner_model_all_of_it_is_the_base():
    LoRA().apply(backbone := network().get_layer("backbone"))
    assert trained_paths(backbone) == FACTORS


def test_fit_changes_nothing_in_the_base_and_keeps_no_state_for_it():
    model = GradAccumModel(inner := network(0, Counter()), lora=LoRA(2))
    before = {weight.path: weight.numpy() for weight in inner.weights}
    model.compile("adam", "mse")
    model.fit(X, Y, epochs=2, verbose=0)
    changed = [w.path for w in inner.weights if (w.numpy() != before[w.path]).any()]
    assert changed == [weight.path for weight in inner.trainable_weights]
    assert len(model.optimizer.variables) == 2 + 2 * len(FACTORS + HEAD)


def test_a_checkpoint_holds_no_base_and_a_resume_needs_the_same_one(run, tmp_path):
    folder, result = run
    saved = [n for n in format.read(folder / "checkpoints/2").arrays if n.startswith("model/")]
    assert sorted("/".join(name.split("/")[-2:]) for name in saved) == sorted(FACTORS + HEAD)
    shutil.copytree(folder / "checkpoints/2", tmp_path / "checkpoints/2")
    with pytest.raises(ConfigError, match="frozen base"):
        train(tmp_path, base=1)
    with pytest.raises(ConfigError, match="alpha of LoRA"):
        train(tmp_path, lora=LoRA(2, alpha=1))
    assert train(tmp_path).weights_sha256 == result.weights_sha256


def test_the_adapter_on_its_base_and_the_merged_model_both_give_the_trained_model(run):
    folder, result = run
    expected = result.model(X)
    merged = keras.saving.load_model(folder / "model.keras")
    assert_close(merged(X), expected)
    assert "key/kernel" in trained_paths(merged)
    neurst_like.load_adapter(fresh := network(), folder / "adapter.safetensors")
    np.testing.assert_array_equal(fresh(X), expected)
    with pytest.raises(ConfigError, match="another frozen base"):
        neurst_like.load_adapter(network(1), folder / "adapter.safetensors")
    with pytest.raises(ConfigError, match="is no adapter"):
        neurst_like.load_adapter(network(), folder / "model.keras")


def test_checkpoints_with_no_base_are_averaged_as_merged_kernels(run):
    steps, kernels = [run[0] / "checkpoints" / step for step in "24"], []
    LoRA(2).apply(model := network())
    query = model.get_layer("backbone").get_layer("query")
    for step in steps:
        weights.load_all(model, step, Observer())
        kernels.append(np.array(query.kernel))
    weights.load_mean(model, steps)
    assert_close(query.kernel, np.mean(kernels, 0))


def test_a_base_from_a_warm_start_is_loaded_again_on_a_resume(run, tmp_path):
    network(0).save(tmp_path / "base.keras")
    start = WarmStart(str(tmp_path / "base.keras"), exclude="head")
    shutil.copytree(run[0] / "checkpoints/2", tmp_path / "run/checkpoints/2")
    assert train(tmp_path / "run", 1, warm_start=start).weights_sha256 == run[1].weights_sha256


def test_a_warm_start_takes_an_adapter_only_on_its_own_base(run):
    start = WarmStart(str(run[0] / "adapter.safetensors"))
    for model in (same := network(0), other := network(1)):
        LoRA(2).apply(model)
    start.load(same, Observer())
    np.testing.assert_array_equal(same(X), run[1].model(X))
    with pytest.raises(ConfigError, match="another frozen base"):
        start.load(other, Observer())
    with pytest.raises(ConfigError, match="what LoRA learned would be lost"):
        start.load(network(0), Observer())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: LoRA(rank=0), "LoRA.rank must be a positive whole number"),
        (lambda: LoRA(layers="nowhere").apply(network()), "LoRA.layers = 'nowhere' matches no"),
        (lambda: LoRA().apply(keras.Sequential([layers.Dense(1)])), "needs a built model"),
        (lambda: [LoRA().apply(m) for m in [network()] * 2], "query has LoRA already"),
        (lambda: GradAccumModel(network(), lora=8), r"write @LoRA\(\)"),
        (lambda: neurst_like.save_adapter(network(), "unwritten"), "has no adapter"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
