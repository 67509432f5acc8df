"""`hf://` names, against a Hub on loopback."""

import json
import shutil

import numpy as np
import pytest

from neurst_like import ConfigError, TrainingError, from_preset
from neurst_like.tasks.pretrained.causal_lm import CausalLMTask
from neurst_like.tasks.pretrained.huggingface.hub import Base
from support.chat_models import Hub, llama, write_records

NAME = "hf://org/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with Hub().serving() as hub:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.push(llama(tmp_path / "first"), "v1")
        yield hub


def test_a_run_keeps_its_commit_when_the_branch_moves_and_the_hub_is_down(hub, tmp_path):
    data = write_records(tmp_path / "texts.jsonl", [{"text": "a"}])

    def embeddings(name, assets=None):
        task = CausalLMTask(data, name)
        task.use_assets(assets or task.assets())
        return task.build_model().backbone.token_embedding.get_weights()[0]

    assets, first = CausalLMTask(data, NAME).assets(), embeddings(NAME)
    assert json.loads(assets["backbone.json"]) == {"name": NAME, "commit": hub.revisions["v1"]}
    second = hub.push(llama(tmp_path / "second", seed=1))
    assert not np.array_equal(embeddings(NAME), first)
    assert Base.named(f"{NAME}@v1").pinned == f"{NAME}@{hub.revisions['v1']}"
    assert Base.recorded(f"{NAME}@{second}", assets).pinned == f"{NAME}@{second}"
    shutil.rmtree(tmp_path / "cache")  # As on another host.
    np.testing.assert_array_equal(embeddings(NAME, assets), first)
    hub.status = 503
    np.testing.assert_array_equal(embeddings(NAME, assets), first)


@pytest.mark.parametrize("status", [429, 503, "no connection"])
def test_an_outage_is_not_a_missing_file(hub, status):
    if status == "no connection":
        hub.shutdown()
        hub.server_close()
    hub.status = status
    cause = f"HTTP {status}" if isinstance(status, int) else "refused"
    with pytest.raises(TrainingError, match=rf"Can't download {NAME} .*{cause}.* Try again") as e:
        from_preset("CausalLM", NAME)
    assert e.value.exit_status == 1


def test_nor_is_an_outage_while_another_program_has_cached_a_part(hub):
    from huggingface_hub import hf_hub_download

    hf_hub_download("org/model", "config.json")
    hub.status = 503
    with pytest.raises(TrainingError, match=r"Can't download .* Try again"):
        from_preset("Backbone", NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/other", "has no hf://org/other, or none for you"),
        (f"{NAME}@v9", "Check the name and the revision"),
        ("hf://a/b/c", "is no model's name"),
    ],
)
def test_a_wrong_name_is_bad_input(hub, name, message):
    with pytest.raises(ConfigError, match=message):
        from_preset("CausalLM", name)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "phi3"}, "no converter .* `'phi3'`"),
        ({"attention_bias": True}, "can't have attention_bias = True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "can't have rope_type = 'yarn'"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn"}}, "qwen2 can't have .*'yarn'"),
        ({"num_hidden_layers": 2}, "model.layers.1"),
    ],
)
def test_a_backbone_that_cant_load_gets_one_line(hub, tmp_path, settings, cause):
    hub.push(llama(tmp_path / "odd", **settings))
    with pytest.raises(ConfigError, match=rf"\ACan't load {NAME} as a \w+: .*{cause}.*\Z"):
        from_preset("Backbone", NAME)
