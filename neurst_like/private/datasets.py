"""Private names of tf.data and Keras's data adapters."""

import contextlib
import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.trainers import data_adapters
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gen_dataset_ops

from neurst_like.private import shuffling
from neurst_like.private.dataset_graphs import constant_input, graph_of, pipeline_of


def shards_of(dataset: tf.data.Dataset) -> list[tuple[int, int]]:
    """The arguments of each `shard` call that went into `dataset`."""
    parts = [part for part in pipeline_of(dataset) if hasattr(part, "_num_shards")]
    return [(int(part._num_shards), int(part._index)) for part in reversed(parts)]


def marked_as_shard(dataset: tf.data.Dataset, count: int, index: int) -> tf.data.Dataset:
    """All of `dataset`, which `shards_of` then takes for the result of `shard(count, index)`."""
    marked = dataset_ops.UnaryUnchangedStructureDataset(dataset, dataset._variant_tensor)
    marked._num_shards, marked._index = count, index
    return marked


def cache_files(dataset: tf.data.Dataset) -> list[str]:
    """The file name that each `cache` of the pipeline was given, where it has one."""
    caches = [part for part in pipeline_of(dataset) if stage_of(part).name == "cache"]
    return [name for cache in caches if (name := cache._filename.numpy().decode())]


def reads_shared_job(dataset: tf.data.Dataset) -> bool:
    """Whether it reads a named job of a tf.data service, whose readers each get a part."""
    names = [getattr(part, "_job_name", "") for part in pipeline_of(dataset)]
    return any(tf.strings.length(name) for name in names)


def may_reorder(dataset: tf.data.Dataset) -> bool:
    """Whether tf.data has been allowed to give whichever element is ready first."""
    flags = [getattr(part, "_deterministic", None) for part in pipeline_of(dataset)]
    return "false" in flags or dataset.options().deterministic is False


class Stage(NamedTuple):
    """The last call that went into a dataset.

    Attributes:
        name: That of the method, such as "map" or "padded_batch".
        inputs: The datasets that it reads.
        function: What it was given to call, as traced: flat tensors in and out.
        parallel: Whether it was given `num_parallel_calls`.
        apply: Makes the same call on another dataset. Only calls that never look inside an
            element have it. For a shuffle, see `shuffled_like`.
    """

    name: str
    inputs: list[tf.data.Dataset]
    function: Any
    parallel: bool
    apply: Callable[[tf.data.Dataset], tf.data.Dataset] | None


def stage_of(dataset: Any) -> Stage:
    words = re.findall("[A-Z][a-z]+", type(dataset).__name__)
    name = "_".join(word.lower() for word in words if word not in ("Parallel", "Dataset"))
    functions = [wrapper.function for wrapper in dataset._functions()]
    function = next((f for f in functions if hasattr(f, "graph")), None)
    calls: dict[str, Callable[[Any], Any]] = {
        "batch": lambda other: other.batch(dataset._batch_size, dataset._drop_remainder),
        "options": lambda other: other.with_options(dataset._options_attr),
        "prefetch": lambda other: other.prefetch(dataset._buffer_size),
        "repeat": lambda other: other.repeat(dataset._count),
        "shard": lambda other: other.shard(dataset._num_shards, dataset._index),
        "skip": lambda other: other.skip(dataset._count),
        "take": lambda other: other.take(dataset._count),
    }
    return Stage(name, dataset._inputs(), function, "Parallel" in words, calls.get(name))


def allows_any_order(dataset: Any) -> bool:
    """Whether it is a shuffle that has no seed, and draws a new order for each pass."""
    reshuffles = getattr(dataset, "_reshuffle_each_iteration", False)
    return bool(reshuffles and not (dataset._seed or dataset._seed2))


def shuffled_like(shuffle: Any, other: Any, seed: int) -> tf.data.Dataset | None:
    """`other` in the orders that `shuffle` gives its own input, or None if that can't be done.

    A shuffle's order follows the number of passes that anyone has made over it. So the copy
    shares the original's seed generator, and the two stay in step whoever iterates them.

    If the shuffle `allows_any_order`, the copy takes `seed` instead, so that the ranks agree and a
    run can be repeated.
    """
    seeds = (shuffle._seed, shuffle._seed2)
    generator = tf.raw_ops.DummySeedGenerator()
    if allows_any_order(shuffle):
        seeds = (seed, 1)
    elif shuffle._reshuffle_each_iteration or not any(seeds):
        generator = _seed_generator(shuffle)
    if generator is None:
        return None
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=other._variant_tensor,
        buffer_size=shuffle._buffer_size,
        seed=seeds[0],
        seed2=seeds[1],
        seed_generator=generator,
        reshuffle_each_iteration=shuffle._reshuffle_each_iteration,
        **other._flat_structure,
    )
    return dataset_ops.UnaryUnchangedStructureDataset(other, variant)


def mapped_like(mapped: Any, other: Any) -> tf.data.Dataset:
    """`other`, under the traced function of the map that made `mapped`."""
    function = mapped._map_func.function
    arguments = {
        "input_dataset": other._variant_tensor,
        "other_arguments": function.captured_inputs,
        "f": function,
        "preserve_cardinality": True,
        **mapped._flat_structure,
    }
    copied = copy.copy(mapped)
    copied._input_dataset = other
    if (calls := getattr(mapped, "_num_parallel_calls", None)) is None:
        variant = tf.raw_ops.MapDataset(**arguments)
    else:
        variant = tf.raw_ops.ParallelMapDatasetV2(num_parallel_calls=calls, **arguments)
    copied._variant_tensor_attr = variant
    return copied


def _seed_generator(shuffle: Any) -> tf.Tensor | None:
    """Only the serialized pipeline shows the handle. That copies its arrays, so it is done once."""
    if not hasattr(shuffle, "_found_generator"):
        shuffle._found_generator = None
        if (graph := graph_of(shuffle)) is not None:
            (result,) = next(node for node in graph.node if node.op == "_Retval").input
            node = next(node for node in graph.node if node.name == result)
            shuffle._found_generator = constant_input(graph, node, 4)
    return shuffle._found_generator


def flat_elements(iterator: Any) -> Iterator[list[tf.Tensor]]:
    """The tensors of each element. To nest them takes tf.data longer than to make a small batch."""
    types, shapes = iterator._flat_output_types, iterator._flat_output_shapes
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield gen_dataset_ops.iterator_get_next(iterator._iterator_resource, types, shapes)


def arrays_behind(slices: Any) -> Any:
    """The nested arrays of `from_tensor_slices`. On a CPU they are not copied."""
    return tf.nest.pack_sequence_as(slices.element_spec, [t._numpy() for t in slices._tensors])


def is_stateful(op_type: str) -> bool:
    return bool(op_def_registry.get(op_type).is_stateful)


def class_weigher(class_weight: Any) -> Callable[..., Any]:
    """The map with which Keras gives a dataset's batches their `class_weight`."""
    return data_adapters.tf_dataset_adapter.make_class_weight_map_fn(class_weight)


def data_adapter(x: Any, **arguments: Any) -> Any:
    """Keras's reader for whatever `fit` takes.

    It has `num_batches`, `get_numpy_iterator`, `on_epoch_begin` and `on_epoch_end`.
    """
    adapter = data_adapters.get_data_adapter(x, **arguments)
    shuffling.shuffle_by_epoch(adapter)
    return adapter


def yields_batches(x: Any) -> bool:
    """Whether `x` is one of the pipelines that Keras's `fit` takes, as opposed to arrays."""
    return bool(
        isinstance(x, keras.utils.PyDataset | tf.data.Dataset)
        or inspect.isgenerator(x)
        or data_adapters.is_torch_dataloader(x)
        or data_adapters.is_grain_dataset(x)
    )


def batch_count(adapter: Any, x: Any) -> int | None:
    """The batches in a pass, if that is known. Keras doesn't ask a Grain dataset."""
    if data_adapters.is_grain_dataset(x) and hasattr(x, "__len__"):
        return None if len(x) == sys.maxsize else len(x)
    return adapter.num_batches


def given_batches(adapter: Any) -> Iterator[Any]:
    """A pass. A `PyDataset`'s or a generator's batches are not yet converted, or padded."""
    if isinstance(adapter, data_adapters.PyDatasetAdapter):
        return iter(adapter._get_iterator())
    if isinstance(adapter, data_adapters.GeneratorDataAdapter):
        return iter(adapter.generator())
    return iter(adapter.get_numpy_iterator())


def as_numpy(batches: Iterable[Any]) -> Iterator[Any]:
    """Keras's conversion of other libraries' tensors, which pads ragged ones."""
    return data_adapters.data_adapter_utils.get_numpy_iterator(batches)


def seed_next_pass(adapter: Any, seed: int) -> None:
    """Fixes the order in which `adapter` shuffles arrays, or a `PyDataset`'s batches."""
    adapter._epoch = seed
