"""Which models can go to Hugging Face's formats."""

import keras

from neurst_like import private
from neurst_like.errors import ConfigError

# Those whose conversion by KerasHub gives the same logits in `transformers`.
_FAMILIES = {
    "GPT2Backbone": "GPT-2",
    "Llama3Backbone": "Llama",
    "MistralBackbone": "Mistral",
    "QwenBackbone": "Qwen2",
    "GemmaBackbone": "Gemma 2B",
    "Gemma3Backbone": "Gemma 3",
}


def convertible_backbone(model: keras.Model, format: str) -> keras.Model:
    """The backbone of `model`, if that is a language model which KerasHub can convert."""
    backbone = getattr(model, "backbone", None)
    if not (type(backbone).__name__ in _FAMILIES and hasattr(model, "export_to_transformers")):
        what = f"model is a {type(model).__name__}"
    elif getattr(backbone, "vision_encoder", None) is not None:
        what = "model also takes images"
    elif type(backbone).__name__ == "GemmaBackbone" and not _is_like_gemma_2b(backbone):
        what = "model is another Gemma"
    elif any(layer.quantization_mode for layer in private.all_layers(backbone)):
        what = "model is quantised"
    else:
        return backbone
    raise ConfigError(
        f"--format={format} takes a KerasHub language model of one of the families "
        f"{', '.join(_FAMILIES.values())}, and this run's {what}. Use --format=saved_model."
    )


def _is_like_gemma_2b(backbone: keras.Model) -> bool:
    """KerasHub's converter drops Gemma 2's further norms, and all keys' heads but the first."""
    is_square = backbone.num_query_heads * backbone.head_dim == backbone.hidden_dim
    return is_square and backbone.num_key_value_heads == 1 and not backbone.use_post_attention_norm
