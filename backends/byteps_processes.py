"""BytePS's scheduler and servers, and the variables by which its processes find each other."""

import os
import socket
import sys

from neurst_like.api.engine import Service
from neurst_like.cluster.topology import Topology, split_address

# Stops glibc from returning a server's freed buffers, or each push would fault in new pages.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def services(topology: Topology) -> list[Service]:
    """The scheduler on the chief's host, and a server on each unless the cluster has its own."""
    roles = ["scheduler"] * (topology.rank == 0) + ["server"] * (not topology.servers)
    return [_service(topology, role, topology.host) for role in roles]


def server(topology: Topology, host: str) -> Service:
    return _service(topology, "server", host)


def environment(topology: Topology, role: str, host: str) -> dict[str, str]:
    scheduler, port = split_address(topology.coordinator)
    servers = len(topology.servers or set(topology.hosts))
    # Small pieces, dealt to the servers in turn, keep every link busy in both directions. With
    # BytePS's own 4 MB pieces and hashed keys, a bucket goes to one server, and then comes back.
    # A sum's last piece has the link to itself. With one server, larger pieces save its CPU time.
    piece = (512 if servers == 1 else 128) << 10
    defaults = {"BYTEPS_PARTITION_BYTES": str(piece), "BYTEPS_KEY_HASH_FN": "naive"}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        "DMLC_ROLE": role,
        "DMLC_PS_ROOT_URI": socket.gethostbyname(scheduler),
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_WORKER": str(topology.processes),
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_NODE_HOST": socket.gethostbyname(host),
        "DMLC_WORKER_ID": str(topology.rank),
    }


def _service(topology: Topology, role: str, host: str) -> Service:
    command = [sys.executable, "-m", "neurst_like.backends.byteps_service", *topology.admitted]
    return Service(f"BytePS {role}", command, _KEEP_MEMORY | environment(topology, role, host))
