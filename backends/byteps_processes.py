"""BytePS's scheduler and servers, and the variables by which its processes find each other."""

import socket
import sys

from neurst_like.cluster.topology import Topology, split_address
from neurst_like.contracts.engine import Service


def services(topology: Topology) -> list[Service]:
    """One server on each host, and the scheduler on the chief's."""
    roles = ["scheduler", "server"] if topology.rank == 0 else ["server"]
    command = [sys.executable, "-m", "byteps_host"]
    return [Service(f"BytePS {role}", command, environment(topology, role)) for role in roles]


def environment(topology: Topology, role: str) -> dict[str, str]:
    host, port = split_address(topology.coordinator)
    hosts = {split_address(address)[0] for address in topology.addresses}
    return {
        "DMLC_ROLE": role,
        "DMLC_PS_ROOT_URI": socket.gethostbyname(host),
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_WORKER": str(topology.processes),
        "DMLC_NUM_SERVER": str(len(hosts)),
        "DMLC_NODE_HOST": socket.gethostbyname(topology.host),
        "DMLC_WORKER_ID": str(topology.rank),
    }
