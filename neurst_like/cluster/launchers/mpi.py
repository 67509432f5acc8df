"""Reads the variables of Open MPI's `mpirun` and of Hydra, the `mpiexec` of MPICH and Intel MPI."""

import dataclasses
from collections.abc import Mapping

from neurst_like.cluster.launchers import sagemaker
from neurst_like.cluster.launchers.membership import Membership, Variables
from neurst_like.cluster.topology import LOOPBACK


def read(environment: Mapping[str, str]) -> Membership | None:
    return _open_mpi(environment) or _hydra(environment)


def _open_mpi(environment: Mapping[str, str]) -> Membership | None:
    variables = Variables(environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    if not variables:
        return None
    found = _ranked(variables, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    # Up to version 4, mpirun draws 128 random bits for each job, as a key for its own transports.
    key = environment.get("OMPI_MCA_orte_precondition_transports", "")
    found = dataclasses.replace(found, job=job, secret=key)
    if environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(found.hosts):
        return dataclasses.replace(found, coordinator=LOOPBACK)
    if "SM_HOSTS" in environment:  # SageMaker runs mpirun, and so rank 0, on its first host.
        return dataclasses.replace(found, coordinator=sagemaker.hosts(environment)[0])
    return dataclasses.replace(found, directory="pmix" if environment.get("PMIX_NAMESPACE") else "")


def _hydra(environment: Mapping[str, str]) -> Membership | None:
    variables = Variables(environment, "PMI_RANK", "PMI_SIZE", "PMI_PORT", "MPI_LOCALNRANKS")
    # `srun --mpi=pmi2` sets PMI_RANK too, but only Hydra sets MPI_LOCALNRANKS.
    if not variables or ("SLURM_STEP_ID" in environment and "MPI_LOCALNRANKS" not in environment):
        return None
    found = _ranked(variables, "PMI_RANK", "PMI_SIZE")
    one_machine = environment.get("MPI_LOCALNRANKS") == str(found.hosts)
    if "PMI_FD" in environment:
        variables.number("PMI_FD")
        return dataclasses.replace(found, coordinator=LOOPBACK * one_machine, directory="pmi")
    return found


def _ranked(variables: Variables, rank: str, size: str) -> Membership:
    hosts = variables.number(size, least=1)
    index = variables.number(rank, below=hosts)
    return Membership("mpi", variables.evidence, index, hosts, per_rank=True)
