"""Horovod's collectives over Gloo or MPI. Its Keras wrappers are not used: they don't sync."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import horovod.tensorflow.mpi_ops as engine
import tensorflow as tf
from horovod.runner.common.util.hosts import SlotInfo
from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from neurst_like.api.backend import Backend
from neurst_like.api.engine import ENGINE_TIMEOUT_SECONDS
from neurst_like.backends import devices, firewall
from neurst_like.cluster import network
from neurst_like.cluster.launchers import pmi
from neurst_like.cluster.ports import wait_until_listening
from neurst_like.cluster.topology import Topology, split_address
from neurst_like.collectives.transport import Transport
from neurst_like.errors import ConfigError

_MOST_BYTES = (1 << 31) - 1  # Horovod counts a gather's elements in an int.
_LEAST_FOR_ALL_TO_ALL = 1 << 18
_PROCESS_SETS = "HOROVOD_DYNAMIC_PROCESS_SETS"


class _Native(Transport):
    backend: "Horovod"
    reduces_float16 = True

    def reduce(self, vector: tf.Tensor, op: str) -> tf.Tensor:
        name = f"reduce_{op}_{vector.dtype.name}"
        call = self.backend.named(engine._allreduce, name, op=getattr(engine, op.title()))
        return self.in_order(name, call, vector, static=False)

    def broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        root = self.backend.process_set.ranks[root]
        call = self.backend.named(engine.broadcast, f"broadcast_{root}", root_rank=root)
        return self.in_order(("broadcast", root), call, data, static=False)

    def all_gather(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        call = self.backend.named(engine.allgather, "all_gather")
        return tf.cond(
            _suits_engine(lengths),
            lambda: self.in_order("all_gather", call, data, static=False),
            lambda: Transport.all_gather(self, data, lengths),
        )

    def gather_counts(self, counts: tf.Tensor) -> tf.Tensor:
        """A gather takes half as many trips round Gloo's ring as a sum."""
        name, shape = f"counts_{counts.shape[0]}", [self.backend.size, counts.shape[0]]
        call = self.backend.named(engine.allgather, name)
        return tf.reshape(self.in_order(name, call, counts, static=True), shape)

    def reduce_scatter(self, vector: tf.Tensor) -> tf.Tensor:
        name = f"reduce_scatter_{vector.dtype.name}"
        if _LEAST_FOR_ALL_TO_ALL <= vector.shape[0] <= _MOST_BYTES and not engine.nccl_built():
            # On a CPU, Horovod's own reduce-scatter needs more memory, for scratch buffers.
            return self.in_order(f"dealt_{name}", self._all_to_all_and_add, vector, static=False)
        call = self.backend.named(engine._reducescatter, name, op=engine.Sum)
        return self.in_order(name, call, vector, static=False)

    def _all_to_all_and_add(self, vector: tf.Tensor) -> tf.Tensor:
        deal = self.backend.named(engine.alltoall, f"deal_{vector.dtype.name}")
        rank, size = self.backend.rank, self.backend.size
        if size > 2:
            return tf.add_n(tf.split(deal(vector), size))
        # With two ranks, only the peer's half is sent, which saves copying this rank's own.
        halves = tf.split(vector, 2)
        splits = tf.size(halves[0]) * tf.constant([rank, 1 - rank])
        return halves[rank] + deal(halves[1 - rank], splits)[0]

    def all_to_all(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        def call(data: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
            deal = self.backend.named(engine.alltoall, "all_to_all")
            return deal(data, tf.cast(splits, tf.int32))[0]

        splits = lengths[self.backend.rank]
        return tf.cond(
            _suits_engine(lengths),
            lambda: self.in_order("all_to_all", call, data, splits, static=False),
            lambda: Transport.all_to_all(self, data, lengths),
        )


def _suits_engine(lengths: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(lengths) <= _MOST_BYTES


class Horovod(Backend):
    transport_type = _Native
    engine = engine
    process_set = engine.global_process_set

    def __init__(self, topology: Topology) -> None:
        if topology.spans_hosts:
            devices.let_woken_threads_run()
        devices.use_one_device(topology)
        # For good, since Gloo opens more ports for each process set.
        libraries = Path(engine.__file__).parent.glob("mpi_lib*.so")
        firewall.guard(libraries, topology.host, topology.admitted)
        self._rendezvous_server = rendezvous(topology)
        self._process_sets: dict[tuple[int, ...], Any] = {}
        self._has_process_sets = os.environ.get(_PROCESS_SETS) == "1"
        # Our build can wake its loop when a tensor comes, so the loop need hardly ever poll.
        wakes = os.environ.setdefault("HOROVOD_WAKE_ON_WORK", "1") == "1"
        if wakes and not self._has_process_sets:
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "100")
        os.environ.setdefault("HOROVOD_SHARED_MEMORY", "1")
        engine.init()
        firewall.close_spare_sinks()  # Gloo closes each port once its one peer has connected.
        require_same_job(topology)
        super().__init__(topology)

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        name = f"sum_{vector.dtype.name}_{vector.shape[0]}"
        return self.named(engine._allreduce, name, op=engine.Sum)(vector)

    def named(self, op: Callable[..., Any], name: str, /, **options: Any) -> Callable[..., Any]:
        """Horovod pairs tensors by name, and by default takes the name from the graph."""
        return functools.partial(
            op, name=name, ignore_name_scope=True, process_set=self.process_set, **options
        )

    def _subgroup(self, ranks: Sequence[int]) -> Backend | None:
        if not self._has_process_sets:
            self._restart_with_process_sets()
        known = self._process_sets  # The engine refuses a second set of the same ranks.
        if tuple(ranks) not in known:
            known[tuple(ranks)] = engine.add_process_set(list(ranks))
        return self._among(ranks, process_set=known[tuple(ranks)])

    def _restart_with_process_sets(self) -> None:
        """They are off at first, since they slow every collective down.

        The engine's loop then has one more exchange in each cycle, and it has to poll: a set's
        tensor waits for the loops of all ranks, those outside the set too.
        """
        if engine.mpi_enabled():
            raise ConfigError(f"Under MPI, process sets need {_PROCESS_SETS}=1 from the start.")
        if self._rendezvous_server:
            # Forget the first start's addresses, or a fast rank would connect to a closed port.
            self._rendezvous_server.init(_slots(self.topology))
        self.barrier()
        engine.shutdown()
        os.environ.update({_PROCESS_SETS: "1", "HOROVOD_CYCLE_TIME": "1"})
        engine.init()
        self._has_process_sets = True

    def close(self) -> None:
        engine.shutdown()


class _RendezvousServer(RendezvousHTTPServer):
    """Horovod's own `RendezvousServer` listens on every interface, and answers anyone."""

    def __init__(self, topology: Topology, port: int) -> None:
        self._admitted = topology.admitted
        super().__init__((topology.host, port), RendezvousHandler, False)

    def server_activate(self) -> None:
        firewall.admit_only(self.fileno(), self._admitted)
        super().server_activate()


def rendezvous(topology: Topology) -> RendezvousHTTPServer | None:
    """Does for this process what `horovodrun` would. Rank 0 runs the server, and returns it."""
    os.environ["HOROVOD_STALL_CHECK_DISABLE"] = "1"
    devices.keep_nccl_to(topology.host)
    wanted = _wants_mpi(topology)
    if wanted and topology.restarts:  # MPI starts only once under one mpirun, so Gloo goes on.
        _finalize_for_predecessor()
    elif wanted:
        os.environ.update(HOROVOD_CONTROLLER="mpi", HOROVOD_CPU_OPERATIONS="mpi")
        return None
    slots = _slots(topology)
    host, port = split_address(topology.coordinator)
    os.environ.update(create_slot_env_vars(slots[topology.rank]))
    variables = create_run_env_vars(host, [network.interface_of(topology.host)], str(port))
    del variables[devices.NCCL_INTERFACE]  # The user's choice stands.
    os.environ.update(variables)
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(ENGINE_TIMEOUT_SECONDS)
    server = None
    if topology.rank == 0:
        server = _RendezvousServer(topology, port)
        server.init(slots)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    # Horovod gives up on a rendezvous that is not there within two seconds.
    wait_until_listening(topology.coordinator)
    return server


def require_same_job(topology: Topology) -> None:
    """Under another MPI's `mpirun`, each process becomes a job of one, without a word."""
    if (engine.rank(), engine.size()) != (topology.rank, topology.processes):
        raise ConfigError(
            f"This is rank {topology.rank} of {topology.processes}, but to Horovod it is rank "
            f"{engine.rank()} of {engine.size()}. Start it with the mpirun of the MPI that Horovod "
            "was built with, run `python -m neurst_like install horovod --mpi` again with this "
            "one, or set HOROVOD_CONTROLLER=gloo."
        )


def _finalize_for_predecessor() -> None:
    """Opens and closes a PMIx session, in place of the worker that died before this restart.

    Open MPI fails a job in which some rank never finalized, and it takes this as that rank's end.
    """
    if "PMIX_NAMESPACE" in os.environ:
        with contextlib.suppress(ConfigError):  # A failure spoils only mpirun's exit status.
            pmi.first_host()


def _wants_mpi(topology: Topology) -> bool:
    possible = topology.launcher == "mpi" and bool(engine.mpi_built())
    asked = os.environ.get("HOROVOD_CONTROLLER", "").lower()
    if asked == "mpi" and not possible:
        raise ConfigError(
            "HOROVOD_CONTROLLER=mpi needs mpirun, and `python -m neurst_like install horovod "
            "--mpi`. Unset it to use Gloo."
        )
    return possible and asked != "gloo"


def _slots(topology: Topology) -> list[SlotInfo]:
    hosts = topology.hosts
    local_ranks = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    return [
        SlotInfo(
            hostname=host,
            rank=rank,
            size=len(hosts),
            local_rank=local_rank,
            local_size=hosts.count(host),
            cross_rank=local_ranks[:rank].count(local_rank),
            cross_size=local_ranks.count(local_rank),
        )
        for rank, (host, local_rank) in enumerate(zip(hosts, local_ranks, strict=True))
    ]
