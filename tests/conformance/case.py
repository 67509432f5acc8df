"""What a case of the conformance suite is, and how cases are grouped into families."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

WAYS = ("trainer", "fit", "script")
ROWS, BATCH = 16, 8


def floats(*shape, seed=0):
    """`ROWS` examples of this shape, from a normal distribution."""
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype("float32")


def integers(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(limit, size=(ROWS, *shape), dtype="int32")


def small_model():
    return keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
    )


def batched(arrays, rows):
    return tf.data.Dataset.from_tensor_slices(arrays).take(rows).batch(BATCH)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """An error before the first step. The two sentences go into docs/compatibility.md."""

    cause: str
    way_round: str
    message: str  # A pattern for the error's own words, which must give both.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """A small program. Functions make its parts, since it is run several times.

    Attributes:
        name: Unique in its family. Its first word is the public name that it covers.
        also_covers: Other public names of the family.
        model: Makes the model, uncompiled.
        compile: Makes `compile`'s arguments. The defaults are SGD, "mse" and no XLA.
        data: Makes `(x, y)` or `(x, y, sample_weight)`, with `ROWS` examples.
        dataset: Turns those arrays, and the number of rows to use, into what `fit` is given.
        callbacks: Makes the callbacks, given a folder that outlasts a stop.
        fit: Further arguments of `fit`, or replacements. `Trainer` gets none of them.
        options: Further options of `Trainer` and `GradAccumModel`.
        observe: Gives more values to compare, from the finished `runs.Run`.
        program: Takes the place of `runs.train`, for a case that is not one run of training.
        ways: The ways in that can express it.
        is_random: Its draws are not Keras's. It is held to one replica, and its losses'
            distribution to Keras's.
        one_step: For a costly model: one step, and no validation, resume or saved file.
        resumes: Whether it may be stopped at its fourth step. If not, it runs unbroken.
        saves: Whether Keras can save and load the model.
        full_batches: Whether it can't take a short last batch.
        eager_reference: Whether plain Keras runs it eagerly, which is quicker than tracing.
        optimized: Whether TensorFlow's graph optimizer runs. It doubles a large graph's cost.
        tolerance: Relative to the largest value in each compared array, or to 1.
        refusal: What is expected in place of a match.
        needs: A dotted name, such as "keras_hub.models". Where it is missing the case is skipped.
    """

    name: str = dataclasses.field(kw_only=False)
    also_covers: Sequence[str] = ()
    model: Callable = small_model
    compile: Callable = dict
    data: Callable = lambda: (floats(3), floats(2, seed=1))
    dataset: Callable = batched
    callbacks: Callable = lambda folder: []
    fit: Mapping = dataclasses.field(default_factory=dict)
    options: Mapping = dataclasses.field(default_factory=dict)
    observe: Callable = lambda run: {}
    program: Callable | None = None
    ways: Sequence[str] = WAYS
    is_random: bool = False
    one_step: bool = False
    resumes: bool = True
    saves: bool = True
    full_batches: bool = False
    eager_reference: bool = True
    optimized: bool = True
    tolerance: float = 2e-5
    refusal: Refusal | None = None
    needs: str | None = None

    @property
    def covers(self):
        return {self.name.split()[0].rstrip(","), *self.also_covers}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Each module in `families/` has one, as `FAMILY`.

    Attributes:
        title: Its row in docs/compatibility.md.
        public: Reads, from the installed library, the names that need a case and what each stands
            for. Names that stand for one object are aliases, and one case covers them all.
        cases: The same list under every Keras, since the page counts them. See `Case.needs`.
        exempt: Public names that can have no case, with the reason. The page lists them.
    """

    title: str
    public: Callable[[], Mapping[str, object]]
    cases: Sequence[Case]
    exempt: Mapping[str, str] = dataclasses.field(default_factory=dict)


def subclasses(module, base):
    """For `Family.public`: the subclasses of `base` that `module` exports."""
    exported = vars(module).items()
    return {n: each for n, each in exported if isinstance(each, type) and issubclass(each, base)}


@functools.cache
def families():
    paths = sorted(Path(__file__).with_name("families").glob("*.py"))
    return {p.stem: importlib.import_module(f"conformance.families.{p.stem}").FAMILY for p in paths}


@functools.cache
def cases():
    """Every case, by an id such as "layers/LSTM masked"."""
    return {f"{key}/{c.name}": c for key, family in families().items() for c in family.cases}
