"""Reads the variables of the engines' own launchers. Any backend can run under either."""

from collections.abc import Mapping

from neurst_like.cluster.launchers import detection
from neurst_like.cluster.launchers.membership import (
    SCHEDULER,
    SERVER,
    WORKER,
    Membership,
    Variables,
)
from neurst_like.cluster.topology import LOOPBACK

_PORTS = 1 << 16


def horovodrun(environment: Mapping[str, str]) -> Membership | None:
    """`horovodrun --gloo`. With MPI it is a wrapper of `mpirun`, and sets none of these."""
    variables = Variables(environment, "HOROVOD_RANK", "HOROVOD_SIZE")
    if not variables:
        return None
    if environment.get("HOROVOD_ELASTIC", "0") != "0":
        raise variables.error("horovodrun's elastic mode is not supported: give it a fixed -np")
    size = variables.number("HOROVOD_SIZE", least=1)
    rank = variables.number("HOROVOD_RANK", below=size)
    host = variables.text("HOROVOD_GLOO_RENDEZVOUS_ADDR")
    port = variables.number("HOROVOD_GLOO_RENDEZVOUS_PORT", least=1, below=_PORTS)
    return Membership(
        "horovodrun",
        variables.evidence,
        rank,
        size,
        per_rank=True,
        coordinator=LOOPBACK if environment.get("HOROVOD_LOCAL_SIZE") == str(size) else "",
        directory=f"http://{host}:{port}",
        interface=environment.get("HOROVOD_GLOO_IFACE", ""),
    )


def dmlc(environment: Mapping[str, str]) -> Membership | None:
    """BytePS's roles. They know only the scheduler's address, so they look the chief up there."""
    variables = Variables(
        environment, "DMLC_ROLE", "DMLC_WORKER_ID", "DMLC_NUM_WORKER", "DMLC_PS_ROOT_URI"
    )
    if not variables:
        return None
    role = variables.text("DMLC_ROLE")
    if role not in (WORKER, SERVER, SCHEDULER):
        raise variables.error("DMLC_ROLE must be worker, server or scheduler")
    if environment.get("BYTEPS_LOCAL_SIZE", "1") != "1":
        raise variables.error("BYTEPS_LOCAL_SIZE is not 1: leave out bpslaunch, and set --replicas")
    workers = variables.number("DMLC_NUM_WORKER", least=1)
    index = variables.number("DMLC_WORKER_ID", below=workers) if role == WORKER else 0
    servers = variables.number("DMLC_NUM_SERVER", least=int(role == SERVER))
    host = variables.text("DMLC_PS_ROOT_URI")
    port = variables.number("DMLC_PS_ROOT_PORT", least=1, below=_PORTS)
    return Membership(
        "dmlc",
        variables.evidence,
        index,
        workers,
        role=role,
        helpers=(SCHEDULER, *[SERVER] * servers),
        directory=f"http://{host}:{port}",
        interface=environment.get("DMLC_INTERFACE", ""),
    )


ALL = (horovodrun, dmlc, *detection.READERS)
"""Every launcher, in order of precedence."""
