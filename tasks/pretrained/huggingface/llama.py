"""The settings of a Llama model that KerasHub 0.32 passes over, when it loads or saves one."""

import functools
from collections.abc import Mapping
from typing import Any

_ONLY_VALUES = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}
_ROPE_OPTIONS = {
    "rope_frequency_adjustment_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_pretraining_sequence_length": "original_max_position_embeddings",
}


def backbone_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the backbone needs to compute what transformers does. Nothing for another family."""
    if config.get("model_type") != "llama":
        return {}
    for key, value in _ONLY_VALUES.items():
        if config.get(key, value) != value:
            raise ValueError(f"KerasHub's Llama can't have {key} = {config[key]!r}.")
    options = {"layer_norm_epsilon": config.get("rms_norm_eps", 1e-6)}
    rope = config.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", "default")) == "llama3":
        options |= {option: rope[key] for option, key in _ROPE_OPTIONS.items()}
    elif kind != "default":
        raise ValueError(f"KerasHub's Llama can't have rope_type = {kind!r}.")
    return options


@functools.cache
def save_tying(backbone: Any) -> None:
    """Adds `tie_word_embeddings` to the class's config. Without it, a tied model can't reopen."""
    own = backbone.get_config
    backbone.get_config = lambda self: own(self) | {"tie_word_embeddings": self.tie_word_embeddings}
