"""Sends a run's results and files to an experiment tracker."""

from collections.abc import Callable
from typing import Any

GIN_NAMES: tuple[Callable[..., Any], ...] = ()
