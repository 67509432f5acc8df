"""The phases that train a model on an `Objective`: one for the gradient, as a rule."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.batches import take
from neurst_like.data.feed import BatchSpec, as_tensors
from neurst_like.errors import ConfigError
from neurst_like.step.core import loss_scale
from neurst_like.step.core.layout import LOSS, WEIGHT, AppliedBy, Segment, sum_dtype
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import Carried, Finish, Phase, StepPlan, Update, Values
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.front_end import FrontEnd, build_optimizer
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.step.merging.metrics import MetricState
from neurst_like.step.merging.probe import Arrays, Probe, RuleChooser, batch_norm_ids, perturbed
from neurst_like.step.objective.finish import finish, penalty
from neurst_like.step.objective.forward import Forward, Scored
from neurst_like.step.objective.shares import Shares
from neurst_like.step.options import StepOptions
from neurst_like.step.tracing.scope import KeyedScope
from neurst_like.step.transforms.patterns import frozen_ids

_TOTALS = "totals of the loss's divisors"


class ObjectiveStep(FrontEnd):
    def __init__(self, forward: Forward, optimizer: keras.Optimizer, options: StepOptions) -> None:
        self.optimizers = {"optimizer": optimizer}
        self._forward = forward
        self._parameters = forward.parameters
        self._options = options
        self._examples: Batch = None
        self._term_rules: dict[bool, list[Merge]] = {}  # In evaluation, and in training.
        self._state_rules: dict[int, Merge] = {}
        self._has_divisors = False

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self._forward.metrics

    def logged_names(self, training: bool) -> list[str]:
        starts = [value for _, value in self._forward.metric_state.mapping({})]
        return ["loss", *self._forward.metric_results(starts)]

    def build(self, examples: Batch, for_training: bool, chooser: RuleChooser) -> None:
        forward, few = self._forward, as_tensors(take(examples, slice(2)))
        with self._parameters.building():
            forward.build(few)
        is_first = not self._term_rules
        if for_training or is_first:
            self._examples = examples
        if is_first:
            forward.metric_state = MetricState(forward.metrics)
        scored, _ = self._once(few, training=False)
        if is_first:
            probe = self._probe(chooser, False, scored, [])
            forward.metric_state.learn(probe)
            if not isinstance(forward.objective, KerasObjective):
                finding = probe.within_batch("loss", [Merge.SUM])
                chooser.accept(finding._replace(merge=Merge.MEAN), "The task's loss")

    def training(self, spec: BatchSpec, sample: Batch, chooser: RuleChooser) -> StepPlan:
        weights = self._forward.weights
        frozen = frozen_ids(self._forward.model.weights, self._options.freeze_variables)
        trainable = {id(weight) for weight in self._forward.model.trainable_weights} - frozen
        trained = [w for w in self._forward.model.trainable_weights if id(w) in trainable]
        optimizer = self.optimizers["optimizer"]
        build_optimizer(optimizer, trained, self._parameters, self._options)
        if True not in self._term_rules:
            self._learn_training_rules(sample, frozen, chooser)
        first, needs = self._counting_phase(spec, True)
        gradient = Phase(
            functools.partial(self._gradient, spec, trainable, frozen),
            [*weights, *([optimizer.dynamic_scale] if loss_scale.is_dynamic(optimizer) else [])],
            needs,
            [Finish(functools.partial(finish, self._forward.model, trained), optimizer)],
            sum_dtype(weights),
            trains=True,
            has_gradient=True,
        )
        back_off = functools.partial(loss_scale.back_off, optimizer)
        return StepPlan([*first, gradient], self._totals(False), trained, back_off)

    def evaluation(self, spec: BatchSpec) -> StepPlan:
        weights = self._forward.weights

        def score(inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], key: Any) -> Values:
            with self._forward.scope(inputs[: len(weights)], key) as scope:
                return self._scored(scope, spec, arrays, key, inputs[len(weights) :], False)

        first, needs = self._counting_phase(spec, False)
        return StepPlan([*first, Phase(score, weights, needs)], self._totals(True))

    def replay(self, batch: Batch, key: tf.Tensor) -> list[Any]:
        model = self._forward.model
        values = list(map(self._parameters.value, self._forward.weights))
        with private.outside_strategy(), self._forward.scope(values, key) as scope:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                scope.watch(tape, model.trainable_weights)
                scored = self._forward.score(scope, as_tensors(batch), True)
                loss = scored.loss + sum(term.value for term in scored.terms)
            gradient = functools.partial(tape.gradient, loss)
            return [loss, *scope.gradients(gradient, model.trainable_weights)]

    def _gradient(
        self,
        spec: BatchSpec,
        trainable: set[int],
        frozen: set[int],
        inputs: Sequence[tf.Tensor],
        arrays: Sequence[tf.Tensor],
        key: tf.Tensor,
    ) -> Values:
        """One micro-batch's loss, metrics, assigned weights, and gradient of its summed loss."""
        weights, optimizer = self._forward.weights, self.optimizers["optimizer"]
        is_dynamic = loss_scale.is_dynamic(optimizer)
        scale = inputs[len(weights)] if is_dynamic else loss_scale.current(optimizer)
        end = len(weights) + is_dynamic
        trained = {index: w for index, w in enumerate(weights) if id(w) in trainable}
        with self._forward.scope(inputs[: len(weights)], key) as scope:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                scope.watch(tape, list(trained.values()))
                values = self._scored(scope, spec, arrays, key, inputs[end:], True)
                target = values[LOSS]
                if scale is not None:  # In float16, a sum over many tokens would overflow.
                    target = tf.math.divide_no_nan(target, values[WEIGHT])
                    target *= tf.cast(scale, target.dtype)
            gradients = scope.gradients(
                lambda sources: tape.gradient(target, sources), list(trained.values())
            )
            for index, weight in enumerate(weights):
                if id(weight) in scope.assigned and id(weight) not in frozen:
                    merge = self._state_rules.get(index, Merge.PLAIN_MEAN)
                    value = tf.cast(scope.get_current_value(weight), tf.float64)
                    # As a change, so that the mean of large, equal statistics stays exact.
                    value -= tf.cast(inputs[index], tf.float64) if merge.is_summed else 0
                    values[Segment.of("state", weight, index, merge)] = value
        if all(gradient is None for gradient in gradients):
            raise ConfigError(
                "The loss depends on no weight that is trainable and not frozen, so there is "
                "nothing to train. Check the loss and freeze_variables."
            )
        for (index, weight), gradient in zip(trained.items(), gradients, strict=True):
            if gradient is not None:
                applied_by = AppliedBy(optimizer, False) if weight.regularizer is None else None
                segment = Segment.of(
                    "gradient", weight, index, Merge.WEIGHTED, applied_by=applied_by
                )
                values[segment] = _unscaled(gradient, values[WEIGHT], scale)
        return values

    def _scored(
        self,
        scope: KeyedScope,
        spec: BatchSpec,
        arrays: Sequence[tf.Tensor],
        key: tf.Tensor,
        totals: Sequence[tf.Tensor],
        training: bool,
    ) -> Values:
        """The micro-batch's summed loss with all its terms, its weight, and its metrics."""
        scored = self._forward.score(scope, spec.nest(arrays), training)
        loss, size = scored.loss, tf.shape(arrays[0])[0]
        shares = [scored.weight] * len(scored.terms)
        if totals:
            shares = Shares(self._term_rules[training]).of(scored, size, key, totals[0])
        for term, share in zip(scored.terms, shares, strict=True):
            part = term.value * share
            loss += part * term.coefficient
            if term.tracker is not None:
                term.tracker.update_state(part / scored.weight, sample_weight=scored.weight)
        state = self._forward.metric_state
        metrics = state.contributed([scope.get_current_value(v) for v in state.variables])
        return {LOSS: loss, WEIGHT: scored.weight, **metrics}

    def _counting_phase(
        self, spec: BatchSpec, training: bool
    ) -> tuple[list[Phase], dict[Hashable, tf.TensorSpec]]:
        """The phase that `Shares` needs, unless every term is a plain mean; and what it carries."""
        forward, rules = self._forward, self._term_rules[training]
        weight_is_size = isinstance(forward.objective, KerasObjective) and not self._has_divisors
        if not rules or (weight_is_size and set(rules) == {Merge.MEAN}):
            return [], {}
        shares = Shares(rules)

        def measure(inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], key: Any) -> Values:
            with forward.scope(inputs, key) as scope:
                scored = forward.score(scope, spec.nest(arrays), training)
            return shares.measured(scored, tf.shape(arrays[0])[0], key)

        def total(values: Values, carried: Carried) -> tuple[Update, Carried]:
            return Update(), {_TOTALS: shares.totals(values)}

        return [Phase(measure, forward.weights, finishes=[Finish(total)])], {_TOTALS: shares.spec}

    def _totals(self, adds_penalty: bool) -> TotalsFormat:
        forward, state = self._forward, self._forward.metric_state

        def read(values: Mapping[Segment, np.ndarray]) -> Logs:
            loss = float(values[LOSS] / values[WEIGHT]) if values[WEIGHT] else 0.0
            if adds_penalty:
                trainable = forward.model.trainable_weights
                loss += float(penalty(trainable, trainable))
            return {"loss": loss, **forward.metric_results(state.restored(values))}

        return TotalsFormat(state.segments, state.across, read, state.paired)

    def _once(self, batch: Any, training: bool) -> tuple[Scored, KeyedScope]:
        """Eagerly: one forward pass, to see which terms and assignments it has."""
        values = list(map(self._parameters.value, self._forward.weights))
        with private.outside_strategy(), self._forward.scope(values, None) as scope:
            scored = self._forward.score(scope, batch, training)
        self._has_divisors |= any(term.divisor is not None for term in scored.terms)
        return scored, scope

    def _learn_training_rules(self, sample: Batch, frozen: set[int], chooser: RuleChooser) -> None:
        """Layers may add losses and assign to weights in training alone."""
        model, weights = self._forward.model, self._forward.weights
        scored, scope = self._once(as_tensors(sample), training=True)
        known = frozen | batch_norm_ids(model)
        assigned = [i for i, w in enumerate(weights) if id(w) in scope.assigned.keys() - known]
        if not assigned and not scope.losses:
            self._term_rules[True] = self._term_rules[False][: len(scored.terms)]
            return
        probe, rules = self._probe(chooser, True, scored, assigned), []
        for index in assigned:
            weight = weights[index]
            subject = (
                f"The weight {weight.path}, assigned{scope.lines[id(weight)] or ' by its layer'},"
            )
            rules.append(chooser.of_state(probe, ("state", index), subject))
        self._state_rules = dict(zip(assigned, chooser.agreed(rules), strict=True))

    def _probe(
        self, chooser: RuleChooser, training: bool, seen: Scored, assigned: list[int]
    ) -> Probe:
        """A collective: probes the forward pass, and learns the rules of its terms."""
        forward, weights = self._forward, self._forward.weights
        values, state = perturbed(weights, self._parameters), forward.metric_state
        tracked = {id(v) for term in seen.terms if term.tracker for v in term.tracker.variables}
        metrics = {
            key: variable
            for key, variable in zip(state.starts, state.variables, strict=True)
            if id(variable) not in tracked and not training
        }
        watched: dict[Hashable, keras.Variable] = {("state", i): weights[i] for i in assigned}
        watched |= metrics

        def run(batch: Batch, starts: Arrays) -> dict[Any, Any]:
            given = [
                tf.cast(starts.get(("state", index), value), value.dtype)
                for index, value in enumerate(values)
            ]
            with forward.scope(given, None, starts) as scope:
                scored = forward.score(scope, as_tensors(batch), training)
                found = {key: scope.get_current_value(v) for key, v in watched.items()}
            terms = {("term", index): term.value for index, term in enumerate(scored.terms)}
            return {"loss": scored.loss, **terms, **found}

        starts = {key: state.starts[key] for key in metrics}
        starts |= {("state", index): values[index].numpy() for index in assigned}
        probe = Probe(run, self._examples, starts, forward.model, chooser)
        rules = [
            term.merge or chooser.of_loss(probe, ("term", index), term.name, extremes=True)
            for index, term in enumerate(seen.terms)
        ]
        self._term_rules[training] = chooser.agreed(rules)
        return probe


def _unscaled(gradient: Any, weight: tf.Tensor, scale: tf.Tensor | None) -> Any:
    if scale is None:
        return gradient
    factor = tf.cast(weight, gradient.dtype) / tf.cast(scale, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor
