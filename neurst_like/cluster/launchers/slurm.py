"""Reads the variables that Slurm's `srun` gives each task of a step."""

import itertools
import re
from collections.abc import Mapping

from neurst_like.cluster.launchers.membership import Membership, Variables
from neurst_like.cluster.topology import LOOPBACK

# The ids from here up are those of a batch script, of salloc's shell and of an ssh login. Slurm
# 26.05 prints them as signed numbers: -5, -6 and -4.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_STEP = ("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")
_NODE = r"(?:[^,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def read(environment: Mapping[str, str]) -> Membership | None:
    """None in a batch script, which runs once, though it has SLURM_PROCID and SLURM_NTASKS."""
    variables = Variables(environment, *_STEP)
    if not variables and environment.get("SLURM_PROCID", "0") == "0":
        return None
    variables.text("SLURM_PROCID")
    if re.fullmatch(r"-\d+", variables.text("SLURM_STEP_ID", "SLURM_STEPID")):
        return None
    step = variables.number("SLURM_STEP_ID", "SLURM_STEPID")
    if step >= _FIRST_SPECIAL_STEP:
        return None
    job = variables.text("SLURM_JOB_ID", "SLURM_JOBID")
    tasks = variables.number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", least=1)
    index = variables.number("SLURM_PROCID", below=tasks)
    try:
        nodes = expand(variables.text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"))
        layout = environment.get("SLURM_STEP_TASKS_PER_NODE")
        counts = task_counts(layout) if layout else None
    except _Unreadable as error:
        raise variables.error(str(error)) from None
    if counts and (len(counts), sum(counts)) != (len(nodes), tasks):
        raise variables.error(f"SLURM_STEP_TASKS_PER_NODE={layout} does not fit them")
    distribution = environment.get("SLURM_DISTRIBUTION", "")
    # Every distribution but the arbitrary one puts task 0 on the step's first node.
    first = "" if distribution.startswith("arbitrary") else nodes[0]
    return Membership(
        "slurm",
        variables.evidence,
        index,
        tasks,
        per_rank=tasks > 1,  # A lone task, such as a shell, has the allocation to itself.
        coordinator=LOOPBACK if len(set(nodes)) == 1 else first,
        job=f"{job}.{step}.{environment.get('SLURM_RESTART_COUNT', 0)}",
        names=_node_of_each_task(nodes, counts, distribution),
    )


def requeued_as(environment: Mapping[str, str]) -> str | None:
    """The id that this job keeps if it is requeued. An interactive job never is."""
    return None if "SLURM_PTY_PORT" in environment else environment.get("SLURM_JOB_ID")


def repeats_sigterm(environment: Mapping[str, str]) -> bool:
    """Whether a second SIGTERM may be Slurm's, and so is no request to give up a save.

    Slurm sends one as a grace time or `--signal`'s lead time begins, and another as it ends. The
    job then still has `KillWait` seconds before SIGKILL.
    """
    return "SLURM_JOB_ID" in environment


def allocated_nodes(environment: Mapping[str, str]) -> int:
    count = environment.get("SLURM_JOB_NUM_NODES", "")
    return int(count) if count.isdecimal() else 0


class _Unreadable(ValueError):
    pass


def expand(node_list: str) -> list[str]:
    """`n[01-03,07],gpu1` is n01, n02, n03, n07 and gpu1."""
    if not re.fullmatch(f"{_NODE}(?:,{_NODE})*", node_list):
        raise _Unreadable(f"'{node_list}' is not a list of nodes")
    nodes: list[str] = []
    for pattern in re.findall(_NODE, node_list):
        pieces = re.split(r"[\[\]]", pattern)
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        nodes += map("".join, itertools.product(*choices))
    return nodes


def task_counts(layout: str) -> list[int]:
    """`2(x3),1` is three nodes with two tasks each, then a node with one."""
    counts = []
    for part in layout.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part)):
            raise _Unreadable(f"'{layout}' is not a list of task counts")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for part in ranges.split(","):
        low, _, high = part.partition("-")
        if int(high or low) < int(low):
            raise _Unreadable(f"the range of nodes {part} runs backwards")
        numbers += [str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1)]
    return numbers


def _node_of_each_task(
    nodes: list[str], counts: list[int] | None, distribution: str
) -> tuple[str, ...]:
    """Empty unless the layout is certain. It only serves to name a task that never joins."""
    if not counts:
        return ()
    turns = [(turn, node) for node, n in zip(nodes, counts, strict=True) for turn in range(n)]
    if distribution.startswith("cyclic"):
        turns.sort(key=lambda pair: pair[0])
    elif distribution and not distribution.startswith("block"):
        return ()
    return tuple(node for _, node in turns)
