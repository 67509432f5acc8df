"""`python -m neurst_like`, which is installed as the `neurst-like` command too."""

import os
import sys
from typing import NoReturn


def run() -> NoReturn:
    """The installed command. Only `-m` looks in the working directory first, as the workers do."""
    os.execv(sys.executable, [sys.executable, "-m", "neurst_like", *sys.argv[1:]])


if __name__ == "__main__":
    if os.path.isfile("config.gin") and sys.path[0] == os.getcwd():
        del sys.path[0]  # This may be someone else's run, whose modules must not stand in for ours.
    from neurst_like.cli.main import main

    sys.exit(main(sys.argv[1:]))
