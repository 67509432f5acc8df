"""Brings the checkpoints of earlier releases up to today's format, as they are read.

Nothing on disk changes: a run's next checkpoint is simply of the present format. A fact that an
older checkpoint lacks stays absent, and so is not compared. The launcher imports this module, so
it needs no TensorFlow.

- Format 1 has one file of raw arrays, named by position.
- Formats 1 and 2 use the phrases of a refusal as the keys of their facts.
- Release 0.1 gave each head of attention a LoRA factor of its own, in adapters too.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from neurst_like.checkpoints.arrays import RAW_FILE

_SOLE_OPTIMIZER = "optimizer"
# The first pattern that fits a key of formats 1 and 2 gives its present form. None drops it.
_KEYS = {
    r"seed|update_cycle": r"\g<0>",
    r"micro.batch.size": "micro_batch_size",
    r"value of sparse_updates .*": "sparse_updates",
    r"alpha of LoRA": "lora_alpha",
    r"model's number of (weights|layers)": r"model/\1",
    r"shape of the model's weight (\d+)": r"model/weights/\1/shape",
    r"type of the model's layer (\d+)": r"model/layers/\1/type",
    r"(.+) of the model's layer (\d+) \(.*\)": r"model/layers/\2/config/\1",
    r"use of a dynamic loss scale": f"optimizers/{_SOLE_OPTIMIZER}/loss_scale",
    r"use of a dynamic loss scale by the (.+)": r"optimizers/\1/loss_scale",
    r"size of the .+ state .*": None,
}


def data_key(words: str) -> str:
    """The key of a fact of the data, such as `data/number_of_examples`."""
    return "data/" + re.sub(r"\W+", "_", words)


def upgraded(content: dict[str, Any], version: int) -> dict[str, Any]:
    """A manifest's content, with the files and the facts that today's would have."""
    if version < 2:
        content = _from_format_1(content)
    if version < 3 and "identity" in content["facts"]:
        content = content | {"facts": _with_present_keys(content["facts"])}
    return content


@dataclasses.dataclass(frozen=True)
class ArrayNames:
    """Today's names for the arrays of format 1, such as `model/3`, and its weights' Keras paths."""

    renames: dict[str, str]
    paths: dict[str, str]


def format_1_names(paths: Mapping[str, str], model: Any, trained: Collection[str]) -> ArrayNames:
    """Names arrays after the Keras `paths` that the manifest records for them.

    Args:
        model: The Keras model, whose kinds of layer show which names Keras made up.
        trained: The weights that are trained now. Format 1 doesn't say which of two weights with
            one path was.
    """
    from neurst_like.checkpoints import names  # It imports Keras.

    weights = {key: path for key, path in paths.items() if key.startswith(names.MODEL)}
    slots = {key: path.rpartition("/")[2] for key, path in paths.items() if key not in weights}
    weight_names = names.of_weights(list(weights.values()), model)
    candidates = sorted(
        zip(weights.values(), weight_names, strict=True), key=lambda pair: pair[1] not in trained
    )
    new_names = [
        *(names.MODEL + name for name in weight_names),
        *names.of_slots(_SOLE_OPTIMIZER, list(slots.values()), candidates),
    ]
    renames = dict(zip([*weights, *slots], new_names, strict=True))
    return ArrayNames(renames, {renames[key]: path for key, path in weights.items()})


def keep_per_head_factors(model: Any, stored: Collection[tuple[str, tuple[int, ...]]]) -> bool:
    """Gives `model` LoRA factors for each head where the `stored` paths and shapes have them.

    Two matrices of the same rank can't hold their product, so such a run goes on in that form.
    Returns whether any layer has changed.
    """
    from neurst_like import private  # It imports Keras.

    def unnumbered(path: str) -> str:
        return re.sub(r"_\d+/", "/", "/".join(path.split("/")[-2:]))

    known = {(unnumbered(path), shape) for path, shape in stored}
    changed = False
    for layer in filter(private.has_matrix_factors, private.all_layers(model)):
        per_head = (*private.kernel_shape(layer)[:-1], layer.lora_rank)
        if (unnumbered(layer.lora_kernel_a.path), per_head) in known:
            private.use_per_head_factors(layer)
            changed = True
    return changed


def nadam_product(beta_1: float, steps: int) -> float:
    """Nadam's running product of its momentum schedule, which format 1 lacks under a loss scale."""
    return math.prod(beta_1 * (1 - 0.5 * 0.96**step) for step in range(1, steps + 1))


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    facts = content["facts"] | {"trained": {}}  # Not recorded. The optimizer's slots show it.
    if "learning_rate" in facts:
        facts["learning_rate"] = {_SOLE_OPTIMIZER: facts["learning_rate"]}
    files = [{"name": RAW_FILE, "sha256": content["arrays_sha256"]}]
    return content | {"files": files, "facts": facts}


def _with_present_keys(facts: dict[str, Any]) -> dict[str, Any]:
    identity = {"sparse_updates": False}  # It held before it was recorded.
    for phrase, value in facts["identity"].items():
        if key := _present_key(phrase, facts["learning_rate"]):
            identity[key] = value
    arithmetic = {re.sub("[- ]", "_", key): value for key, value in facts["arithmetic"].items()}
    if "class_weight" in arithmetic:
        identity["loss/class_weight"] = arithmetic.pop("class_weight")
    return facts | {"identity": identity, "arithmetic": arithmetic, "settings": {}}


def _present_key(phrase: str, optimizers: Collection[str]) -> str | None:
    if phrase in optimizers:
        return f"optimizers/{phrase}/type"
    for pattern, key in _KEYS.items():
        if match := re.fullmatch(pattern, phrase):
            return key and match.expand(key)
    return data_key(phrase)
