"""A worker's life: start the engine, call the job's target, tell the launcher how it went."""

import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import sys
import time
import traceback

from neurst_like.backends import registry
from neurst_like.errors import EXIT_FAILED, TrainingError
from neurst_like.launch.link import Echo, Link


def main(target: str, arguments: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The launcher asks where a stalled rank is.
    link = Link()
    try:
        import neurst_like.contracts.backend  # noqa: F401  Slow, and no peer is waited for.

        link.crossings = lambda: -1
        # Before any of the user's code, which may run an op and so start TensorFlow without us.
        backend = registry.get_backend()
        link.crossings = backend.crossings
        link.take_signals()
        if backend.is_chief:
            sys.stdout = Echo(sys.stdout, link)
        result = pkgutil.resolve_name(target)(backend, link, **json.loads(arguments))
        link.send("done", result=result)
        backend.exchange(b"")  # A rank that left first would look to the others like a crash.
        backend.close()
    except BaseException as error:
        _fail(link, error)


def _fail(link: Link, error: BaseException) -> None:
    foreseen = isinstance(error, TrainingError)
    link.send(
        "failed",
        time=time.monotonic(),
        foreseen=foreseen,
        exit_status=getattr(error, "exit_status", EXIT_FAILED),
        message=str(error) if foreseen else _described(error),
    )
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(EXIT_FAILED)  # An orderly exit would wait for peers that are waiting for us.


def _described(error: BaseException) -> str:
    headline = traceback.format_exception_only(error)[0].strip().splitlines()[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error)).rstrip()}"


if __name__ == "__main__":
    main(*sys.argv[1:])
