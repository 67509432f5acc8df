"""A network for the rows of a table."""

from collections.abc import Sequence

import keras
from keras import layers

from neurst_like.readers import TableSchema

_EMBEDDING_WIDTH = 16


def table_model(schema: TableSchema, units: Sequence[int], dropout: float) -> keras.Model:
    """From `numeric` in its own units (NaN if empty) and `categorical` ids, to logits or a value.

    An input that would have no columns is left out.
    """
    inputs, parts = {}, []
    if schema.numeric:
        means, deviations = schema.standardisation
        x = inputs["numeric"] = keras.Input((len(means),), name="numeric")
        x = layers.Rescaling(1, [-mean for mean in means], dtype="float32", name="centre")(x)
        scales = [1 / deviation for deviation in deviations]
        x = layers.Rescaling(scales, dtype="float32", name="standardise")(x)
        parts.append(keras.ops.nan_to_num(x))
    if schema.categorical:
        ids = keras.Input((len(schema.categorical),), dtype="int32", name="categorical")
        inputs["categorical"] = ids
        for i, words in enumerate(schema.vocabularies):
            embed = layers.Embedding(len(words) + 1, _EMBEDDING_WIDTH, name=f"embedding_{i}")
            parts.append(embed(ids[:, i]))
    x = layers.Concatenate(name="features")(parts) if len(parts) > 1 else parts[0]
    for i, count in enumerate(units):
        x = layers.Dense(count, "relu", name=f"hidden_{i}")(x)
        x = layers.Dropout(dropout, name=f"dropout_{i}")(x)
    x = layers.Dense(len(schema.classes) if schema.classes else 1, dtype="float32", name="head")(x)
    if not schema.classes:
        scale, mean = schema.target_deviation, schema.target_mean
        x = layers.Rescaling(scale, mean, dtype="float32", name="target_units")(x)
    return keras.Model(inputs, x, name="table")
