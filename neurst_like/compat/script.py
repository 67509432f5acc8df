"""The worker's side of `run`: a script, run as `python` would run it."""

import functools
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, TextIO

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.collectives.replicated import watch
from neurst_like.compat import imports, stock_fit, tf_distribute
from neurst_like.compat.horovod import drift, elastic
from neurst_like.compat.keras2 import versions
from neurst_like.errors import ConfigError, TrainingError, error_of
from neurst_like.training.recovery import signals

_TAIL_CHARACTERS = 2000


def run(
    backend: Backend,
    observer: Observer,
    path: str,
    arguments: list[str],
    terminal: bool,
    commits: str | None,
    is_module: bool = False,
) -> None:
    """Runs the script at `path`, or with `is_module` the module of that name, as `python -m` does.

    Args:
        terminal: Whether the user's stdout is a terminal, which progress bars ask.
        commits: A folder that outlasts a restart, for the commits of `hvd.elastic`.
    """
    if commits and backend.is_chief:
        Path(commits).mkdir(0o700, parents=True, exist_ok=True)
        elastic.keep_commits_in(Path(commits))
    shown = observer if backend.is_chief else None
    sys.stdout = _Output("stdout", shown, terminal)
    sys.stderr = errors = _Output("stderr", shown, terminal)
    sys.argv = [path, *arguments]
    sys.path[0] = os.getcwd() if is_module else str(Path(path).resolve().parent)
    imports.install(backend)
    tf_distribute.install(backend)
    if backend.topology.processes > 1:
        stock_fit.intercept()
    signals.report_to(observer)
    _warn_of_thread_settings()
    try:
        if is_module:
            _run_module(path)
        else:
            runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            status = (request.code % 256 or 1) if isinstance(request.code, int) else 1
            last_words = errors.tail if isinstance(request.code, int) else str(request.code)
            message = f"rank {backend.rank} exited with status {status}.\n{last_words}"
            raise error_of(status, message.strip()) from None
    except Exception as error:
        # From a graph, a failed roll call or comparison comes wrapped in TensorFlow's error.
        fault = backend.peers.fault
        if fault and ("out of step" in str(error) or str(fault) in str(error)):
            raise fault from error
        if not isinstance(error, TrainingError):
            versions.suggest_tf_keras(error)
            imports.explain_absence(error)
        raise error.with_traceback(_from_script(error.__traceback__))  # noqa: B904
    finally:
        private.restore_eager_execution()  # Leaving the job takes collectives.
        drift.warn_of_traced_steps()
        sys.stderr = sys.__stderr__  # The launcher reports a failure, so its trace is for the log.
    backend.peers.leave()
    watch.require_last_updates_equal(backend.peers)


def _warn_of_thread_settings() -> None:
    """The engine has started TensorFlow, which would then raise at a script's choice of threads."""

    def lenient(setter: Callable[[int], None], num_threads: int) -> None:
        try:
            setter(num_threads)
        except RuntimeError:
            problem = f"{setter.__name__} has no effect under `run`. Use --threads_per_op."
            warnings.warn(problem, stacklevel=2)

    for name in ("set_inter_op_parallelism_threads", "set_intra_op_parallelism_threads"):
        own = getattr(tf.config.threading, name)
        setattr(tf.config.threading, name, functools.partial(lenient, own))


def _run_module(name: str) -> None:
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        if _from_script(error.__traceback__) is None:
            raise ConfigError(f"Can't run the module '{name}': {error}.") from None
        raise


class _Output:
    """A standard stream that goes to the rank's log, and from the chief to the user as well.

    Attributes:
        tail: The end of what was written and not shown, to quote if the script exits with an error.
    """

    def __init__(self, stream: str, observer: Observer | None, terminal: bool) -> None:
        self.tail = ""
        self._stream = stream
        self._log: TextIO = getattr(sys, f"__{stream}__")
        self._observer = observer
        self._terminal = terminal
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        written = self._log.write(text)
        # A forked helper, such as a data loader's, must not write to the launcher's socket.
        if self._observer and os.getpid() == self._pid:
            self._observer.emit("output", stream=self._stream, text=text)
        else:
            self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
        return written

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        return self._terminal and self._observer is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)


def _from_script(trace: TracebackType | None) -> TracebackType | None:
    """Drops our frames and runpy's."""
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace
