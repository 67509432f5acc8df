"""Weights & Biases through its own Keras callback. From this folder:

WANDB_MODE=offline python -m trainer --gin_file=configs/digits.gin \\
    --gin_param='import wandb_logger' --gin_param='Trainer.callbacks = [@wandb_logger()]'
"""

import gin
import keras
import wandb
from wandb.integration.keras import WandbMetricsLogger

from neurst_like import get_backend


@gin.configurable
def wandb_logger(
    project: str = "neurst-like", run_id: str | None = None
) -> keras.callbacks.Callback:
    """Every rank needs the callback, and only the chief sends. A resume continues `run_id`."""
    mode = None if get_backend().is_chief else "disabled"
    wandb.init(project=project, id=run_id, resume="allow" if run_id else None, mode=mode)
    return WandbMetricsLogger()
