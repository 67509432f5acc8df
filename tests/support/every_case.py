"""The cases of `support.cases`, and of every `*_cases.py` beside it that adds to them."""

import importlib
from pathlib import Path

from support.cases import CASES, GROUPS

__all__ = ["CASES", "GROUPS"]

for _path in sorted(Path(__file__).parent.glob("*_cases.py")):
    importlib.import_module(f"support.{_path.stem}")
