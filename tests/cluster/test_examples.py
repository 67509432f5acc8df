"""No Kubernetes runs here, but a manifest's command must at least be one that we accept."""

import pytest
import yaml
from absl import flags

from neurst_like.cli import options
from neurst_like.cli.commands import train
from support.commands import ROOT

NAMES = sorted(path.stem for path in (ROOT / "examples/cluster").glob("*.yaml"))


def manifest(name):
    return yaml.safe_load((ROOT / f"examples/cluster/{name}.yaml").read_text())


def having(key, node):
    """Each mapping in a manifest that has `key`."""
    if isinstance(node, dict):
        if key in node:
            yield node
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        yield from having(key, child)


def parsed(container):
    values = flags.FlagValues()
    train.define(values)
    assert values(["trainer", *container["args"]]) == ["trainer"]
    return values


@pytest.mark.parametrize("name", NAMES)
def test_a_manifest_runs_a_valid_command_with_the_jobs_secret(name):
    (container,) = having("args", manifest(name))
    assert container["command"][-2:] == ["-m", "trainer"]
    values = parsed(container)
    assert options.read_config(values).bindings
    if name != "jobset":  # Its flags are whole only in a pod.
        options.check_job(values)
    variables = {each["name"]: each for each in container["env"]}
    assert "secretKeyRef" in variables["NEURST_LIKE_SECRET"]["valueFrom"]


def test_the_jobsets_flags_fit_its_pods(monkeypatch):
    jobset = manifest("jobset")
    (job,), (container,) = having("completions", jobset), having("args", jobset)
    name = jobset["metadata"]["name"]
    pods = f"{name}-{jobset['spec']['replicatedJobs'][0]['name']}-0"
    monkeypatch.setenv("HOSTNAME", f"{pods}-2")
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    place = options.cluster(parsed(container))
    assert (place.index, place.coordinator) == (2, f"{pods}-0.{name}")
    assert place.hosts == job["completions"] == job["parallelism"]


def test_no_number_of_drains_fails_the_tfjob():
    assert not list(having("backoffLimit", manifest("tfjob")))
    (workers,) = having("restartPolicy", manifest("tfjob"))
    assert workers["restartPolicy"] == "ExitCode"


def test_the_mpijobs_workers_ask_for_all_that_a_node_evicts_over():
    (resources,) = having("limits", manifest("mpijob"))
    assert "requests" not in resources  # So they equal the limits.
    assert {"memory", "ephemeral-storage"} <= resources["limits"].keys()
