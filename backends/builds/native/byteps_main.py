"""`python -m byteps_host` runs the scheduler or a server."""

import signal
import sys

import byteps_host

if __name__ == "__main__":
    # Python's own handler cannot run while the library blocks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        byteps_host.serve()
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
