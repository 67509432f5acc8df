"""Reads `TF_CONFIG`, with which TFJob, Vertex AI and Ray Train describe a cluster."""

import json
from collections.abc import Mapping

from neurst_like.cluster.membership import Membership
from neurst_like.cluster.topology import split_address
from neurst_like.errors import ConfigError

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
