"""BytePS for tensors in host memory. TensorFlow is imported only by a worker's calls."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

__all__ = ["init", "push_pull", "rank", "serve", "shutdown", "size"]

_FOLDER = Path(__file__).parent
_JOB = ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER")
_REQUIRED = {
    "scheduler": _JOB,
    # Without DMLC_NODE_HOST, ps-lite would listen on an interface of its own choice.
    "server": (*_JOB, "DMLC_NODE_HOST"),
    "worker": (*_JOB, "DMLC_NODE_HOST", "DMLC_WORKER_ID"),
}
_FIXED = {
    # Each worker is a BytePS machine of its own, and even a lone one goes through the server.
    "BYTEPS_LOCAL_RANK": "0",
    "BYTEPS_LOCAL_SIZE": "1",
    "BYTEPS_FORCE_DISTRIBUTED": "1",
    # In these modes a pull does not wait for the whole sum.
    "BYTEPS_ENABLE_ASYNC": "0",
    "BYTEPS_SERVER_ENGINE_BLOCKING": "0",
    # These would leave socket files, or listen on every interface.
    "DMLC_LOCAL": "0",
    "DMLC_USE_KUBERNETES": "0",
}

_place: tuple[int, int] | None = None  # Rank and size, from init() on.
_running = False


def init() -> None:
    """Joins the job, and returns once the scheduler, the servers and every worker have."""
    global _place, _running
    if _running:
        return
    if _place is not None:
        raise RuntimeError("BytePS cannot start again in a process that has shut it down.")
    _prepare_environment("worker")
    place = int(os.environ["DMLC_WORKER_ID"]), int(os.environ["DMLC_NUM_WORKER"])
    if place[0] >= place[1]:
        raise ValueError(f"DMLC_WORKER_ID must be below DMLC_NUM_WORKER, not {place[0]}.")
    _worker().byteps_host_init()  # ctypes releases the GIL.
    _place, _running = place, True


def shutdown() -> None:
    """Leaves the job. It waits for every other worker's call, so skip it after a failure."""
    global _running
    if _running:
        _running = False
        _worker().byteps_host_shutdown()


def rank() -> int:
    return _joined()[0]


def size() -> int:
    return _joined()[1]


def push_pull(tensor: Any) -> Any:
    """Returns the sum over all workers of a float32, float64, int32 or int64 tensor.

    Every worker must make the same calls, with the same dtypes and sizes, one at a time and in
    the same order.
    """
    return _ops().byteps_host_push_pull(tensor)


def serve() -> None:
    """Runs the scheduler or a server, as DMLC_ROLE says, until the workers have shut down."""
    role = os.environ.get("DMLC_ROLE")
    if role not in ("scheduler", "server"):
        raise ValueError(f"DMLC_ROLE must be 'scheduler' or 'server', not {role!r}.")
    _prepare_environment(role)
    ctypes.CDLL(str(_FOLDER / "libserver.so")).byteps_server()


def _joined() -> tuple[int, int]:
    if _place is None:
        raise RuntimeError("Call byteps_host.init() first.")
    return _place


def _prepare_environment(role: str) -> None:
    """Refuses the settings on which BytePS would abort, hang or give wrong sums."""
    for name in _REQUIRED[role]:
        value = os.environ.get(name)
        if not value:
            raise ValueError(f"A BytePS {role} needs the environment variable {name}.")
        least = 0 if name == "DMLC_WORKER_ID" else 1
        if not name.endswith(("URI", "HOST")) and not (value.isdecimal() and int(value) >= least):
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
    for name, value in {**_FIXED, "DMLC_ROLE": role}.items():
        if os.environ.setdefault(name, value) != value:
            raise ValueError(f"This BytePS {role} needs {name} to be {value} or unset.")


@functools.cache
def _ops() -> Any:
    import tensorflow as tf

    return tf.load_op_library(str(_FOLDER / "libworker.so"))


@functools.cache
def _worker() -> ctypes.CDLL:
    _ops()  # TensorFlow sees the op only if it is the first to load the library.
    return ctypes.CDLL(str(_FOLDER / "libworker.so"))
