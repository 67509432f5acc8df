"""Layers."""

import keras
from conformance.case import Case, Family

FAMILY = Family(title="Layers", public=lambda: {"Dense": keras.layers.Dense}, cases=[Case("Dense")])
