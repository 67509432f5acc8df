"""Reads the variables of Volcano's `env` and `svc` plugins."""

import re
from collections.abc import Mapping

from neurst_like.cluster.launchers.membership import Membership, Variables

_INDEX = ("VC_TASK_INDEX", "VK_TASK_INDEX")
_FIRST_TASKS = ("VC_CHIEF_HOSTS", "VC_MASTER_HOSTS")


def read(environment: Mapping[str, str]) -> Membership | None:
    """Every pod of every task is a host: those of `chief` or `master` first, the rest by task."""
    lists = [name for name in environment if re.fullmatch(r"VC_\w+_HOSTS", name)]
    lists.sort(key=lambda name: (name not in _FIRST_TASKS, name))
    variables = Variables(environment, *_INDEX, *lists)
    if not variables:
        return None
    tasks = [_pods(variables, environment, name) for name in lists if environment[name]]
    if not tasks:
        raise variables.error("no VC_<TASK>_HOSTS is set: the job needs the svc plugin")
    own = tasks[0]
    if len(tasks) > 1:  # No variable names the pod's task, but its host name begins its entry.
        pod = variables.text("HOSTNAME").partition(".")[0]
        own = next((pods for pods in tasks if any(p.partition(".")[0] == pod for p in pods)), [])
        if not own:
            raise variables.error(f"no task lists this pod, {pod}")
    index = variables.number(*_INDEX, below=len(own))
    hosts = [pod for pods in tasks for pod in pods]
    return Membership(
        "volcano",
        variables.evidence,
        sum(map(len, tasks[: tasks.index(own)])) + index,
        len(hosts),
        coordinator=hosts[0],
        job=",".join(hosts),
        names=tuple(hosts),
    )


def _pods(variables: Variables, environment: Mapping[str, str], name: str) -> list[str]:
    pods = environment[name].replace(",", " ").split()
    count = name.removesuffix("HOSTS") + "NUM"
    if not pods or (count in environment and variables.number(count) != len(pods)):
        raise variables.error(f"{name} lists {len(pods)} pod(s)")
    return pods
