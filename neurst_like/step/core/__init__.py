"""The step itself, which knows no feature. Start at `train_step.py`."""
