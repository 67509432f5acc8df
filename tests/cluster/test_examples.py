"""No Kubernetes runs here, but a manifest's command must at least be one that we accept."""

import pytest
import yaml
from absl import flags

from neurst_like.cli import options, train
from support.commands import ROOT


def containers(node):
    if isinstance(node, dict):
        yield from node.get("containers", [])
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        yield from containers(child)


@pytest.mark.parametrize("name", ["tfjob", "mpijob", "volcano"])
def test_a_manifest_runs_a_valid_command(name):
    manifest = yaml.safe_load((ROOT / f"examples/cluster/{name}.yaml").read_text())
    (container,) = (found for found in containers(manifest) if "args" in found)
    assert container["command"][-2:] == ["-m", "trainer"]
    values = flags.FlagValues()
    train.define(values)
    assert values(["trainer", *container["args"]]) == ["trainer"]
    options.check_job(values)
    assert options.read_config(values).bindings
