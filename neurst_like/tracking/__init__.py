"""Sends a run's results and files to an experiment tracker."""

from collections.abc import Callable
from typing import Any

from neurst_like.tracking.mlflow import MLflow

GIN_NAMES: tuple[Callable[..., Any], ...] = (MLflow,)
