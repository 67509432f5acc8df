"""Every layer but the preprocessing ones, with a mask where it takes one."""

import functools
import tempfile

import keras
import tensorflow as tf
from conformance.branches import (
    as_given,
    each,
    made,
    masked,
    padded,
    public_layers,
    side_by_side,
    trained,
)
from conformance.case import BATCH, Case, Family, Refusal, floats, integers
from keras import layers, ops

VECTORS, SEQUENCES, PADDED, IDS = floats(4), floats(4, 4), padded(4, 4), integers(5, 4)
RNNS = "SimpleRNN GRU LSTM"


@keras.saving.register_keras_serializable("conformance")
class Centred(keras.Layer):
    """Its examples meet, and it keeps a running mean and adds a loss."""

    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x, training=False):
        if not training:
            return x - self.mean
        self.mean.assign(0.5 * self.mean + 0.5 * ops.mean(x, 0))
        self.add_loss(0.1 * ops.max(ops.var(x, 0)))
        return x - ops.mean(x, 0)


@keras.saving.register_keras_serializable("conformance")
class Residual(layers.Wrapper):
    def call(self, x):
        return x + self.layer(x)


@functools.cache
def _exported():
    folder = tempfile.TemporaryDirectory()
    with tf.init_scope():
        module = tf.Module()
        module.kernel = tf.Variable(floats(4)[:4] / 2)
        signature = [tf.TensorSpec([None, 4])]
        module.serve = tf.function(lambda x: tf.tanh(x @ module.kernel), signature)
        tf.saved_model.save(module, folder.name)
    return folder


def _saved_model(x):
    return layers.TFSMLayer(_exported().name)(x)


def _of_two(name, *arguments, **options):
    return lambda x: getattr(layers, name)(*arguments, **options)([x, trained(x)])


def _attending(name, *arguments, call=(), **options):
    return lambda x: getattr(layers, name)(*arguments, **options)(x, trained(x), **dict(call))


def _wrapping(name, make, **options):
    return lambda x: getattr(layers, name)(make(), **options)(x)


def _spatial(rank):
    """The convolutions, poolings and reshapings of one rank."""
    x, d = floats(*[4] * rank, 2), f"{rank}D"
    convolutions = each(f"Conv{d} Conv{d}Transpose", 2, 2, strides=2, padding="same")
    if rank < 3:
        convolutions |= each(f"SeparableConv{d}", 2, 2) | each(f"DepthwiseConv{d}", 2)
    convolutions[f"Conv{d} dilated"] = made(f"Conv{d}", 2, 2, dilation_rate=2)
    pools = each(f"AveragePooling{d} MaxPooling{d}", 2)
    pools |= each(f"GlobalAveragePooling{d} GlobalMaxPooling{d}")
    shapes = each(f"Cropping{d} ZeroPadding{d}", 1) | each(f"UpSampling{d}", 2)
    adaptive = each(f"AdaptiveAveragePooling{d} AdaptiveMaxPooling{d}", 3)
    recurrent = each(f"ConvLSTM{d}", 2, 2, return_sequences=True)
    return [
        side_by_side("plain", x, convolutions | pools | shapes),
        side_by_side("plain", x, adaptive),
        side_by_side("plain", floats(2, *[3] * rank, 2), recurrent),
    ]


def _activations():
    return each("ELU LeakyReLU PReLU ReLU Identity") | each("Activation", "gelu")


def _softmaxes():
    return {
        "Softmax": made("Softmax"),
        "Softmax masked": lambda x: layers.Softmax()(x, mask=x > -0.5),
        "Softmax over examples": made("Softmax", axis=0),
    }


def _merged(name, x):
    return getattr(layers, name)()([x, layers.Activation("softsign")(x)])


def _merges():
    names = "Add Average Concatenate Maximum Minimum Multiply Subtract"
    return {name: functools.partial(_merged, name) for name in names.split()}


def _norms():
    return {
        **each("LayerNormalization RMSNormalization UnitNormalization"),
        **each("GroupNormalization", 2),
        **each("BatchNormalization", momentum=0.5),
    }


def _attention(**options):
    causal = {"use_causal_mask": True}
    return {
        "MultiHeadAttention": _attending("MultiHeadAttention", 2, 2, call=causal, **options),
        "GroupQueryAttention": _attending("GroupQueryAttention", 2, 2, 1, **options),
        "Attention": _of_two("Attention", use_scale=True, **options),
        "AdditiveAttention": _of_two("AdditiveAttention", **options),
    }


def _cells():
    return [layers.SimpleRNNCell(2), layers.GRUCell(2), layers.LSTMCell(2)]


def _tied(ids):
    table = layers.ReversibleEmbedding(5, 4, mask_zero=True)
    return table(trained(table(ids)), reverse=True)


def _with_state(x):
    _, *state = layers.LSTM(2, return_state=True)(x)
    return layers.LSTM(2, go_backwards=True)(x, initial_state=state)


def _masked_frames(x):
    return layers.ConvLSTM1D(2, 2)(x, mask=ops.any(x != 0, (2, 3)))


def _stateful(name, x=SEQUENCES, label="", make=None, **fields):
    def model():
        layer = make() if make else getattr(layers, name)(*[2] * min(x.ndim - 2, 2), stateful=True)
        stack = [keras.Input(x.shape[1:], BATCH), layer, layers.Flatten(), layers.Dense(2)]
        return keras.Sequential(stack)

    return Case(
        f"{name} stateful{label}",
        model=model,
        data=lambda: (x, floats(2, seed=1)),
        full_batches=True,
        refusal=Refusal(
            "A stateful RNN, whose state belongs to the rows of one fixed batch",
            "Pass the state in as an input, with `initial_state`",
            "is stateful.*initial_state",
        ),
        **fields,
    )


def _evaluated(run):
    return run.build().evaluate(run.dataset(), verbose=0)


def _with_lora(make, x):
    layer = make()
    y = layer(x)
    layer.enable_lora(2)
    return y


_ACTIVE = {"activity_regularizer": "l2", "kernel_regularizer": "l1", "bias_constraint": "non_neg"}
_CORE = {
    "Dense": made("Dense", 3, **_ACTIVE),
    "EinsumDense": made("EinsumDense", "abc,cd->abd", (4, 3), bias_axes="d"),
    "Lambda": made("Lambda", lambda x: x * x, output_shape=(4, 4)),
    "ActivityRegularization": made("ActivityRegularization", 0.1, 0.1),
    "TimeDistributed": _wrapping("TimeDistributed", lambda: layers.Dense(2)),
    "Wrapper": lambda x: Residual(layers.Dense(4))(x),
}
_RESHAPING = {
    "Flatten": made("Flatten"),
    "Permute": made("Permute", (2, 1)),
    "Reshape": made("Reshape", (-1, 2)),
    "RepeatVector": lambda x: layers.RepeatVector(2)(x[:, 0]),
    "Dot": _of_two("Dot", 2, normalize=True),
    "UpSampling2D bilinear": lambda x: made("UpSampling2D", interpolation="bilinear")(x[..., None]),
}
_BATCH_NORMS = {
    "BatchNormalization": made("BatchNormalization", momentum=0.5),
    "BatchNormalization synchronized": made("BatchNormalization", 1, synchronized=True),
    "BatchNormalization frozen": made("BatchNormalization", trainable=False),
    "BatchNormalization renorm": made("BatchNormalization", renorm=True, momentum=0.5),
}
_STACKED = {
    "RNN": _wrapping("RNN", lambda: layers.StackedRNNCells(_cells())),
    "Bidirectional": _wrapping("Bidirectional", lambda: layers.GRU(2, return_sequences=True)),
}
_CELLS = ["StackedRNNCells", "SimpleRNNCell", "GRUCell", "LSTMCell"]
_NOISE = each("Dropout AlphaDropout GaussianDropout GaussianNoise SpatialDropout1D", 0.3)
_NOISE["Dropout shared by the batch"] = made("Dropout", 0.3, noise_shape=(1, 4, 4))
_DROPPING = {"dropout": 0.3, "recurrent_dropout": 0.3}

CASES = [
    side_by_side("masked", PADDED, _CORE, masked, also_covers=["InputLayer", "Masking"]),
    side_by_side("plain", SEQUENCES, _RESHAPING | _softmaxes()),
    side_by_side("masked", PADDED, _activations(), masked),
    side_by_side("masked", PADDED, _merges(), masked),
    side_by_side("plain", floats(2, 2, 4), _norms()),
    side_by_side("masked", PADDED, _norms() | each("GlobalAveragePooling1D"), masked),
    side_by_side("with options", SEQUENCES, _BATCH_NORMS),
    side_by_side("masked", PADDED, _attention(), masked),
    side_by_side("with dropout", PADDED, _attention(dropout=0.3), masked, is_random=True),
    *(case for rank in (1, 2, 3) for case in _spatial(rank)),
    side_by_side("masked", padded(3, 3, 2), {"ConvLSTM1D": _masked_frames}),
    side_by_side("masked", PADDED, each(RNNS, 2, return_sequences=True), masked),
    side_by_side("unrolled", PADDED, each("GRU", 2, unroll=True), masked),
    side_by_side("with a given state", PADDED, {"LSTM": _with_state}, masked),
    side_by_side("with dropout", PADDED, each(RNNS, 2, **_DROPPING), masked, is_random=True),
    side_by_side("masked", PADDED, _STACKED, masked, also_covers=_CELLS),
    *map(_stateful, RNNS.split()),
    *(_stateful(f"ConvLSTM{rank}D", floats(2, *[3] * rank, 2)) for rank in (1, 2, 3)),
    _stateful("RNN", make=lambda: layers.RNN(layers.GRUCell(2), stateful=True)),
    _stateful("Bidirectional", make=lambda: layers.Bidirectional(layers.GRU(2, stateful=True))),
    _stateful("LSTM", label=", only evaluated", program=_evaluated, ways=("fit", "script")),
    side_by_side(
        "masked",
        IDS,
        each("Embedding", 5, 3, mask_zero=True) | {"ReversibleEmbedding": _tied},
        as_given,
    ),
    side_by_side(
        "with LoRA",
        IDS,
        {
            "Embedding": functools.partial(_with_lora, lambda: layers.Embedding(5, 3)),
            "Dense": lambda x: _with_lora(lambda: layers.Dense(3), layers.Embedding(5, 3)(x)),
        },
        as_given,
        saves=False,  # Keras merges an adapter as it saves.
    ),
    side_by_side(
        "plain",
        VECTORS,
        {"SpectralNormalization": _wrapping("SpectralNormalization", lambda: layers.Dense(3))},
    ),
    side_by_side("of one's own", VECTORS, {"Layer": lambda x: Centred()(x)}),
    side_by_side("plain", VECTORS, {"TFSMLayer": _saved_model}, saves=False),
    side_by_side("plain", VECTORS, each("TernaryDense", 3), needs="keras.layers.TernaryDense"),
    side_by_side("masked", PADDED, _NOISE, masked, is_random=True),
    side_by_side(
        "plain",
        floats(2, 2, 2, 4),
        each("SpatialDropout3D", 0.3)
        | {"SpatialDropout2D": lambda x: layers.SpatialDropout2D(0.3)(x[:, 0])},
        is_random=True,
    ),
]

FAMILY = Family(
    title="Layers",
    public=lambda: public_layers(preprocessing=False),
    cases=CASES,
    exempt={
        "FlaxLayer": "Needs JAX",
        "JaxLayer": "Needs JAX",
        "TorchModuleWrapper": "Needs Keras's PyTorch backend",
    },
)
