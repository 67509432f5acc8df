"""The caller's side of `spawn`."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from neurst_like import extras
from neurst_like.backends import registry
from neurst_like.cluster.topology import Topology
from neurst_like.console import Console, show, shows_bars
from neurst_like.errors import ConfigError, Crash, TrainingError, require_positive
from neurst_like.launch.job import STALL_TIMEOUT, Job, require_room
from neurst_like.launch.signals import StopRequests
from neurst_like.launch.supervisor import launch

Value = TypeVar("Value")


def spawn(
    function: Callable[..., Value],
    /,
    *args: Any,
    backend: str = registry.REFERENCE,
    replicas: int = 1,
    threads_per_op: int | None = None,
    stall_timeout: float = STALL_TIMEOUT,
) -> Value:
    """Calls `function(*args)` in each process of a new job, and returns the chief's value.

    The function may be from a notebook's cell, and this process may have used TensorFlow. Each
    keyword is the flag of that name. docs/notebooks.md says what is copied to and from the job.

    Raises:
        TrainingError: If a worker fails. The message has its traceback.
        KeyboardInterrupt: After Ctrl-C, once training that has somewhere to save has saved.
    """
    if not callable(function):
        raise ConfigError(
            f"spawn takes a function, not a {type(function).__name__}. Write spawn(train, x, y), "
            "not spawn(train(x, y))."
        )
    require_positive(True, replicas=replicas or 0, threads_per_op=threads_per_op)
    require_positive(False, stall_timeout=stall_timeout or 0)
    registry.usable(backend, replicas)
    require_room(replicas, hosts=1)
    if (own := Topology.from_environment(os.environ)) and own.processes > 1:
        raise ConfigError(
            f"Each of this job's {own.processes} processes would spawn a job of its own. Call the "
            "function directly, or run the script with plain `python`."
        )
    extras.require("cloudpickle", "spawn")
    folder = Path(tempfile.mkdtemp(prefix="neurst-like-spawn-"))  # Mode 0700.
    job = Job(
        backend,
        int(replicas),
        "neurst_like.compat.script:run",
        folder,
        arguments={
            "path": "neurst_like.launch.spawn.worker",
            "is_module": True,
            "arguments": [str(folder)],
            "terminal": shows_bars(),
            "commits": None,
        },
        threads_per_op=threads_per_op and int(threads_per_op),
        stall_timeout=stall_timeout,
    )
    stops, failure = StopRequests(), None
    try:
        value = _call(function, args, job, stops)
    except TrainingError as error:
        failure = error.with_traceback(None)  # The launcher's frames would only hide the worker's.
    if stops.own:  # The launcher has held a signal back. Now it does what it always does.
        if failure:
            show(str(failure), sys.stderr)
        signal.raise_signal(stops.own[0][0])
    if failure:
        raise failure
    return value


def _call(function: Callable[..., Any], args: tuple, job: Job, stops: StopRequests) -> Any:
    """Removes the job's folder, unless that shows why it crashed or holds a model that is lost."""
    from neurst_like.launch.spawn.exchange import Exchange  # It imports TensorFlow.

    exchange = Exchange(job.log_dir)
    with contextlib.ExitStack() as removal:
        removal.callback(shutil.rmtree, job.log_dir, ignore_errors=True)
        try:
            exchange.write_call(function, args)
            with contextlib.closing(Console()) as console:
                launch(job, console, stops)
            return exchange.read_value()
        except TrainingError as error:
            if saved := exchange.saved_models():
                kept = f"`load_weights` can read what was trained from {', '.join(saved)}."
            elif isinstance(error, Crash):
                kept = f"Each rank's output is in {job.log_dir}."
            else:
                raise
            removal.pop_all()
            exchange.remove_call()
            error.args = (f"{error}\n\n{kept}",)
            raise
