"""The script that `spawn` runs on every rank."""

import sys
import types
from pathlib import Path

from neurst_like.backends import registry
from neurst_like.launch.spawn.exchange import Exchange


def main(folder: str) -> None:
    backend, exchange = registry.get_backend(), Exchange(Path(folder))
    sys.modules["__main__"] = types.ModuleType("__main__")  # For the caller's definitions.
    with backend.scope():  # A model that is passed in must be on every device.
        function, args = exchange.read_call()
    backend.barrier()
    if backend.is_chief:  # Now, since a caller that is killed can't remove its data from the disk.
        exchange.remove_call()
    value = function(*args)
    if backend.is_chief:
        exchange.write_value(value)


if __name__ == "__main__":
    main(sys.argv[1])
