"""LoRA: a frozen model, with two small trained factors beside some of its kernels."""

import dataclasses
import math
from collections.abc import Sequence

import keras
import numpy as np

from neurst_like import private
from neurst_like.errors import ConfigError, require_positive
from neurst_like.step.transforms.patterns import freeze_as_base, matching

_HARMLESS_RANK = 256  # Up to this, a rank that is too large for small layers wastes little.


@dataclasses.dataclass(frozen=True)
class LoRA:
    """Low-rank adaptation, with `rank` and `alpha` as in the paper and in PEFT.

    The base is each model within the model that has an adapted layer, such as a KerasHub backbone.
    It is frozen, and the layers around it, such as a new head, are trained. If an adapted layer is
    in no inner model, the whole model is the base.

    Args:
        rank: That of each kernel's update, as a matrix from all its inputs to all its outputs.
        alpha: The factors' product is multiplied by `alpha / rank`.
        layers: A regular expression for the paths of the layers to adapt. By default, attention's
            query and value projections.
        also_train: One for the paths of weights in the base that are to be trained in full.
    """

    rank: int = 8
    alpha: float = 32
    layers: str = r"(^|[/_])(query|value|[qv]_proj)(_dense|_proj)?$"
    also_train: str | None = None

    def __post_init__(self) -> None:
        require_positive(True, **{"LoRA.rank": self.rank or 0})
        require_positive(False, **{"LoRA.alpha": self.alpha or 0})

    def apply(self, model: keras.Model) -> None:
        """Freezes the base and adds the factors. The model computes what it did before."""
        adapted = self._chosen(model)
        bases = _bases(model, adapted)
        frozen = [weight for base in bases for weight in base.weights]
        if self.also_train is not None:
            spared = matching([w.path for w in frozen], self.also_train, "LoRA.also_train")
            frozen = [weight for index, weight in enumerate(frozen) if index not in spared]
        # The weights and not their layers, or the merged model would be frozen in its file too.
        freeze_as_base(frozen)
        for layer in (layer for base in bases for layer in private.all_layers(base)):
            if isinstance(layer, keras.layers.BatchNormalization) and not layer.trainable_weights:
                layer.trainable = False  # So that it uses its moving statistics, as in Keras.
        for layer in adapted:
            add_factors(layer, self.rank, self.alpha)

    def _chosen(self, model: keras.Model) -> list[keras.Layer]:
        able = adaptable_layers(model)
        if not able:
            raise ConfigError(
                "LoRA needs a built model with Dense, EinsumDense, convolution or Embedding "
                "layers. Give the model a keras.Input, or call it once."
            )
        found = matching([layer.path for layer in able], self.layers, "LoRA.layers")
        chosen = [able[index] for index in sorted(found)]
        for layer in chosen:
            if layer.lora_enabled:
                raise ConfigError(
                    f"{layer.path} has LoRA already. Leave out `lora`, or build the model anew."
                )
        usable = max(map(_full_rank, chosen))
        if self.rank > max(usable, _HARMLESS_RANK):
            raise ConfigError(
                f"LoRA.rank = {self.rank:,} is more than any adapted layer can use: the largest "
                f"has a rank of {usable:,}. Lower it."
            )
        return chosen


def adaptable_layers(model: keras.Model) -> list[keras.Layer]:
    """The built layers that have LoRA's factors, or can be given them."""
    # Not by `lora_enabled`, which every layer has from Keras 3.16.
    return [x for x in private.all_layers(model) if hasattr(x, "lora_rank") and x.built]


def adapted_layers(model: keras.Model) -> dict[int, tuple[int, float]]:
    """The rank and alpha of each layer that has factors, by its place in `adaptable_layers`."""
    layers = enumerate(adaptable_layers(model))
    return {index: (x.lora_rank, x.lora_alpha) for index, x in layers if x.lora_enabled}


def add_factors(layer: keras.Layer, rank: int, alpha: float) -> None:
    """The factors are trainable even if `layer` was frozen."""
    before = {id(weight) for weight in layer.weights}
    if isinstance(layer, keras.layers.Embedding):
        layer.enable_lora(rank, alpha)
    else:
        # PEFT's, within 1 / sqrt(inputs), so that a learning rate carries over too.
        initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
        layer.enable_lora(rank, alpha, initializer)
        private.use_matrix_factors(layer, initializer)
    for weight in layer.weights:
        if id(weight) not in before:
            weight.trainable = True


def factor_matrices(layer: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
    """A dense layer's factors, as `(inputs, k)` and `(k, outputs)`.

    `k` is the rank, or that times the number of heads if each head has its own first factor.
    """
    a, b = layer.lora_kernel_a.numpy(), layer.lora_kernel_b.numpy()
    if a.ndim == 2:
        return a, b
    inputs, (*heads, last) = private.kernel_axes(layer)
    count = math.prod(a.shape[axis] for axis in heads)
    a = a.transpose(*inputs, *heads, last).reshape(-1, count * layer.lora_rank)
    return a, np.kron(np.eye(count, dtype=b.dtype), b)


def _full_rank(layer: keras.Layer) -> int:
    """The rank of the layer's kernel or table as a matrix, beyond which factors add nothing."""
    if isinstance(layer, keras.layers.EinsumDense):
        shape = private.kernel_shape(layer)
        return min(math.prod(shape[axis] for axis in axes) for axes in private.kernel_axes(layer))
    *rows, columns = layer.weights[0].shape
    return min(math.prod(rows), columns)


def _bases(model: keras.Model, adapted: Sequence[keras.Layer]) -> list[keras.Model]:
    wanted = {id(layer) for layer in adapted}
    inner = [layer for layer in private.all_layers(model)[1:] if isinstance(layer, keras.Model)]
    held = [wanted & {id(layer) for layer in private.all_layers(each)} for each in inner]
    if set().union(*held) != wanted:
        return [model]
    return [each for each, its in zip(inner, held, strict=True) if its]
