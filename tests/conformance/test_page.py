import keras
import pytest
from conformance.page import PAGE, rewritten
from conformance.settings import SWEEP

from support.commands import ROOT


def test_the_page_has_the_recorded_outcomes():
    if f"keras=={keras.__version__}\n" not in (ROOT / "constraints.txt").read_text():
        pytest.skip("The page counts the names of the pinned Keras.")
    if SWEEP:
        PAGE.write_text(rewritten(PAGE.read_text()))
    text = PAGE.read_text()
    assert text == rewritten(text), "Run `CONFORMANCE=missing pytest tests/conformance`."
