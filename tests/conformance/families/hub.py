"""Ten families of KerasHub, each with one layer, random weights and no dropout."""

import functools

import keras
import numpy as np
from conformance.case import Case, Family, floats, integers

_IDS = 1 + integers(9, 5)
_MASK = (np.arange(5) <= integers(5, 1, seed=5)).astype("int32")
_TEXT = {"token_ids": _IDS, "padding_mask": _MASK}
_PAIRS = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in _TEXT.items()}
_SIZES = {"num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8, "dropout": 0.0}
_ENCODER = _SIZES | {"vocabulary_size": 10, "num_heads": 2}
_DECODER = _SIZES | {"vocabulary_size": 10, "num_query_heads": 2, "num_key_value_heads": 1}
_PICTURE = {"image_shape": (8, 8, 3), "patch_size": 4, "num_layers": 1, "num_heads": 2}

# By the family's name: its task, its backbone's arguments, and its inputs.
_FAMILIES = {
    "Bert": ("TextClassifier", _ENCODER, _TEXT | {"segment_ids": 0 * _IDS}),
    "DebertaV3": ("TextClassifier", _ENCODER | {"bucket_size": 4}, _TEXT),
    "GPT2": ("CausalLM", _ENCODER, _TEXT),
    "Llama3": ("CausalLM", _DECODER, _TEXT),
    "Gemma": ("CausalLM", _DECODER | {"head_dim": 4}, _TEXT),
    "Mistral": ("CausalLM", _DECODER | {"sliding_window": 2}, _TEXT),
    "Mixtral": ("CausalLM", _DECODER | {"num_experts": 3}, _TEXT),
    "Bart": ("Seq2SeqLM", _ENCODER, _PAIRS),
    "T5": (None, _ENCODER, _PAIRS),
    "ViT": ("ImageClassifier", _PICTURE | {"hidden_dim": 8, "mlp_dim": 8}, floats(8, 8, 3)),
}
_NO_DROPOUT = {"Bert": {"dropout": 0.0}, "DebertaV3": {"dropout": 0.0}}


def _model(name):
    from keras_hub import models

    task, arguments, _ = _FAMILIES[name]
    backbone = getattr(models, f"{name}Backbone")(**arguments)
    if task is None:
        states = backbone.output["decoder_sequence_output"]
        return keras.Model(backbone.input, backbone.token_embedding(states, reverse=True))
    options = {"num_classes": 3, **_NO_DROPOUT.get(name, {})} if "Classifier" in task else {}
    return getattr(models, name + task)(backbone=backbone, preprocessor=None, **options)


def _data(name):
    task, _, x = _FAMILIES[name]
    if task and "Classifier" in task:
        return x, integers(3, seed=1)
    return x, integers(10, 5, seed=1), _MASK.astype("float32")


def _compile():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return {"loss": loss, "metrics": None, "weighted_metrics": ["sparse_categorical_accuracy"]}


CASES = [
    Case(
        name,
        model=functools.partial(_model, name),
        compile=_compile,
        data=functools.partial(_data, name),
        one_step=True,
        optimized=False,
        needs="keras_hub.models",
    )
    for name in _FAMILIES
]

FAMILY = Family(title="KerasHub families", public=lambda: {n: n for n in _FAMILIES}, cases=CASES)
