"""Finds the optimizers, metrics and variables of a compiled model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.step.class_weights import ClassWeights
from neurst_like.step.core import loss_scale
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.front_end import build_optimizer
from neurst_like.step.options import StepOptions
from neurst_like.step.transforms.patterns import frozen_ids


class ModelParts:
    """What a model's own step works on.

    Attributes:
        optimizers: By the name of the attribute that holds each.
        frozen: The ids of the weights that `freeze_variables` picks.
    """

    def __init__(
        self, parameters: Parameters, options: StepOptions, class_weights: ClassWeights | None
    ) -> None:
        self.model = parameters.model
        self.parameters = parameters
        self.options = options
        self.optimizers = _optimizers(self.model)
        self._class_weights = class_weights
        self.frozen: set[int] = set()
        self.metrics: list[keras.Metric] = []
        self._metric_ids: set[int] = set()
        self._applied: dict[int, dict[int, keras.Variable]] = {}
        with private.outside_strategy():
            self.spare_seed = keras.random.SeedGenerator(0)

    @property
    def variables(self) -> list[keras.Variable]:
        """What the step may read, metrics aside: the weights, and optimizers' counts and rates."""
        built = [optimizer for optimizer in self.optimizers.values() if optimizer.built]
        scalars = [v for each in built for v in private.optimizer_state(each) if not len(v.shape)]
        return list({id(v): v for v in [*self.model.weights, *scalars]}.values())

    @property
    def trained(self) -> list[keras.Variable]:
        applied = {key for variables in self._applied.values() for key in variables} - self.frozen
        return [weight for weight in self.model.weights if id(weight) in applied]

    @property
    def scales_loss(self) -> bool:
        """Whether an optimizer has a dynamic loss scale, and so deals with overflows itself."""
        return any(map(loss_scale.is_dynamic, self.optimizers.values()))

    def call(self, method: str, batch: Any) -> Mapping[str, Any]:
        """The logs of the model's `train_step` or `test_step`."""
        if self._class_weights and method == "train_step":
            batch = self._class_weights.as_sample_weights(batch)
        logs = getattr(self.model, method)(batch)
        if logs is not None and not isinstance(logs, Mapping):
            raise ConfigError(f"The model's {method} must return a dict of logs, not {logs!r}.")
        return {name: tf.convert_to_tensor(value) for name, value in (logs or {}).items()}

    def is_metric(self, variable: keras.Variable) -> bool:
        return id(variable) in self._metric_ids

    def note_applied(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> None:
        self._applied.setdefault(id(optimizer), {}).update({id(v): v for v in variables})

    def find_metrics(self) -> None:
        found = [*self.model.metrics, *private.layer_metrics(self.model, compiled_too=True)]
        self.metrics = list({id(metric): metric for metric in found}.values())
        self._metric_ids = {id(v) for metric in self.metrics for v in metric.variables}

    def build_optimizers(self) -> None:
        """Builds those that the step applies, and forgets the others, such as compile's default."""
        self.frozen = frozen_ids(self.model.weights, self.options.freeze_variables)
        self.optimizers = {k: o for k, o in self.optimizers.items() if id(o) in self._applied}
        if not self.trained:
            raise ConfigError(
                f"{type(self.model).__name__}.train_step applies no optimizer to a weight that is "
                "not frozen, so there is nothing to train."
            )
        for optimizer in self.optimizers.values():
            variables = [
                v for key, v in self._applied[id(optimizer)].items() if key not in self.frozen
            ]
            build_optimizer(optimizer, variables, self.parameters, self.options)
        options = self.options
        if options.compression and (self.scales_loss or not options.compression.shares_gradients):
            raise ConfigError(
                f"compression = {options.compression} can't go with a model's own train_step"
                f"{' under a dynamic loss scale' if self.scales_loss else ''}. Turn it off."
            )

    def changed_by(
        self, optimizer: keras.Optimizer, variables: Sequence[keras.Variable]
    ) -> list[keras.Variable]:
        """What applying `optimizer` to `variables` may assign, its slots aside."""
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if inner.built and inner.ema_overwrite_frequency:
            variables = private.optimized_variables(inner)
        return [
            *variables,
            *(v for v in private.optimizer_state(optimizer) if not len(v.shape)),
        ]


def _optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    def within(name: str, value: Any) -> Iterator[tuple[str, keras.Optimizer]]:
        if isinstance(value, keras.Optimizer):
            yield name, value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from within(f"{name}.{key}", item)

    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for index, layer in enumerate(private.all_layers(model)):
        # By place, not by the layer's name, which Keras numbers as it goes.
        prefix = f"layer_{index}." if index else ""
        for key in sorted(vars(layer), key=lambda key: (key != "optimizer", key.startswith("_"))):
            for name, optimizer in within(prefix + key, vars(layer)[key]):
                found.setdefault(id(optimizer), (name, optimizer))
    return dict(found.values())
