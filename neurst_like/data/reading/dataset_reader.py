"""Passes over a `tf.data.Dataset`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.collectives import shards
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import regrouped
from neurst_like.data.pipelines.copies import Passes, continuing, redrawing, with_own_cache_files
from neurst_like.data.pipelines.decoder import deferred
from neurst_like.data.pipelines.split import has_fixed_shapes
from neurst_like.data.reading.content import unordered_digest
from neurst_like.data.reading.dense import as_arrays, dense_dataset, has_ragged, require_rows
from neurst_like.data.reading.reader import Reader
from neurst_like.errors import ConfigError


class DatasetReader(Reader):
    """Reads a `tf.data.Dataset`, with its maps deferred where that gives the same examples.

    Args:
        dataset, model, wraps: The data, and as for `Reader`.
        batched: Whether its elements are batches.
        rows: The size of the batches to give, or None to give the dataset's own.
        class_weight: As for Keras's `fit`.
        global_seed: TensorFlow's, if we have set it. Each pass then makes draws of its own.
    """

    name = "dataset"

    def __init__(
        self,
        dataset: tf.data.Dataset,
        model: keras.Model,
        wraps: bool,
        batched: bool = True,
        rows: int | None = None,
        class_weight: Any = None,
        global_seed: int | None = None,
    ) -> None:
        super().__init__(model, wraps)
        if not batched and has_ragged(dataset.element_spec):  # Only a batch has ragged rows.
            dataset, batched = dataset.batch(rows), True
        self._given = self._dataset = dense_dataset(dataset, model)
        self._batched, self._rows = batched, rows
        self._weigh = None if class_weight is None else private.class_weigher(class_weight)
        self._global_seed = global_seed
        self._rank = 0
        self._decoder: Any = None
        self._of_pass: Passes | None = None
        count = int(dataset.cardinality())
        self.batches = count if count >= 0 and rows is None else None
        self._unbatched = self._given.unbatch() if batched and rows else self._given
        self.examples = (
            known if rows and (known := int(self._unbatched.cardinality())) >= 0 else None
        )
        self.is_endless = count == tf.data.INFINITE_CARDINALITY

    def join(self, backend: Backend, kind: CollectiveKind) -> None:
        self._rank = backend.topology.rank
        found = backend.peers.all_gather_object(tuple(private.shards_of(self._given)), kind)
        self.sharded = len(set(found)) == len(found)
        if private.reads_shared_job(self._given) and not self.sharded:
            raise ConfigError(
                f"The {self.name} reads a tf.data service's job that the ranks share, so each "
                "would get only some of the examples. Leave job_name out, or use a DataService."
            )
        if self.sharded:
            # The job's own copy, which no rank can move on by looking at the dataset. It is kept,
            # so that a second `fit` goes on to new orders.
            if "_job_copy" not in vars(self._given):
                self._given._job_copy = shards.in_one_order(self._given, backend.peers, kind)
            self._dataset = self._given._job_copy
        is_random = any("Random" in op or "PyFunc" in op for op in private.ops_in(self._given))
        self.has_random_length = is_random and "filter" in shards.stage_names(self._given)

    def check_shards(self, backend: Backend, kind: CollectiveKind) -> None:
        shards.require_one_order(self._given, backend.peers, kind)

    def description(self, first: Batch) -> str:
        return f"{self._unbatched.element_spec} x {int(self._unbatched.cardinality())}"

    def decoder_digest(self) -> str | None:
        return self._decoder and self._decoder.fingerprint()

    def content_digest(self) -> str | None:
        # A shard may be of arrays that only this process was given.
        return None if self.sharded else unordered_digest(private.source_tensors(self._given))

    def _open(self, seed: int) -> Passes:
        found = deferred(self._dataset, self._batched, seed, only_if_needed=self.uses_all)
        dataset, self._decoder, self.note = found
        self.defers = self._decoder is not None
        moves_seeds = any("Assign" in op or "Rng" in op for op in private.ops_in(dataset))
        reshuffles = {"shuffle", "repeat"} <= shards.stage_names(self._given)
        self.carries_state = moves_seeds or reshuffles
        dataset = with_own_cache_files(dataset, self._rank, self.sharded)
        if self._weigh and not self._decoder:
            dataset = dataset.map(self._weigh)
        # tf.data can't put examples of two lengths in a batch. `regrouped` keeps them apart.
        if self._rows and (not self._batched or has_fixed_shapes(dataset.element_spec, 1)):
            dataset = (dataset.unbatch() if self._batched else dataset).batch(self._rows)
        if self._global_seed is None:
            return lambda _: dataset
        self.follows_seed = True
        if passes := redrawing(dataset, self._global_seed):
            return passes
        self.carries_state = True
        return continuing(dataset, seed)

    def _read(self, seed: int) -> Iterator[Batch]:
        self._of_pass = self._of_pass or self._open(seed)
        with self._naming_errors():
            # Made now, though the pass may never be read: that moves the dataset's shuffles on.
            batches = self._arrays(iter(self._of_pass(seed)))
        return regrouped(batches, self._rows) if self._rows else batches

    def _arrays(self, iterator: Any) -> Iterator[Batch]:
        gives_only_tensors = isinstance(iterator, tf.data.Iterator) and all(
            isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(iterator.element_spec)
        )
        with self._naming_errors():
            if not gives_only_tensors:  # Elements may hold a None, or come from `continuing`.
                yield from map(as_arrays, iterator)
                return
            count = len(tf.nest.flatten(iterator.element_spec))
            places = tf.nest.pack_sequence_as(iterator.element_spec, list(range(count)))
            order, structure = optree.tree_flatten(keras.tree.lists_to_tuples(places))
            for tensors in private.flat_elements(iterator):
                arrays = [np.asarray(tensors[place]) for place in order]
                require_rows([array.shape for array in arrays])
                yield structure.unflatten(arrays)

    def _decode(self, rows: Batch) -> Batch:
        if not self._decoder:
            return rows
        with self._naming_errors():
            batch = self._decoder(rows)
            if self._weigh:
                x, *labels = batch
                _, *labels = self._weigh(None, *optree.tree_map(tf.constant, labels))
                batch = (x, *optree.tree_map(np.asarray, labels))
        return batch

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (
            tf.errors.InvalidArgumentError,
            tf.errors.DataLossError,
            tf.errors.NotFoundError,
        ) as error:
            hint = " Pad its examples to one shape." if "Cannot batch" in error.message else ""
            raise ConfigError(f"The {self.name} can't be read: {error.message}{hint}") from error
