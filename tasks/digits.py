"""The default task's parts: UCI's handwritten digits (see assets/CREDITS.txt) and a small net."""

from pathlib import Path

import keras
import numpy as np

from neurst_like.errors import ConfigError

_BUNDLED = Path(__file__).parent / "assets" / "digits.csv.gz"
_HELD_OUT_EVERY = 5


def digits_data(split: str = "train", path: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Images of 8 by 8 and their labels. Every fifth is in the `"validation"` split.

    Args:
        split: `"train"` or `"validation"`.
        path: A CSV file to read instead of the bundled one: 64 pixels and the digit on each row.
    """
    if split not in ("train", "validation"):
        raise ConfigError(f"digits_data.split must be 'train' or 'validation', not {split!r}.")
    try:
        rows = np.loadtxt(path or _BUNDLED, delimiter=",", ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"Can't read digits from {path}: {error}") from error
    if rows.shape[1] != 65 or not np.isin(rows[:, -1], range(10)).all():
        raise ConfigError(f"Each row of {path} must hold 64 pixel values and then a digit.")
    rows = rows[(np.arange(len(rows)) % _HELD_OUT_EVERY == 0) == (split == "validation")]
    return rows[:, :64].reshape(-1, 8, 8).astype(np.float32), rows[:, 64].astype(np.int32)


def digits_model(units: int = 128, dropout: float = 0.2) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Flatten(),
            keras.layers.Dense(units, activation="gelu", name="hidden"),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(10, activation="softmax", name="head"),
        ],
        name="digits",
    )
