"""A folder that PEFT opens: LoRA's factors under `transformers`' names, and the base's name."""

import collections
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import safetensors.numpy

from neurst_like.errors import ConfigError
from neurst_like.step.transforms.lora import adaptable_layers, factor_matrices
from neurst_like.step.transforms.patterns import listed
from neurst_like.tasks.common import json_bytes
from neurst_like.tasks.pretrained.export.families import convertible_backbone
from neurst_like.tasks.pretrained.export.whole_model import CONFIG, EPSILON

_Factors = tuple[np.ndarray, np.ndarray]
"""`(inputs, rank)` and `(rank, outputs)`."""

_FUSED = ("query", "key", "value")  # GPT-2 has one matrix for the three, in this order.
# Within a block: `transformers`' module for each of KerasHub's layers.
_GPT2_MODULES = {
    **dict.fromkeys(_FUSED, "attn.c_attn"),
    "attention_output": "attn.c_proj",
    "feedforward_intermediate_dense": "mlp.c_fc",
    "feedforward_output_dense": "mlp.c_proj",
}
_MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    **dict.fromkeys(("feedforward_gate_dense", "ffw_gating"), "mlp.gate_proj"),
    **dict.fromkeys(("feedforward_intermediate_dense", "ffw_gating_2"), "mlp.up_proj"),
    **dict.fromkeys(("feedforward_output_dense", "ffw_linear"), "mlp.down_proj"),
}


def refuse(reason: str) -> NoReturn:
    raise ConfigError(f"Can't write a PEFT adapter: {reason}. Use --format=transformers.")


def write(
    model: keras.Model,
    base: str,
    revision: str | None,
    published: Mapping[str, bytes],
    folder: Path,
) -> None:
    """Writes the factors that `LoRA` gave `model`, whose other weights must be those of `base`.

    Args:
        base: What `from_pretrained` takes: a repository's name, or a folder.
        revision: The repository's commit.
        published: The base's own config and tokenizer files.
    """
    backbone = convertible_backbone(model, "peft")
    _require_only_factors_differ(backbone, base, published)
    is_gpt2 = type(backbone).__name__ == "GPT2Backbone"
    layers = [layer for layer in adaptable_layers(backbone) if layer.lora_enabled]
    modules = _by_module(layers, is_gpt2)
    # Some modules have several layers' or heads' factors. The others are filled up with zeros,
    # since servers that load adapters expect one rank.
    rank = max(len(b) for _, b in modules.values())
    arrays = {}
    for name, (a, b) in modules.items():
        spare = (0, rank - len(b))
        arrays[f"base_model.model.{name}.lora_A.weight"] = np.pad(a.T, [spare, (0, 0)]).copy("C")
        arrays[f"base_model.model.{name}.lora_B.weight"] = np.pad(b.T, [(0, 0), spare]).copy("C")
    alpha = layers[0].lora_alpha * rank / layers[0].lora_rank
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": _targets(list(modules), backbone.num_layers),
        "fan_in_fan_out": is_gpt2,
        "inference_mode": True,
    }
    files = {name: content for name, content in published.items() if name != CONFIG}
    files["adapter_config.json"] = json_bytes(config)
    files["adapter_model.safetensors"] = safetensors.numpy.save(arrays, {"format": "pt"})
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _require_only_factors_differ(
    backbone: keras.Model, base: str, published: Mapping[str, bytes]
) -> None:
    if CONFIG not in published:
        refuse(f"its base, {base}, is not in the format of transformers")
    if others := [w.path for w in backbone.trainable_weights if "/lora_kernel_" not in w.path]:
        refuse(f"beside the factors of dense layers, the run trained {listed(others)}")
    epsilon = json.loads(published[CONFIG]).get(EPSILON)
    if epsilon is not None and epsilon != backbone.layer_norm_epsilon:
        refuse(f"{EPSILON} is {epsilon} in {base}, and {backbone.layer_norm_epsilon} here")


def _by_module(layers: list[keras.Layer], is_gpt2: bool) -> dict[str, _Factors]:
    blocks, names = ("transformer.h", _GPT2_MODULES) if is_gpt2 else ("model.layers", _MODULES)
    parts = collections.defaultdict(list)
    for layer in layers:
        block = re.findall(r"(?:transformer_layer|decoder_block)_(\d+)/", layer.path)[0]
        a, b = factor_matrices(layer)
        if is_gpt2 and layer.name in _FUSED:
            b = np.hstack([b if name == layer.name else np.zeros_like(b) for name in _FUSED])
        parts[f"{blocks}.{block}.{names[layer.name]}"].append((a, b))
    return {
        name: (np.hstack([a for a, _ in pairs]), np.vstack([b for _, b in pairs]))
        for name, pairs in parts.items()
    }


def _targets(modules: list[str], blocks: int) -> list[str]:
    """PEFT matches the end of a module's name, so one that all blocks have is named once."""
    ends = {".".join(name.split(".")[-2:]) for name in modules}
    if len(modules) < len(ends) * blocks:
        return sorted(modules)
    # Only GPT-2's c_proj is in both attention and the feed-forward part.
    return sorted(end if end.endswith("c_proj") else end.partition(".")[2] for end in ends)
