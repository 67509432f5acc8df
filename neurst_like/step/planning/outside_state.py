"""Refuses a step that changes any state but the model's weights.

An op is run once for each micro-batch and pass, and on each replica apart. So such state would
follow how the batch is cut, and no checkpoint would hold it.
"""

from typing import Any

import keras

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.user_lines import line_of_op
from neurst_like.step.planning.capture import stray

# How the types of the ops begin.
_ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove")
_QUEUE_MOVES = ("QueueEnqueue", "QueueDequeue")
_ITERATOR_READS = ("IteratorGetNext",)


def refuse_changes(function: Any, model: keras.Model) -> None:
    """`function` is the traced step."""
    kinds = xla.op_types(function)
    for kind in sorted(kinds):
        if kind.startswith(_ASSIGNS):
            raise stray(None, line_of_op(function.graph, kind))
        if kind.startswith(_ITERATOR_READS) and "MakeIterator" not in kinds:
            what, mend = "an iterator", "Zip its dataset with the training data."
        elif kind.startswith(_QUEUE_MOVES):
            what, mend = "a queue", "Keep its content in a weight that is not trainable."
        elif kind.startswith(_TABLE_WRITES) and not _has_tokenizer_cache(model):
            what, mend = "a hash table", "Keep its content in a weight that is not trainable."
        else:
            continue
        raise ConfigError(
            f"The step changes the state of {what}{line_of_op(function.graph, kind)}, which would "
            f"be neither kept equal on the replicas nor saved. {mend}"
        )


def _has_tokenizer_cache(model: keras.Model) -> bool:
    """KerasHub's byte-pair tokenizers keep their merges in a table, which changes no result."""
    caches = (getattr(layer, "cache", None) for layer in private.all_layers(model))
    return any(type(cache).__name__ == "BytePairTokenizerCache" for cache in caches)
