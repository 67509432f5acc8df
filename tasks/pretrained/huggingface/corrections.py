"""The settings of a language model that KerasHub 0.32 passes over, when it loads or saves one."""

import functools
from collections.abc import Mapping
from typing import Any

_ONLY_VALUES = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}
# KerasHub gives these families plain RoPE, whatever their configs say.
_UNSCALED = ("mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "gemma")
_ROPE_OPTIONS = {
    "rope_frequency_adjustment_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_pretraining_sequence_length": "original_max_position_embeddings",
}


def backbone_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the backbone needs to compute what transformers does. It raises if nothing would do."""
    family, rope = config.get("model_type"), config.get("rope_parameters") or {}
    # Before transformers 5, it was called rope_scaling, and its kind at first `type`.
    rope = config.get("rope_scaling") or rope
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default" and (family in _UNSCALED or (family == "llama" and kind != "llama3")):
        raise ValueError(f"KerasHub's {family} can't have rope_type = {kind!r}.")
    if family != "llama":
        return {}
    for key, value in _ONLY_VALUES.items():
        if config.get(key, value) != value:
            raise ValueError(f"KerasHub's Llama can't have {key} = {config[key]!r}.")
    options = {"layer_norm_epsilon": config.get("rms_norm_eps", 1e-6)}
    if kind == "llama3":
        options |= {option: rope[key] for option, key in _ROPE_OPTIONS.items()}
    return options


@functools.cache
def save_tying(backbone: Any) -> None:
    """Adds `tie_word_embeddings` to the class's config. Without it, a tied model can't reopen."""
    own = backbone.get_config
    backbone.get_config = lambda self: own(self) | {"tie_word_embeddings": self.tie_word_embeddings}
