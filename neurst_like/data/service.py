"""Training input from a tf.data service, where each rank takes whichever examples come next."""

import dataclasses
import itertools
import queue
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.cluster.topology import split_address
from neurst_like.data.batches import REHEARSED_ROWS, FixedBatches, concatenate, rows_of, take
from neurst_like.data.cut import Cut
from neurst_like.data.reading.stream import window_rows
from neurst_like.errors import ConfigError, Crash, require_positive

_SERVICE = tf.data.experimental.service


@dataclasses.dataclass
class DataService:
    """Training data that the workers of a tf.data service prepare.

    Attributes:
        dataset: The pipeline. It runs on the service, so it can't call Python.
        address: The dispatcher's `host:port`.
        timeout: Seconds to wait for the dispatcher, and then for the first examples.
    """

    dataset: tf.data.Dataset
    address: str
    timeout: float = 120.0

    def __post_init__(self) -> None:
        if not isinstance(self.dataset, tf.data.Dataset):
            kind = type(self.dataset).__name__
            raise ConfigError(f"DataService.dataset must be a tf.data.Dataset, not {kind}.")
        self.address = str(self.address).removeprefix("grpc://")
        split_address(self.address)
        require_positive(False, **{"DataService.timeout": self.timeout or 0})


class ServiceStream:
    """One job on the service for all the ranks. Its workers share each epoch out as they go."""

    def __init__(self, service: DataService, examples: tf.data.Dataset) -> None:
        self._service = service
        self._examples = examples

    def batches(self, cut: Cut, seed: int, backend: Backend) -> FixedBatches:
        """A collective: the training steps that it gives."""
        # A new name at each start: a job that the service has seen would not begin afresh.
        name = backend.peers.broadcast_object(uuid.uuid4().hex)
        first = self.sample(REHEARSED_ROWS)
        window = window_rows(first)
        endless = self._examples.shuffle(window, int(name[:7], 16)).repeat()
        job = self._served(endless.batch(max(cut.sizes)), name)
        return _ServiceBatches(self, job, cut, first)

    def read_pass(self, rows: int) -> Iterator[Batch]:
        return self._served(self._examples.batch(rows), None)

    def sample(self, rows: int) -> Batch:
        for batch in self.read_pass(rows):
            return batch
        raise ConfigError("The train dataset has no examples.")

    def length(self) -> int:
        if (known := int(self._examples.cardinality())) < 0:
            raise ConfigError(
                "The length of the DataService's dataset is unknown, so it has no epochs. Use "
                "Trainer.train_steps, or tf.data.experimental.assert_cardinality."
            )
        return known

    def fingerprint(self) -> str:
        return f"{self._examples.element_spec} x {int(self._examples.cardinality())}"

    def _served(self, dataset: tf.data.Dataset, job: str | None) -> Iterator[Batch]:
        """Adds timeouts. TensorFlow waits an hour for a dispatcher, and for ever for a worker."""
        address, timeout = self._service.address, self._service.timeout
        _await_dispatcher(address, timeout)
        arrays = self._arrays(dataset, job)
        first: queue.SimpleQueue[list[Batch] | Exception] = queue.SimpleQueue()

        def fetch() -> None:
            try:
                first.put(list(itertools.islice(arrays, 1)))
            except Exception as error:
                first.put(error)

        threading.Thread(target=fetch, name="data service", daemon=True).start()
        try:
            found = first.get(timeout=timeout)
        except queue.Empty:
            raise Crash(
                f"The tf.data service at {address} gave no example in {timeout:g} s. Check that "
                "it has workers that this host can reach, or raise DataService.timeout."
            ) from None
        if isinstance(found, Exception):
            raise found
        return itertools.chain(found, arrays)

    def _arrays(self, dataset: tf.data.Dataset, job: str | None) -> Iterator[Batch]:
        address = self._service.address
        reader = _SERVICE.distribute(_SERVICE.ShardingPolicy.DYNAMIC, f"grpc://{address}", job)
        try:
            for batch in dataset.apply(reader):
                yield optree.tree_map(lambda tensor: tensor.numpy(), batch)
        except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError) as error:
            raise Crash(f"The tf.data service at {address} was lost: {error.message}") from error
        except tf.errors.OpError as error:
            raise ConfigError(
                f"The tf.data service at {address} can't run the dataset: {error.message}\n"
                "Its workers must reach the same files, and can't call Python functions."
            ) from error


class _ServiceBatches(FixedBatches):
    def __init__(self, stream: ServiceStream, job: Iterator[Batch], cut: Cut, first: Batch) -> None:
        super().__init__(cut)
        self._first = first
        self._stream = stream
        self._job = job
        self._sizes = cut.sizes
        self._held: Any = next(job)
        self._sample = take(self._held, np.arange(cut.sizes[0]))

    def __len__(self) -> int:
        return self._stream.length()

    def sample(self) -> Batch:
        return self._sample

    def first_examples(self) -> Batch:
        return self._first

    def identity(self) -> dict[str, str | int]:
        return {"data service's dataset": self._stream.fingerprint()}

    def read(self, step: int, indices: Sequence[int]) -> list[Batch]:
        return [self._next(self._sizes[index]) for index in indices]

    def _next(self, rows: int) -> Batch:
        while rows_of(self._held) < rows:
            if (more := next(self._job, None)) is None:
                raise Crash("The tf.data service ended this run's job.")
            self._held = concatenate([self._held, more])
        batch, self._held = take(self._held, slice(rows)), take(self._held, slice(rows, None))
        return batch


def _await_dispatcher(address: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection(split_address(address), timeout).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"No tf.data dispatcher answered at {address} in {timeout:g} s ({error}). "
                    "Start one, or mend DataService.address."
                ) from None
            time.sleep(0.2)
