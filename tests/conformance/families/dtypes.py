"""Every dtype policy and quantisation mode."""

import functools

import keras
import numpy as np
from conformance.case import Case, Family, floats, integers, subclasses
from keras import dtype_policies, layers, quantizers

# Rounding in the policy's type, where sums are taken in another order.
_TOLERANCES = {"float64": 2e-6, "float16": 4e-3, "bfloat16": 2e-2}
_POLICIES = ["float32", *_TOLERANCES, "mixed_float16", "mixed_bfloat16"]
_QUANTIZED = ["DTypePolicyMap", "QuantizedDTypePolicy", "QuantizationConfig"]
_MODES = {
    "Int8QuantizationConfig": ("int8", _QUANTIZED),
    "Int4QuantizationConfig": ("int4", ["Int4DTypePolicy"]),
}


def _tokens():
    return integers(6, 3), floats(2, seed=1)


def _under(policy, make):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        return make()
    finally:
        keras.config.set_dtype_policy(before)


def _encoder():
    """A large epsilon keeps a norm from magnifying the rounding."""
    ids = keras.Input([3], dtype="int32")
    x = layers.Embedding(6, 4, "glorot_uniform", mask_zero=True)(ids)
    x = layers.LayerNormalization(epsilon=0.5)(x + layers.MultiHeadAttention(1, 2)(x, x))
    x = layers.BatchNormalization(epsilon=0.5)(layers.Conv1D(4, 2)(x))
    return keras.Model(ids, layers.Dense(2)(layers.Flatten()(x)))


def _plain(bias=True):
    """The first norm's gradient passes through the quantised layers."""
    einsum = layers.EinsumDense("abc,cd->abd", (3, 4), bias_axes="d" if bias else None)
    block = [layers.Dense(4, "tanh", bias), einsum]
    stack = [layers.Embedding(6, 4, "orthogonal"), layers.LayerNormalization()]
    stack += [keras.Sequential(block), layers.Flatten(), layers.Dense(2, use_bias=bias)]
    return keras.Sequential([keras.Input([3], dtype="int32"), *stack])


def _quantized(mode, lora=False, bias=True):
    model = _plain(bias)
    model.quantize(mode)
    for layer in [model.layers[0], *model.layers[2].layers] * lora:
        layer.enable_lora(2)
    return model


def _calibrated(name):
    model, texts = _plain(), [str(row) for row in range(4)]
    structure = {"pre_block_layers": model.layers[:1], "sequential_blocks": model.layers[2:3]}
    config = getattr(quantizers, name)(
        texts,
        _Tokenizer(),
        num_samples=2,
        sequence_length=3,
        group_size=-1,
        quantization_layer_structure=structure,
    )
    model.quantize(config=config, filters=lambda layer: layer in model.layers[2].layers)
    config.quantization_layer_structure = None  # Keras can't save a layer whose config holds it.
    return model


class _Tokenizer:
    def tokenize(self, text):
        return np.array(integers(6, 3)[int(text)])


def _case(name, model, *arguments, **fields):
    return Case(name, model=functools.partial(model, *arguments), data=_tokens, **fields)


CASES = [
    *(
        _case(
            f"DTypePolicy {name}",
            _under,
            name,
            _encoder,
            also_covers=["FloatDTypePolicy"],
            optimized="mixed" in name,
            tolerance=_TOLERANCES.get(name.removeprefix("mixed_"), Case.tolerance),
        )
        for name in _POLICIES
    ),
    *(_case(name, _quantized, mode, also_covers=rest) for name, (mode, rest) in _MODES.items()),
    # Keras can't take float8's gradients eagerly. It rounds a bias's gradient to bfloat16.
    _case(
        "Float8QuantizationConfig",
        functools.partial(_quantized, "float8", bias=False),
        also_covers=["QuantizedFloat8DTypePolicy"],
        eager_reference=False,
    ),
    _case(
        "Float8QuantizationConfig with biases",
        _quantized,
        "float8",
        eager_reference=False,
        tolerance=_TOLERANCES["bfloat16"],
    ),
    _case("Int8QuantizationConfig with LoRA", _quantized, "int8", True, saves=False),
    _case("Int4QuantizationConfig with LoRA", _quantized, "int4", True, saves=False),
    *(
        _case(
            f"{method}Config",
            _calibrated,
            f"{method}Config",
            also_covers=[f"{method}DTypePolicy"],
            compile=lambda: {"optimizer": keras.optimizers.SGD(1e-4)},  # Or Keras diverges too.
            saves=False,  # Keras can't load the file.
        )
        for method in ("GPTQ", "AWQ")
    ),
    _case(
        "TernaryQuantizationConfig",
        _quantized,
        "ternary",
        needs="keras.quantizers.TernaryQuantizationConfig",
    ),
]

FAMILY = Family(
    title="Dtype policies and quantisation modes",
    public=lambda: (
        subclasses(dtype_policies, keras.DTypePolicy)
        | subclasses(quantizers, quantizers.QuantizationConfig)
    ),
    cases=CASES,
)
