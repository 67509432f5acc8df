"""A folder that `transformers` opens: the weights with any LoRA merged, and the tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path

import keras

from neurst_like.extras import require
from neurst_like.run_folder.weights import lora_merged
from neurst_like.tasks.common import json_bytes
from neurst_like.tasks.pretrained.export.families import convertible_backbone

CONFIG = "config.json"
EPSILON = "rms_norm_eps"


def write(model: keras.Model, published: Mapping[str, bytes], folder: Path) -> None:
    """`published` are the base's own config and tokenizer files, if it came in that format.

    They are preferred, since KerasHub keeps only a part of either, and no chat template.
    """
    backbone = convertible_backbone(model, "transformers")
    if CONFIG in published:
        model.preprocessor = None  # So that KerasHub writes no tokenizer beside the base's.
    with lora_merged(backbone):  # Some of KerasHub's converters ignore the factors.
        model.export_to_transformers(str(folder))
    if (tokenizer := folder / "tokenizer.json").exists():
        _add_start_mark(tokenizer, model.preprocessor.tokenizer)
    converted = json.loads((folder / CONFIG).read_bytes())
    if head_size := getattr(backbone, "head_dim", None):
        converted["head_dim"] = head_size  # For Mistral, KerasHub guesses it.
    config = converted | json.loads(published.get(CONFIG, b"{}"))
    if EPSILON in converted:  # Release 0.1 trained Llama with KerasHub's default.
        config[EPSILON] = converted[EPSILON]
    # `from_pretrained` loads in this type, and the base's 16 bits would round the training away.
    config["dtype"] = config["torch_dtype"] = backbone.variable_dtype
    for name, content in {**published, CONFIG: json_bytes(config)}.items():
        (folder / name).write_bytes(content)
    # safetensors lets only the owner read it.
    (folder / "model.safetensors").chmod((folder / CONFIG).stat().st_mode)


def _add_start_mark(path: Path, layer: keras.Layer) -> None:
    """The file that KerasHub writes for Llama would not begin a text as training did."""
    tokenizers = require("tokenizers", "pretrained")
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        [layer.start_token, "$A"], special_tokens=[(layer.start_token, layer.start_token_id)]
    )
    tokenizer.save(str(path))
