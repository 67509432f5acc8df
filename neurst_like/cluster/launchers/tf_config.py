"""Reads `TF_CONFIG`, with which TFJob, Vertex AI and Ray Train describe a cluster."""

import json
import re
import signal
from collections.abc import Mapping

from neurst_like.cluster.launchers.membership import Membership
from neurst_like.cluster.topology import split_address
from neurst_like.errors import EXIT_STOPPED, ConfigError

_FORM = '{"cluster": {"worker": ["host:port", ...]}, "task": {"type": "worker", "index": 0}}'


def read(environment: Mapping[str, str]) -> Membership | None:
    """The chief comes first if there is one. Vertex AI's name for it used to be `master`."""
    if "TF_CONFIG" not in environment:
        return None
    try:
        config = json.loads(environment["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        members = [
            (role, index, address)
            for role in ("chief", "master", "worker")
            for index, address in enumerate(cluster.get(role, []))
        ]
        for _, _, address in members:
            split_address(address)
        me = (task["type"], int(task["index"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ConfigError(
            f"TF_CONFIG is malformed: {cause}. Unset it, or give it the form {_FORM}."
        ) from None
    places = [member[:2] for member in members]
    if me not in places:
        raise ConfigError(
            f"TF_CONFIG makes this process {me[0]} {me[1]}, which is not the chief or one of the "
            "workers that it lists. No other role is used."
        )
    addresses = tuple(member[2] for member in members)
    host, port = split_address(addresses[0])
    return Membership(
        "tf_config",
        f"TF_CONFIG makes this {me[0]} {me[1]}",
        places.index(me),
        len(places),
        coordinator=host,
        port=port,
        job=",".join(addresses),
        names=addresses,
    )


def exit_status(environment: Mapping[str, str], status: int) -> int:
    """`status`, except that a TFJob's pod that has saved and stopped exits as if by SIGTERM.

    With `restartPolicy: ExitCode`, the operator starts a pod again only after a status of 128 or
    more. A TFJob is known by its addresses, which are Kubernetes services.
    """
    is_tfjob = re.search(r"-\d+\.[\w-]+\.svc[.:]", environment.get("TF_CONFIG", ""))
    return 128 + signal.SIGTERM if is_tfjob and status == EXIT_STOPPED else status
