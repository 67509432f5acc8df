"""Reads the variables of a pod of Kubeflow Trainer, or of a JobSet."""

import re
from collections.abc import Mapping

from neurst_like.cluster.launchers.membership import Membership, Variables
from neurst_like.cluster.topology import split_address
from neurst_like.errors import ConfigError

_POD_INDEX = "JOB_COMPLETION_INDEX"


def read(environment: Mapping[str, str]) -> Membership | None:
    """Trainer names the cluster in the variables of its runtime's framework: PyTorch or JAX."""
    torch = Variables(environment, "PET_NNODES", "PET_NODE_RANK")
    jax = Variables(environment, "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    if torch:
        if "TORCHELASTIC_RUN_ID" in environment:
            raise torch.error("torchrun started this process. Make it the pod's own command")
        host = torch.text("PET_MASTER_ADDR")
        port = torch.number("PET_MASTER_PORT", least=1, below=65536)
        return _trainer_pod(torch, "PET_NODE_RANK", "PET_NNODES", host, port)
    if jax:
        host, port = split_address(jax.text("JAX_COORDINATOR_ADDRESS"))
        return _trainer_pod(jax, "JAX_PROCESS_ID", "JAX_NUM_PROCESSES", host, port)
    return None


def pod_index(environment: Mapping[str, str]) -> int | None:
    """This pod's index in an Indexed Job, unless a JobSet has several Jobs that count from 0."""
    variables = Variables(environment, _POD_INDEX)
    if not variables or _job_index_in_jobset(environment):
        return None
    return variables.number(_POD_INDEX)


def refuse_jobset_of_unknown_size(environment: Mapping[str, str]) -> None:
    """A JobSet tells a pod its index, but not how many pods there are, nor where the first is."""
    job = _job_index_in_jobset(environment)
    if job is not None and (job or pod_index(environment)):
        raise ConfigError(
            f"The pod {environment['HOSTNAME']} is one of several in a JobSet, which would each "
            "train alone. Give them --hosts and --coordinator, or --hosts=1 if that is what you "
            "mean."
        )


def _job_index_in_jobset(environment: Mapping[str, str]) -> int | None:
    """A JobSet's pod is named JOBSET-REPLICATED_JOB-JOB_INDEX-POD_INDEX."""
    # The limit on digits leaves out a CronJob's pods, which have a timestamp in that place.
    name = re.fullmatch(r".+-.+-(\d{1,4})-(\d+)", environment.get("HOSTNAME", ""))
    return int(name[1]) if name and name[2] == environment.get(_POD_INDEX) else None


def _trainer_pod(variables: Variables, rank: str, size: str, host: str, port: int) -> Membership:
    hosts = variables.number(size, least=1)
    index = variables.number(rank, below=hosts)
    return Membership(
        "kubeflow_trainer",
        variables.evidence,
        index,
        hosts,
        coordinator=host,
        port=port,
        job=f"{host}:{port}",
    )
