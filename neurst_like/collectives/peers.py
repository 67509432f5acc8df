"""Checks, before a collective, that every process has come to the same one.

No engine can be trusted to notice when they haven't: it waits for ever, or sums unrelated
tensors. So each collective starts with a roll call, a gather whose shape is always the same and
which therefore always completes. It has room for a few values, so that a small tensor or object
needs no second trip.
"""

import enum
import functools
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives import plain
from neurst_like.collectives.transport import BYTE, Transport, from_bytes, padded, to_bytes
from neurst_like.errors import ConfigError, TrainingError

_ENTRY = tf.TensorSpec([3], tf.int64)
_MOST_RANKS_NAMED = 4
_PAYLOAD_WORDS = 1024  # The int64s that a roll call carries, for all ranks together.


class CollectiveKind(enum.Enum):
    """What a process has come to do, in the words of the error."""

    ALL_REDUCE = "in an all-reduce"
    BROADCAST = "in a broadcast"
    ALL_GATHER = "in an all-gather"
    REDUCE_SCATTER = "in a reduce-scatter"
    ALL_TO_ALL = "in an all-to-all"
    EXCHANGE = "exchanging objects"
    BARRIER = "at a barrier"
    METRICS = "averaging an epoch's metrics"
    FIT = "in fit()"
    EVALUATE = "in evaluate()"
    JOIN = "in join(), which stands in only for all-reduces"
    END = "at the end of the script"
    LOOKUP = "reading a table that shard_embeddings has split"
    ASSIGN = "assigning to a table that shard_embeddings has split"


KINDS = list(CollectiveKind)
_LOOKUP = KINDS.index(CollectiveKind.LOOKUP)


class Peers:
    """The roll call before each collective, and the exchange of bytes and objects.

    Attributes:
        fault: The error of a failed roll call. From a graph it comes out wrapped in TensorFlow's.
        leaving: Whether this process has finished, and only waits for the others to.
        answer_lookup: Given the number that another process announced, joins it in its read.
    """

    def __init__(self, transport: Transport) -> None:
        self.fault: TrainingError | None = None
        self.leaving = False
        self.answer_lookup: Callable[[int], None] | None = None
        self._transport = transport
        self._rank = transport.backend.topology.rank
        self._processes = transport.backend.topology.processes

    def require_rank_order(self) -> None:
        """A collective: raises unless the engine's gathers come in order of rank.

        Sums don't show an engine that numbers the ranks in its own way, and whatever is sharded
        would be scrambled in silence.
        """
        if self._processes == 1:
            return
        mine, ranks = tf.constant([self._rank], tf.int64), list(range(self._processes))
        lengths = tf.constant(tf.int64.size, tf.int64, [self._processes])
        gathered = from_bytes(self._transport.all_gather(to_bytes(mine), lengths), tf.int64)
        if (order := gathered.numpy().tolist()) != ranks:
            raise TrainingError(
                f"The {self._transport.backend.name} backend gathers from its ranks in the order "
                f"{order}, which would scramble the results. Use another backend, and report this "
                "with the versions that `python -m neurst_like doctor` shows."
            )

    def agree(self, kind: CollectiveKind, tensors: Sequence[tf.Tensor], detail: str = "") -> None:
        """Raises on every rank, unless all came for `kind` with these dtypes and shapes."""
        if self._processes > 1:
            signature = [(tensor.dtype.name, str(tensor.shape)) for tensor in tensors]
            unknown = [tf.shape(t, tf.int64) for t in tensors if not t.shape.is_fully_defined()]
            self._roll_call(kind, f"{detail} {signature}", unknown, 0)

    def count_rows(self, kind: CollectiveKind, tensor: tf.Tensor) -> tf.Tensor:
        """Like `agree`, but the first axis may differ. Returns its length on each replica."""
        shape = tf.shape(tensor, tf.int64)
        if self._processes == 1:
            return self._transport.gather_counts(shape[:1])[:, 0]
        return self._roll_call(kind, tensor.dtype.name, [shape[1:]], shape[0])

    def exchange(
        self, payload: bytes, kind: CollectiveKind = CollectiveKind.EXCHANGE, detail: str = ""
    ) -> list[bytes]:
        """Every process's `payload`, in order of rank. In a graph it runs once, while tracing."""
        if self._processes == 1:
            return [payload]
        with tf.init_scope():
            data = tf.constant(np.frombuffer(payload, np.int8))
            lengths, payloads = self._call_eagerly(_entry(kind, detail, [], len(payload)), data)
            if lengths.max() <= payload_bytes(self._transport):
                return [row[:n].tobytes() for row, n in zip(payloads, lengths, strict=True)]
            data = self._transport.all_gather(data, tf.constant(lengths)).numpy()
        return [part.tobytes() for part in np.split(data, np.cumsum(lengths)[:-1])]

    def barrier(self, kind: CollectiveKind = CollectiveKind.BARRIER) -> None:
        """Returns once every process has come here. In a graph it runs once, while tracing."""
        self.exchange(b"", kind)

    def all_gather_object(
        self,
        value: Any,
        kind: CollectiveKind = CollectiveKind.EXCHANGE,
        dumps: Callable[[Any], bytes] | None = None,
    ) -> list[Any]:
        """Every process's `value`, in order of rank. This process's entry is `value` itself.

        Args:
            dumps: What pickles a user's object. Without it the value must be plain, as `plain`
                defines that, and nothing is unpickled.
        """
        if self._processes == 1:
            return [value]
        write, read = _codec(dumps)
        payloads = enumerate(self.exchange(write(value), kind, f"from all by {read.__module__}"))
        return [value if rank == self._rank else read(part) for rank, part in payloads]

    def broadcast_object(
        self,
        value: Any,
        root: int = 0,
        kind: CollectiveKind = CollectiveKind.EXCHANGE,
        dumps: Callable[[Any], bytes] | None = None,
    ) -> Any:
        """The `value` of the process `root`. `dumps` is as in `all_gather_object`."""
        if root not in range(self._processes):
            raise ConfigError(f"The root must be from 0 to {self._processes - 1}, not {root!r}.")
        write, read = _codec(dumps)
        payload = write(value) if self._rank == root and self._processes > 1 else b""
        payloads = self.exchange(payload, kind, f"from {root} by {read.__module__}")
        return value if self._rank == root else read(payloads[root])

    def leave(self) -> None:
        """Waits until every process has finished, however long the chief's last work takes."""
        self.leaving = True
        try:
            self.barrier(CollectiveKind.END)
        finally:
            self.leaving = False

    def announce_lookup(self, number: int) -> list[Any]:
        """In a graph: ops that call the others, from any roll call, to a read of sharded tables."""
        if self._processes == 1:
            return []
        rows, _ = call_roll(self._transport, tf.constant([_LOOKUP, number, 0], tf.int64))
        agreed = tf.reduce_all((rows[:, 0] != _LOOKUP) | (rows[:, 1] == number))
        with tf.device("CPU:0"):
            return [tf.debugging.Assert(agreed, ["Ranks read the tables of two models at once."])]

    def _roll_call(
        self, kind: CollectiveKind, detail: str, shapes: list[tf.Tensor], number: int | tf.Tensor
    ) -> tf.Tensor:
        """Returns every process's `number`, if all gave the same other arguments."""
        mine = _entry(kind, detail, shapes, number)
        if tf.executing_eagerly():
            return tf.constant(self._call_eagerly(mine, tf.zeros([0], BYTE))[0])
        # One function holds the gather and the check, so that the next collective waits for both.
        return self._transport.traced("roll call", self._compare, _ENTRY)(mine)

    def _compare(self, mine: tf.Tensor) -> tf.Tensor:
        def refuse() -> tf.Tensor:
            with tf.device("CPU:0"):
                return tf.numpy_function(self._refuse, [rows], tf.int64)

        rows, _ = call_roll(self._transport, mine)
        numbers = tf.cond(tf.reduce_all(rows[:, :2] == mine[:2]), lambda: rows[:, 2], refuse)
        return tf.ensure_shape(numbers, [self._processes])

    def _call_eagerly(self, mine: tf.Tensor, payload: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Returns every process's number and payload.

        If a peer is reading a sharded table instead, this serves that read and then tries again.
        """
        call = functools.partial(call_roll, self._transport)
        roll = self._transport.traced("eager roll call", call, _ENTRY, tf.TensorSpec([None], BYTE))
        while True:
            rows, payloads = (t.numpy() for t in private.call_flat(roll, [mine, payload]))
            asks = rows[:, 0] == _LOOKUP
            if not (self.answer_lookup and asks.any()):
                break
            self.answer_lookup(int(rows[asks.argmax(), 1]))
        if (rows[:, :2] != rows[0, :2]).any():
            self._refuse(rows)
        return rows[:, 2], payloads

    def _refuse(self, rows: np.ndarray) -> np.ndarray:
        self.fault = TrainingError(described(rows))
        raise self.fault


def _codec(
    dumps: Callable[[Any], bytes] | None,
) -> tuple[Callable[[Any], bytes], Callable[[bytes], Any]]:
    """How to write and read a value. The receiver's own call decides, and never the message."""
    return (dumps, pickle.loads) if dumps else (plain.dumps, plain.loads)


def _entry(
    kind: CollectiveKind, detail: str, shapes: list[tf.Tensor], number: int | tf.Tensor
) -> tf.Tensor:
    """A process's row of a roll call: its index in `KINDS`, a checksum and a number."""
    refuse_xla()
    checksum = zlib.crc32(detail.encode())
    if shapes:
        checksum += checksum_of_sizes(tf.concat(shapes, 0))
    return tf.convert_to_tensor([KINDS.index(kind), checksum, number], tf.int64)


def payload_bytes(transport: Transport) -> int:
    """How much each rank can send with a roll call."""
    return _PAYLOAD_WORDS // transport.backend.size * 8


def call_roll(
    transport: Transport, numbers: tf.Tensor, payload: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Every rank's three `numbers`, and its `payload` of bytes padded with zeros, as a row each.

    A payload that is longer than `payload_bytes` is left out.
    """
    room, size = payload_bytes(transport), transport.backend.size
    if payload is None:
        words = tf.zeros([room // 8], tf.int64)
    else:
        length = tf.size(payload, tf.int64)
        sent = payload[: length * tf.cast(length <= room, tf.int64)]
        whole = padded(sent, tf.constant(room, tf.int64))
        words = tf.ensure_shape(from_bytes(whole, tf.int64), [room // 8])
    rows = transport.gather_counts(tf.concat([numbers, words], 0))
    return rows[:, :3], tf.reshape(to_bytes(rows[:, 3:]), [size, room])


def refuse_xla() -> None:
    if private.tracing_for_xla():
        raise ConfigError(
            "XLA can't compile a collective. Set jit_compile=False on the model or the "
            "tf.function that holds it; functions that it calls may still use XLA."
        )


def checksum_of_sizes(sizes: tf.Tensor) -> tf.Tensor:
    places = tf.range(1, tf.size(sizes, tf.int64) + 1)
    return tf.reduce_sum((sizes + 1) * (places * places * 1_000_003 + 1))


def described(rows: np.ndarray) -> str:
    """Words a failed roll call, given each rank's `_entry`."""
    kinds = [KINDS[index] for index in rows[:, 0]]
    if len(set(kinds)) == 1:
        return (
            f"The ranks are out of step: all are {kinds[0].value}, but not the same one. "
            "Every rank must make the same calls in the same order, with equal shapes, dtypes, "
            "names and root."
        )
    places = []
    for kind in dict.fromkeys(kinds):
        ranks = [str(rank) for rank, other in enumerate(kinds) if other is kind]
        named = ", ".join(ranks[:_MOST_RANKS_NAMED]) + (
            ", ..." if len(ranks) > _MOST_RANKS_NAMED else ""
        )
        who = f"ranks {named} are" if len(ranks) > 1 else f"rank {named} is"
        places.append(f"{who} {kind.value}")
    return (
        f"The ranks are out of step: {', while '.join(places)}. One of them ran out of data, "
        "stopped early or made a collective call alone. Give all the same number of steps (see "
        "steps_per_epoch), and base any early stop on a value that they share."
    )
