"""The names that gin knows the ready-made tasks by. Each is public."""

from collections.abc import Callable
from typing import Any

GIN_NAMES: tuple[Callable[..., Any], ...] = ()
