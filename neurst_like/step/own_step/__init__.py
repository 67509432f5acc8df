"""Runs a model's own `train_step` and `test_step` as phases, with no change to its code."""
