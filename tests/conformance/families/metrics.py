"""Every metric, with sample weights and without. One `compile` has many, each with its own log."""

import keras
from conformance.case import Case, Family, floats, integers
from conformance.targets import (
    binary,
    callables,
    class_ids,
    heads,
    masked_heads,
    one_hot,
    positive,
    weights,
)
from keras import layers, metrics, ops


class Largest(keras.Metric):
    """Its state keeps an extreme, where most only add."""

    def __init__(self, name="largest"):
        super().__init__(name=name)
        self.most = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.most.assign(ops.maximum(self.most, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return ops.copy(self.most)  # Keras would log the variable, which validation then changes.


class Smoothed(Largest):
    """Its state follows the order of the batches."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.most.assign(0.5 * self.most + ops.std(y_pred))


class Measuring(layers.Layer):
    def __init__(self):
        super().__init__()
        self.mean, self.sum = metrics.Mean("mean"), metrics.Sum("sum")

    def call(self, x):
        self.mean.update_state(x[:, 0], sample_weight=ops.abs(x[:, 1]))
        self.sum.update_state(x)
        return x


def _plain(names):
    return {name: {} for name in names.split()}


# By a class's name, its arguments. A name in lower case is a function's.
REGRESSION = _plain(
    "MeanSquaredError RootMeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError "
    "MeanSquaredLogarithmicError CosineSimilarity LogCoshError Poisson PearsonCorrelation "
    "ConcordanceCorrelation Accuracy mean_squared_error mean_absolute_error huber log_cosh poisson "
    "mean_absolute_percentage_error mean_squared_logarithmic_error pearson_correlation "
    "concordance_correlation"
) | {"MeanMetricWrapper": {"fn": keras.losses.huber, "name": "wrapped"}}
BINARY = _plain(
    "BinaryAccuracy BinaryCrossentropy TruePositives TrueNegatives FalsePositives FalseNegatives "
    "Precision Recall Hinge SquaredHinge binary_accuracy binary_crossentropy "
    "binary_focal_crossentropy hinge squared_hinge"
) | {"AUC": {"num_thresholds": 20}}
AT_THRESHOLDS = {
    "PrecisionAtRecall": {"recall": 0.5},
    "RecallAtPrecision": {"precision": 0.4},
    "SensitivityAtSpecificity": {"specificity": 0.5},
    "SpecificityAtSensitivity": {"sensitivity": 0.5},
}
CATEGORICAL = _plain(
    "CategoricalAccuracy CategoricalCrossentropy CategoricalHinge KLDivergence "
    "categorical_accuracy categorical_crossentropy categorical_focal_crossentropy "
    "categorical_hinge kl_divergence top_k_categorical_accuracy"
) | {
    "TopKCategoricalAccuracy": {"k": 2},
    "OneHotIoU": {"num_classes": 3, "target_class_ids": [0, 2]},
    "OneHotMeanIoU": {"num_classes": 3},
}
SPARSE = _plain(
    "SparseCategoricalAccuracy SparseCategoricalCrossentropy sparse_categorical_accuracy "
    "sparse_categorical_crossentropy sparse_top_k_categorical_accuracy"
) | {
    "SparseTopKCategoricalAccuracy": {"k": 2},
    "IoU": {"num_classes": 3, "target_class_ids": [1], "sparse_y_pred": False},
    "MeanIoU": {"num_classes": 3, "sparse_y_pred": False, "ignore_class": 0},
}
BY_CLASS = {
    "F1Score": {},
    "FBetaScore": {"beta": 2.0, "average": "weighted", "threshold": 0.3},
    "AUC": {"multi_label": True, "curve": "PR", "thresholds": [0.2, 0.3, 0.5]},
    "Precision": {"top_k": 2, "class_id": 1},
    "Recall": {"thresholds": [0.2, 0.4]},
}


def _case(group, activation, targets, loss="mse", masked=False, label=""):
    steps = [4] * masked

    def made():
        each = ((getattr(metrics, name), arguments) for name, arguments in group.items())
        return [kind(**given) if isinstance(kind, type) else kind for kind, given in each]

    def arguments():
        found = {"metrics": made(), "weighted_metrics": made()}
        for kind, listed in found.items():  # Keras would number them as it goes.
            for name, metric in zip(group, listed, strict=True):
                if isinstance(metric, keras.Metric):
                    metric.name = f"{name} of {kind}"
        return found | {"loss": loss}

    def model():
        whole = (masked_heads if masked else heads)({"head": activation})
        return keras.Model(whole.input, whole.output["head"])

    first, *others = group
    return Case(
        f"{first}{f' and {len(others)} more' * bool(others)}{label}{', masked' * masked}",
        also_covers=others,
        model=model,
        compile=arguments,
        data=lambda: (integers(4, 4) if masked else floats(3), targets(*steps, 3), weights(*steps)),
        saves=False,
    )


CASES = [
    *(
        _case(*each, masked=masked)
        for each in [
            (REGRESSION, "softplus", positive),
            (CATEGORICAL, "softmax", one_hot),
            (SPARSE, "softmax", class_ids, "sparse_categorical_crossentropy"),
            (BINARY, "sigmoid", binary),
        ]
        for masked in (False, True)
    ),
    Case(
        "BinaryIoU",
        model=lambda: keras.Sequential([keras.Input([3]), layers.Dense(1, "sigmoid")]),
        compile=lambda: {"weighted_metrics": [metrics.BinaryIoU(name="iou")]},
        data=lambda: (floats(3), binary(1), weights()),
    ),
    _case(AT_THRESHOLDS, "sigmoid", binary),
    _case(BY_CLASS, "softmax", one_hot, label=", by class"),
    _case({"R2Score": {}}, None, floats),
    _case(
        {"R2Score": {"class_aggregation": None, "num_regressors": 2}},
        None,
        floats,
        label=" adjusted",
    ),
    Case(
        "Mean and Sum in a layer",
        also_covers=["Sum"],
        model=lambda: keras.Sequential([keras.Input([3]), layers.Dense(2), Measuring()]),
        saves=False,
    ),
    Case(
        "Metric of one's own",
        compile=lambda: {"metrics": [Largest(), Smoothed("smoothed")]},
        ways=("fit", "script"),
        saves=False,
    ),
]

FAMILY = Family(title="Metrics", public=lambda: callables(metrics), cases=CASES)
