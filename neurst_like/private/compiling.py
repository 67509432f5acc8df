"""Private names of what Keras's `compile` leaves on a model."""

from typing import Any

import keras


def compile_mark(model: keras.Model) -> object | None:
    """An object that each call of `compile` replaces, or None if there has been no call."""
    return getattr(model, "_compile_config", None)


def compiled_terms(model: keras.Model) -> dict[str, Any]:
    """The `loss`, `loss_weights`, `metrics` and `weighted_metrics` that `compile` was given."""
    given = model._compile_config.config
    return {name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}


def compiled_parts(
    model: keras.Model,
) -> tuple[keras.metrics.Mean, keras.Loss | None, keras.Metric | None]:
    """What `compile` made: the tracker of the loss, the loss, and one metric that holds all."""
    return model._loss_tracker, model._compile_loss, model._compile_metrics


def in_order_of_metrics(model: keras.Model, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`: a list, or a lone value."""
    return model._flatten_metrics_in_order(logs)
