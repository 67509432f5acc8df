"""A worker process: starts the engine, calls the job's target, and reports to the launcher."""

import contextlib
import faulthandler
import functools
import os
import pkgutil
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from neurst_like.backends import driver, registry
from neurst_like.cluster import secret
from neurst_like.errors import EXIT_FAILED, TrainingError
from neurst_like.launch.local import debugger, fork_server, placement
from neurst_like.launch.local.observer import ChiefStdout, WorkerObserver
from neurst_like.launch.supervisor import LAUNCHED_AT
from neurst_like.redaction import redact_stream, remember


def main(request: dict[str, Any], descriptor: int, *terminal: int) -> NoReturn:
    """`request` is what `Worker`, in local/processes.py, made of the `Job`."""
    remember([secret.from_variable()])  # A script may print its environment.
    for stream in (sys.stdout, sys.stderr):
        redact_stream(stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # Sent on a stall, to put every stack in the log.
    if request["cpus"]:
        placement.pin_to(request["cpus"])
        placement.keep_freed_memory()
    observer = WorkerObserver(descriptor)
    debugger.install(terminal, observer, functools.partial(_fail, observer))
    try:
        with contextlib.suppress(OSError):
            print(f"Process {os.getpid()} started at {time.strftime('%F %T')}.")
        # Starts the engine that --backend named. That must precede the user's code, whose first op
        # would start TensorFlow without our settings.
        backend = registry.get_backend()
        observer.collective_counter = backend.collective_counter
        observer.handle_signals()
        if launched_at := os.environ.pop(LAUNCHED_AT, None):
            _note_chiefs_launcher(float(launched_at), observer)
        if warning := driver.unusable_gpu_warning():
            observer.warn(warning)
        if backend.is_chief:
            sys.stdout = ChiefStdout(sys.stdout, observer)
        # The job's own work. For the `train` command, that is `train` in config/targets.py.
        result = pkgutil.resolve_name(request["target"])(backend, observer, **request["arguments"])
        observer.send("done", result=result)
        backend.barrier()  # A rank that left first would look to the others like a crash.
        observer.collective_counter = lambda: 0
        backend.close()
    except BaseException as error:
        _fail(observer, error)
    sys.exit(0)


def _note_chiefs_launcher(launched_at: float, observer: WorkerObserver) -> None:
    # Not at the top: these import TensorFlow, which `fork_server.serve` must be the first to do.
    from neurst_like.training.progress.goodput import Goodput
    from neurst_like.training.recovery.rescue import Rescue

    Goodput.launched_at = launched_at
    Rescue.current = Rescue(observer.report_rescue)
    observer.rescue = Rescue.current.request


def _fail(observer: WorkerObserver, error: BaseException) -> NoReturn:
    expected = isinstance(error, TrainingError)
    observer.send(
        "failed",
        time=time.monotonic(),
        expected=expected,
        from_engine=type(error).__module__.startswith(("tensorflow.", "horovod.")),
        exit_status=getattr(error, "exit_status", EXIT_FAILED),
        message=str(error) if expected else _described(error),
    )
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(EXIT_FAILED)  # An orderly exit would wait for peers that are waiting for us.


def _described(error: BaseException) -> str:
    headline = traceback.format_exception_only(error)[0].strip().splitlines()[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error)).rstrip()}"


if __name__ == "__main__":
    # This process is the fork server. `serve` returns only in the workers that it forks.
    request, descriptors = fork_server.serve(int(sys.argv[1]))
    main(request, *descriptors)
