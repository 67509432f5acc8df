"""The script that `run` starts on each of an executor's workers. It calls what the driver sends."""

import json
import os
import sys

from neurst_like.backends import registry
from neurst_like.launch.listener import connect

VARIABLE = "NEURST_LIKE_EXECUTOR"
"""The driver's host, port and key. Not an argument, which other users of the node could read."""

_CONNECT_SECONDS = 60.0


def main(script_folder: str) -> None:
    from ray import cloudpickle

    # Where the functions' own modules are.
    sys.path[:1] = [os.path.abspath(script_folder), os.getcwd()]
    host, port, key = json.loads(os.environ.pop(VARIABLE))
    channel = connect(host, port, key, _CONNECT_SECONDS)
    channel.send("hello", rank=registry.get_backend().topology.rank)
    executable = None
    while (message := channel.wait())["event"] != "exit":
        result = cloudpickle.loads(message["payload"])(executable)
        if message["event"] == "start":
            executable, result = result, None
        channel.send("result", cloudpickle.dumps(result))
        channel.drain()


if __name__ == "__main__":
    main(sys.argv[1])
