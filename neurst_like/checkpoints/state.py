"""The variables of a run by name: copying them out, loading them, and keeping replicas equal."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints import layer_state, migrations, names
from neurst_like.checkpoints.format import Checkpoint, Part
from neurst_like.checkpoints.names import MODEL, OPTIMIZERS
from neurst_like.collectives.checksums import checksums
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.errors import ConfigError, NotFiniteError, TrainingError
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.rows import matrix_shape
from neurst_like.step.transforms.patterns import listed

SOLE_OPTIMIZER = "optimizer"
_VALUES_AT_ONCE = 1 << 22
_AVERAGE = "/average"
_DRIFT = (
    "Something other than the step changes them on one rank: a callback that not all ranks were "
    "given, or faulty hardware."
)

Optimizers: TypeAlias = keras.Optimizer | Mapping[str, keras.Optimizer]


def by_name(optimizers: Optimizers) -> Mapping[str, keras.Optimizer]:
    return optimizers if isinstance(optimizers, Mapping) else {SOLE_OPTIMIZER: optimizers}


class TrainState:
    """A model's weights and its optimizers' variables. The optimizers must have been built.

    Args:
        base: Weights that never change, and that every rank has loaded by itself. They are not
            saved or broadcast. A checkpoint names them by one hash.

    Attributes:
        named: Every variable that is saved, by its name in a checkpoint, such as
            `model/dense/kernel` or `optimizers/optimizer/dense/kernel/momentum`.
        sharded: Where the rows are, for those of them that are split over the replicas.
        trained: For each optimizer, the names of the weights that it updates.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizers: Optimizers,
        backend: Backend,
        base: Iterable[keras.Variable] = (),
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self._backend = backend
        self._weight_names = names.of_weights([weight.path for weight in model.weights], model)
        name_of = dict(zip(map(id, model.weights), self._weight_names, strict=True))
        self._weights = {MODEL + name_of[id(weight)]: weight for weight in model.weights}
        left_out = set(map(id, base))
        self._base = {name: w for name, w in self._weights.items() if id(w) in left_out}
        self.named = {name: w for name, w in self._weights.items() if name not in self._base}
        self.trained: dict[str, list[str]] = {}
        # Arrays that a checkpoint may lack, and the optimizers that they belong to.
        self._not_in_format_1: dict[str, keras.Optimizer] = {}
        for key, optimizer in by_name(optimizers).items():
            updated = private.optimized_variables(optimizer)
            weights = [(w.path, name_of[id(w)]) for w in updated if id(w) in name_of]
            state = private.optimizer_state(optimizer)
            slots = names.of_slots(key, [slot.name for slot in state], weights)
            self.named.update(zip(slots, state, strict=True))
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            self._not_in_format_1 |= dict.fromkeys(slots[len(optimizer.variables) :], inner)
            self.trained[key] = [name for _, name in weights]
        self.sharded = {name: s for name, v in self.named.items() if (s := shards.of(v))}
        self._whole = {name: v for name, v in self.named.items() if name not in self.sharded}
        self._compared = [v for name, v in self._whole.items() if name.startswith(MODEL)]
        self._snapshot = tf.function(self._read_and_compare, autograph=False)

    def facts(self) -> dict[str, Any]:
        """What a checkpoint's manifest says of these variables."""
        paths = {name: weight.path for name, weight in self._weights.items()}
        facts: dict[str, Any] = {"paths": paths, "trained": self.trained}
        if self._base:
            facts["base"] = {"sha256": self._base_sha256, "arrays": list(self._base)}
        return facts

    def under_present_names(self, saved: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
        """`saved` with the names that its weights have now, and those that differ, old to new."""
        if saved.version == 1:
            trained_now = set(self.trained.get(SOLE_OPTIMIZER, ()))
            new = migrations.format_1_names(saved.facts["paths"], self.model, trained_now)
            saved = saved.renamed(new.renames)
            saved = dataclasses.replace(saved, facts=saved.facts | {"paths": new.paths})
        before = [name.removeprefix(MODEL) for name in saved.facts["paths"]]
        renames = names.renames(before, self._weight_names)
        saved = saved.renamed({name: names.with_renames(name, renames) for name in saved.arrays})
        trained = {
            key: [renames.get(name, name) for name in weights]
            for key, weights in saved.facts["trained"].items()
        }
        facts = saved.facts | {"trained": trained}
        if base := facts.get("base"):
            left_out = [names.with_renames(name, renames) for name in base["arrays"]]
            facts["base"] = base | {"arrays": left_out}
        return dataclasses.replace(saved, facts=facts), renames

    def misfits(self, saved: Checkpoint, new_settings: bool) -> list[str]:
        """Why `saved` can't be loaded, if it can't: its state is that of other weights.

        With `new_settings`, such as a momentum, an optimizer may have gained or lost slots.
        """
        found = []
        for key, weights in saved.facts["trained"].items():
            before, now = set(weights), set(self.trained.get(key, weights))
            if frozen := sorted(before - now):
                found.append(f"the {key} trained {listed(frozen)} in the checkpoint, but not now")
            if thawed := sorted(now - before):
                found.append(f"the {key} trains {listed(thawed)} now, but not in the checkpoint")
        if found:
            return found
        held = {*saved.arrays, *saved.facts.get("base", {}).get("arrays", ())}
        held.update(self._not_in_format_1)
        slots = [name for name in saved.arrays if name.startswith(OPTIMIZERS)]
        if new_settings and saved.facts["trained"]:
            # A moving average starts from the whole weight, which a share of it can't.
            new = (name for name in self.named if name.startswith(OPTIMIZERS))
            held.update(name for name in new if name in self._whole or not name.endswith(_AVERAGE))
            slots = []
        # A rate is a variable only if it is a number, and may give way to a schedule.
        if missing := [name for name in self.named if name not in held and not _is_rate(name)]:
            found.append(f"the checkpoint has no {listed(missing)}")
        if spare := [name for name in slots if name not in self.named and not _is_rate(name)]:
            found.append(f"only the checkpoint has {listed(spare)}")
        return found or self._other_base(saved)

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Loads what is not sharded, an array at a time, so that all are never in memory."""
        for name, variable in self._whole.items():
            if name in arrays:  # Or else it is of the frozen base, or newer than the checkpoint.
                variable.assign(arrays[name])
            elif name.startswith(OPTIMIZERS) and name.endswith(_AVERAGE):  # `use_ema` is new.
                weight = name.removesuffix(_AVERAGE).split("/", 2)[2]
                variable.assign(self._weights[MODEL + weight])
        for name, optimizer in self._not_in_format_1.items():
            if name not in arrays and isinstance(optimizer, keras.optimizers.Nadam):
                steps = int(optimizer.iterations.numpy())
                self.named[name].assign(migrations.nadam_product(optimizer.beta_1, steps))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes whatever the block assigns to variables that are not sharded."""
        before = {name: tf.convert_to_tensor(variable) for name, variable in self._whole.items()}
        yield
        self.load(before)
        layer_state.refresh(self.model)

    def broadcast(self) -> None:
        """A collective: gives every process the chief's values, and its layers' other state."""
        if self._base and len(set(self._backend.peers.all_gather_object(self._base_sha256))) > 1:
            raise ConfigError(
                "The ranks have loaded different frozen bases. Give every rank the same "
                "pretrained weights."
            )
        share(self._whole.values(), self._backend)
        layer_state.refresh(self.model)
        layer_state.share(self.model, self._backend)

    def separate(self) -> None:
        """Gives each of this process's replicas its own copy of every variable.

        On CPUs, the replicas share one buffer after an assignment. The next update would then
        allocate all their state at once, while the shared buffers are still held.
        """
        for variable in self._whole.values():
            for copy in self._backend.copies(variable)[1:]:
                if "CPU" in copy.device:
                    with tf.device(copy.device):
                        copy.assign(tf.raw_ops.DeepCopy(x=copy.read_value()))

    def snapshot(self, step: int) -> dict[str, tf.Tensor]:
        """A collective: what is not sharded, as it is now, if all replicas have the same weights.

        Nothing is copied here. TensorFlow shares a variable's buffer with the tensor read from
        it, and copies when the next update finds that tensor still alive.
        """
        values, equal = self._snapshot()
        equal = equal.numpy()
        if not equal.all():
            raise TrainingError(
                f"At step {step}, the replicas' weights have drifted apart, first in "
                f"{self._compared[int(equal.argmin())].path}, so no checkpoint was saved. {_DRIFT}"
            )
        return dict(zip(self._whole, values, strict=True))

    def own_values(self) -> dict[str, tf.Tensor]:
        """Like `snapshot`, but no collective, so nothing is compared. Any thread may call this."""
        return {name: self._backend.copies(v)[0].read_value() for name, v in self._whole.items()}

    def to_arrays(self, step: int, snapshot: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
        """A snapshot as arrays, if the last update left it finite. Any thread may call this."""
        arrays = {name: shards.as_array(tensor) for name, tensor in snapshot.items()}
        for name, array in arrays.items():
            self._require_finite(step, name, array)
        return arrays

    def own_parts(self, step: int, chosen: Iterable[str]) -> dict[str, np.ndarray | Part]:
        """This process's rows of the `chosen` sharded arrays, if they are finite. Not copies."""
        found: dict[str, np.ndarray | Part] = {}
        for name in chosen:
            split = self.sharded[name]
            each = zip(self._backend.local_replicas, split.local_rows, split.values(), strict=True)
            for replica, rows, values in each:
                self._require_finite(step, name, values)
                if len(rows) == matrix_shape(split.shape)[0]:
                    found[name] = values.reshape(split.shape)
                elif rows:
                    found[f"{name}@{replica}"] = Part(name, split.shape, rows, values)
        return found

    @functools.cached_property
    def _base_sha256(self) -> str:
        return sha256_of(self._base.values())

    def _other_base(self, saved: Checkpoint) -> list[str]:
        """Compares the weights that either this state or the checkpoint leaves out."""
        if base := saved.facts.get("base"):
            same_names = base["arrays"] == list(self._base)
            weights = [self._weights[name] for name in base["arrays"] if name in self._weights]
            if (ours := self._base_sha256 if same_names else sha256_of(weights)) != base["sha256"]:
                return [
                    f"the frozen base, which checkpoints leave out, had the hash "
                    f"{base['sha256'][:12]}... and has {ours[:12]}... now"
                ]
        changed = [
            weight.path
            for name, weight in self._base.items()
            if name in saved.arrays and saved.arrays[name].tobytes() != weight.numpy().tobytes()
        ]
        return [f"the frozen base has other values in {listed(changed)}"] if changed else []

    def _require_finite(self, step: int, name: str, array: np.ndarray) -> None:
        variable, flat = self.named[name], array.reshape(-1)
        if name.startswith(MODEL) and not variable.trainable:
            return  # It may be a mask of -inf, or a running minimum.
        for start in range(0, flat.size, _VALUES_AT_ONCE):
            if not np.isfinite(flat[start : start + _VALUES_AT_ONCE]).all():
                raise NotFiniteError(step, variable.path)

    def _read_and_compare(self) -> tuple[list[tf.Tensor], tf.Tensor]:
        backend = self._backend
        values = [backend.copies(variable)[0].read_value() for variable in self._whole.values()]
        if backend.size == 1 or not self._compared:
            return values, tf.constant([True])
        sums = _checksums_by_replica(self._compared, backend)
        return values, backend.sum_each(sums)[0] == sums[0] * backend.size


def share(variables: Iterable[keras.Variable], backend: Backend) -> None:
    """A collective: gives every process the chief's values of the variables that are not sharded.

    A broadcast copies what it sends, so the variables go in groups, to bound the memory.
    """
    if backend.topology.processes == 1:
        return
    group: list[keras.Variable] = []
    for variable in (variable for variable in variables if not shards.of(variable)):
        if sum(member.shape.num_elements() for member in group) >= _VALUES_AT_ONCE:
            backend.broadcast(group)
            group = []
        group.append(variable)
    backend.broadcast(group)


def require_equal_on_all_replicas(weights: Iterable[keras.Variable], backend: Backend) -> None:
    """A collective, for the end of training: compares the weights that are not sharded."""
    whole = [weight for weight in weights if not shards.of(weight)]
    if backend.size == 1 or not whole:
        return
    mine = np.array(_checksums_by_replica(whole, backend))
    sums = np.concatenate(backend.peers.all_gather_object(mine, CollectiveKind.FIT))
    if not (equal := (sums == sums[0]).all(axis=0)).all():
        raise TrainingError(
            "At the end of training, the replicas' weights have drifted apart, first in "
            f"{whole[int(equal.argmin())].path}. {_DRIFT}"
        )


def sha256_of(weights: Iterable[keras.Variable]) -> str:
    """The hash of the whole arrays' bytes, in order. A collective, if any of them is sharded."""
    sha = hashlib.sha256()
    for weight in weights:
        split = shards.of(weight)
        for piece in split.pieces() if split else [shards.as_array(tf.convert_to_tensor(weight))]:
            sha.update(piece.reshape(-1).view(np.uint8).data)
    return sha.hexdigest()


def _checksums_by_replica(weights: list[keras.Variable], backend: Backend) -> list[tf.Tensor]:
    """For each replica in this process, a vector with a checksum of each weight."""
    found = []
    for local, device in enumerate(backend.devices):
        with tf.device(device):
            found.append(checksums([backend.copies(weight)[local] for weight in weights]))
    return found


def _is_rate(name: str) -> bool:
    return name.startswith(OPTIMIZERS) and name.split("/")[2].partition("#")[0] == "learning_rate"
