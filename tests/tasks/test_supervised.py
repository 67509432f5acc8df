import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import SupervisedTask


def test_metrics_count_every_token_once_whatever_the_padding():
    given = ["accuracy", keras.metrics.SparseCategoricalCrossentropy(name="entropy")]
    task = SupervisedTask(keras.Sequential, "sparse_categorical_crossentropy", None, metrics=given)
    metrics = task.metrics()
    for width, odds in ((2, [0.2, 0.8]), (40, [0.9, 0.1])):
        prediction = tf.broadcast_to(odds, (2, width, 2))
        task.update_metrics(metrics, tf.ones((2, width)), prediction, tf.one_hot([0, 1], width))
    found = [float(metric.result()) for metric in metrics]
    assert found == pytest.approx([0.5, -np.log([0.8, 0.1]).mean()])
