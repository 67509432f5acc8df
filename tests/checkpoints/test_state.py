"""Arrays go back to the variables that they came from. No step is traced here."""

import contextlib
import dataclasses
import hashlib
import json

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from neurst_like import ConfigError
from neurst_like.api.backend import Alone
from neurst_like.checkpoints import format, identity, names
from neurst_like.checkpoints.manager import CheckpointManager, RunFacts
from neurst_like.checkpoints.state import TrainState, by_name
from support.cases import Records

OPTIMIZER_TYPE = "optimizers/optimizer/type"


class Block(layers.Layer):
    """Hides its layers from `model.layers`, and has a weight that Keras names."""

    def __init__(self, labels):
        super().__init__()
        self.parts = [layers.Dense(2, name=label) for label in labels]

    def build(self, shape):
        self.gain = self.add_weight(shape=(2,))
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        return sum(part(x) for part in self.parts) * self.gain

    def get_config(self):
        return {}  # Or else a resume would compare the labels.


def net(*labels):
    return keras.Sequential([keras.Input((2,)), Block(labels or (None, None))])


def built(optimizer, weights):
    optimizer.build(weights)
    return optimizer


@dataclasses.dataclass
class Run:
    model: keras.Model
    optimizers: object
    base: tuple = ()

    def __post_init__(self):
        self.state = TrainState(self.model, self.optimizers, Alone(), self.base)
        same = identity.of_model(self.model) | identity.of_optimizer(self.optimizers)
        self.facts = RunFacts(same, {}, {}, identity.learning_rates(self.optimizers))
        self.records = Records()

    @classmethod
    def of(cls, model, optimizer=optimizers.Adam, trained=slice(None)):
        return cls(model, built(optimizer(), model.trainable_weights[trained]))

    def values(self):
        slots = [slot for each in by_name(self.optimizers).values() for slot in each.variables]
        return [variable.numpy() for variable in [*self.model.weights, *slots]]

    def manager(self, folder):
        arguments = (self.state, self.facts, Alone(), self.records)
        return contextlib.closing(CheckpointManager(folder, 1, None, *arguments))

    def save(self, folder, version=format.VERSION):
        """Gives each variable a value of its own first."""
        for number, variable in enumerate(self.state.named.values(), 1):
            variable.assign(np.full(variable.shape, number))
        if version == 1:
            self.save_as_version_1(folder / "checkpoints/1")
            return
        with self.manager(folder) as manager:
            manager.save(1, {}, {})
            manager.wait()

    def save_as_version_1(self, folder):
        named = {f"model/{i}": weight for i, weight in enumerate(self.model.weights)}
        named |= {f"optimizer/{i}": slot for i, slot in enumerate(self.optimizers.variables)}
        raw = b"".join(variable.numpy().tobytes() for variable in named.values())
        rate, kind = self.facts.learning_rate["optimizer"], self.facts.identity[OPTIMIZER_TYPE]
        facts = {"identity": {"optimizer": kind}, "arithmetic": {}, "learning_rate": rate}
        content = {
            "step": 1,
            "facts": facts | {"paths": {name: v.path for name, v in named.items()}},
            "arrays": [
                {"name": n, "dtype": v.dtype, "shape": [*v.shape]} for n, v in named.items()
            ],
            "arrays_sha256": hashlib.sha256(raw).hexdigest(),
        }
        sha = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        folder.mkdir(parents=True)
        (folder / "arrays.bin").write_bytes(raw)
        manifest = {"format_version": 1, "sha256": sha, "content": content}
        (folder / "manifest.json").write_text(json.dumps(manifest))

    def resume(self, folder):
        with self.manager(folder) as manager:
            assert not manager.resume(2).arrays
        return self


versions = pytest.mark.parametrize("version", [1, format.VERSION])
OPTIMIZERS = {
    "amsgrad_ema": lambda: optimizers.Adam(
        amsgrad=True, use_ema=True, gradient_accumulation_steps=2
    ),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(centered=True)),
    "adafactor": optimizers.Adafactor,
    "nadam": optimizers.Nadam,
    "muon": optimizers.Muon,
    "sgd": optimizers.SGD,
}


def test_names_are_the_same_whatever_the_process_has_built():
    net()
    state = Run.of(net(), OPTIMIZERS["loss_scale"], slice(3, 4)).state
    weights = ["variable", "dense/kernel", "dense/bias", "dense_1/kernel", "dense_1/bias"]
    wrapper = ["iteration", "learning_rate", "step_counter", "dynamic_scale"]
    slots = [
        *(f"loss_scale/{name}" for name in wrapper),
        "iteration",
        "learning_rate",
        "sequential/block/dense_1/kernel/velocity",
        "sequential/block/dense_1/kernel/average_gradient",
    ]
    assert list(state.named) == [
        *(f"model/sequential/block/{name}" for name in weights),
        *(f"optimizers/optimizer/{name}" for name in slots),
    ]


def test_a_made_up_name_that_happens_to_repeat_is_another_layers():
    model = net()
    for second in ("dense", "dense_9"):
        paths = ["dense/kernel", "dense/bias", f"{second}/kernel", f"{second}/bias"]
        assert names.of_weights(paths, model)[2:] == ["dense_1/kernel", "dense_1/bias"]
    own = ["stage_3/kernel", "stage_3/kernel"]
    assert names.of_weights(own, model) == ["stage_3/kernel", "stage_3/kernel#2"]


@versions
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_variable_comes_back_and_each_slot_is_its_weights(tmp_path, kind, version):
    first, second = (Run.of(net("twin", "twin", None), OPTIMIZERS[kind]) for _ in range(2))
    first.save(tmp_path, version)
    np.testing.assert_equal(second.resume(tmp_path).values(), first.values())
    assert not second.records.warnings
    assert len(first.state.named) == len(first.values())
    for name, variable in first.state.named.items():
        if name.startswith("optimizers/") and variable.ndim:
            weight = first.state.named["model/" + name.split("/", 2)[2].rpartition("/")[0]]
            assert "factor" in name or weight.shape == variable.shape


@versions
def test_layers_that_change_places_keep_their_own_weights_and_slots(tmp_path, version):
    first, second = Run.of(net("a", "b")), Run.of(net("b", "a"))
    first.save(tmp_path, version)
    second.resume(tmp_path)
    for ours, theirs in [(1, 3), (3, 1)]:
        assert np.array_equal(second.model.weights[ours], first.model.weights[theirs])
        momenta = (
            second.optimizers.variables[2 + 2 * ours],
            first.optimizers.variables[2 + 2 * theirs],
        )
        assert np.array_equal(*momenta)


@versions
def test_renamed_layers_are_matched_in_order_with_a_warning(tmp_path, version):
    first, second = Run.of(net("l1", "l2")), Run.of(net("l2", "l3"))
    first.save(tmp_path, version)
    np.testing.assert_equal(second.resume(tmp_path).values(), first.values())
    assert "block/l1/kernel as sequential/block/l2/kernel" in second.records.warnings[0]


@versions
@pytest.mark.parametrize("kind", ["amsgrad_ema", "adafactor"])
@pytest.mark.parametrize("labels", [("a", "b"), ("b", "c")], ids=["same_names", "renamed"])
def test_a_change_of_trainable_is_refused(tmp_path, kind, version, labels):
    def run(labels, frozen):
        model = net(*labels)
        model.layers[0].parts[frozen].trainable = False
        return Run.of(model, OPTIMIZERS[kind])

    run(("a", "b"), 0).save(tmp_path, version)
    second = run(labels, 1)
    before = second.values()
    with pytest.raises(ConfigError, match=rf"Can't resume.*block/{labels[0]}/kernel"):
        second.resume(tmp_path)
    np.testing.assert_equal(second.values(), before)


def on_a_base(value, left_out=True, labels=("a", "b")):
    model = net(*labels)
    model.weights[0].assign([value, 1])
    base = model.weights[:1] if left_out else ()
    return Run(model, built(optimizers.Adam(), model.weights[1:]), base)


def test_a_frozen_base_is_left_out_and_another_is_refused(tmp_path):
    first = on_a_base(1)
    first.save(tmp_path)
    assert "model/sequential/block/variable" not in format.read(tmp_path / "checkpoints/1").arrays
    for same in (on_a_base(1), on_a_base(1, False), on_a_base(1, labels=("c", "d"))):
        np.testing.assert_equal(same.resume(tmp_path).values(), first.values())
    for other in (on_a_base(2), on_a_base(2, False)):
        with pytest.raises(ConfigError, match=r"frozen base.*had the hash"):
            other.resume(tmp_path)


def test_a_base_must_agree_with_a_checkpoint_that_holds_it(tmp_path):
    first = on_a_base(1, False)
    first.save(tmp_path)
    np.testing.assert_equal(on_a_base(1).resume(tmp_path).values(), first.values())
    with pytest.raises(ConfigError, match="frozen base has other values in"):
        on_a_base(2).resume(tmp_path)


def adversaries(critic_rate=0.5, critic=optimizers.Adam):
    model = net()
    return Run(
        model,
        {
            "generator": built(optimizers.Adam(0.5), model.weights[:3]),
            "critic": built(critic(critic_rate), model.weights[3:]),
        },
    )


def test_several_optimizers_keep_their_own_state_and_follow_their_own_rates(tmp_path):
    first = adversaries()
    first.save(tmp_path)
    np.testing.assert_equal(adversaries().resume(tmp_path).values(), first.values())
    rates = identity.learning_rates(adversaries(0.25).resume(tmp_path).optimizers)
    assert rates == identity.learning_rates(first.optimizers) | {"critic": 0.25}
    with pytest.raises(ConfigError, match="the critic is Adam in the checkpoint and AdamW now"):
        adversaries(critic=optimizers.AdamW).resume(tmp_path)
    with pytest.raises(ConfigError, match="only the checkpoint has optimizers/critic/"):
        Run(first.model, {"generator": first.optimizers["generator"]}).resume(tmp_path)


def test_nadams_running_product_is_worked_out_where_format_1_lacks_it(tmp_path):
    def run():
        return Run.of(net(), lambda: optimizers.LossScaleOptimizer(optimizers.Nadam()))

    first = run()
    weights = first.model.trainable_weights
    for _ in range(3):
        first.optimizers.apply([keras.ops.ones_like(weight) for weight in weights], weights)
    first.save_as_version_1(tmp_path / "checkpoints/1")
    found = run().resume(tmp_path).state.named
    for name, variable in first.state.named.items():
        np.testing.assert_allclose(found[name], variable, rtol=1e-6)
