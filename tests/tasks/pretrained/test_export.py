"""`export --format=transformers` and `--format=peft`, opened by those libraries themselves."""

import json
import shutil
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest

from neurst_like import ConfigError, LoRA, from_preset
from neurst_like.tasks.pretrained.export import peft_adapter, whole_model
from neurst_like.tasks.pretrained.huggingface import hub
from support import shipping, tiny_transformers
from support.presets import labelled, preset
from support.shipping import succeeds
from support.tiny_transformers import TEXTS

IDS = np.random.default_rng(0).integers(4, 256, (2, 12))
ALL_DENSE = "/(query|key|value|attention_output|feedforward_.*_dense|ffw_.*)$"
slow = pytest.mark.cluster


def logits(model):
    if isinstance(model, keras.Model):
        return np.array(model({"token_ids": IDS, "padding_mask": np.ones_like(IDS)}))
    torch, _, _ = tiny_transformers.libraries()
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def assert_same_logits(model, expected):
    print("largest difference:", difference := np.abs(logits(model) - expected).max())
    assert difference < 1e-3


def exported(cli, run, format, *flags):
    """The model and its tokenizer, loaded by the very lines that `export` prints."""
    done = succeeds(cli, "export", f"--model_dir={run}", f"--format={format}", *flags)
    exec(textwrap.dedent(done.out.partition("To load it:\n")[2]), names := {})
    return names["model"], names["tokenizer"]


def refusal(cli, run, *flags):
    """The one line that `export` ends with, having changed nothing in the working directory."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before, done = contents(), cli("export", f"--model_dir={run}", *flags)
    assert (done.status, done.err.strip().count("\n")) == (2, 0), done.err
    assert contents() == before
    return done.err


def trained(cli, backbone, *bindings):
    texts, topics = labelled(24)
    records = ({"prompt": a, "answer": text[:9]} for a, text in zip(topics, texts, strict=True))
    Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = ["DATA = 'pairs.jsonl'", f"BACKBONE = '{backbone}'", "STEPS = 4", "WARMUP = 1"]
    settings += ["RATE = 0.02", "CausalLMTask.max_length = 24", "Trainer.micro_batch_tokens = 48"]
    settings += ["Trainer.length_buckets = 1", "Trainer.checkpoint_steps = 2"]
    return shipping.trained(cli, "causal_lm", *settings, *bindings)


def adapted(base, **settings):
    """A model whose factors are random, and the files of its base."""
    LoRA(rank=2, alpha=3, **settings).apply(model := from_preset("CausalLM", base))
    random = np.random.default_rng(0)
    for factor in model.trainable_weights:
        factor.assign(random.normal(0, 0.2, factor.shape))
    return model, hub.published_files(str(base))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_lora_run_on_json_lines_gives_its_logits_in_both_formats(family, cli):
    _, transformers, _ = tiny_transformers.libraries()
    base = tiny_transformers.saved(family, Path("base"))
    run = trained(cli, base)
    expected = logits(keras.saving.load_model(run / "model.keras"))
    assert np.abs(expected - logits(from_preset("CausalLM", base))).max() > 0.1
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for format in ("transformers", "peft"):
        model, tokenizer = exported(cli, run, format)
        assert_same_logits(model, expected)
        assert tokenizer(TEXTS).input_ids == own_tokenizer(TEXTS).input_ids
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        assert chat == f"user: Hi{own_tokenizer.eos_token}"
    config = model.peft_config["default"]
    assert (config.r, config.lora_alpha, config.target_modules) == {
        "gpt2": (16, 64, {"c_attn"}),  # It holds the query's factors and the value's.
        "llama": (8, 32, {"q_proj", "v_proj"}),
    }[family]
    if family == "gpt2":
        return

    earlier = f"--weights={run}/checkpoints/2"
    halfway = logits(exported(cli, run, "transformers", earlier)[0])
    assert np.abs(halfway - expected).max() > 0.01
    assert_same_logits(exported(cli, run, "peft", earlier)[0], halfway)
    assert "merged" in refusal(cli, run, "--format=peft", f"--weights={run}/model.keras")
    assert "the run's base" in refusal(cli, run, "--format=transformers", "--output=base")
    mixed = f"--output={run}/export-peft"
    assert "holds adapter_config.json" in refusal(cli, run, "--format=transformers", mixed)


@slow
@pytest.mark.parametrize(
    ("family", "layers"),
    [
        *(
            pytest.param(name, ALL_DENSE, id=name)
            for name in ("gpt2", "llama", "mistral", "qwen2", "gemma", "gemma3_text")
        ),
        pytest.param("gpt2", "_0/.*/value$|_1/feedforward_output", id="some blocks"),
    ],
)
def test_each_family_gives_its_logits_with_factors_on_any_dense_layer(family, layers):
    _, transformers, peft = tiny_transformers.libraries()
    base = tiny_transformers.saved(family, Path("base"))
    model, published = adapted(base, layers=layers)
    expected = logits(model)
    peft_adapter.write(model, str(base), None, published, Path("adapter"))
    opened = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
    assert_same_logits(opened, expected)
    whole_model.write(model, published, Path("whole"))
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("whole"), expected)
    # As for a preset in KerasHub's own format, which has none of transformers' files.
    whole_model.write(adapted(base, layers=layers)[0], {}, Path("converted"))
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("converted"), expected)
    ids = [
        transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
        for name in ("base", "adapter", "whole", "converted")
    ]
    assert ids[1:] == ids[:1] * 3


@slow
def test_a_run_of_release_0_1_is_exported_whole_and_goes_on(cli):
    """Commit 26c26df trained it on a tiny GPT-2, with a LoRA factor for each head."""
    tiny_transformers.libraries()
    with tarfile.open(Path(__file__).with_name("per_head_run.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected = logits(keras.saving.load_model("run/model.keras"))
    for format in ("transformers", "peft"):
        assert_same_logits(exported(cli, "run", format)[0], expected)
    longer = "--gin_file=run/config.gin", "--gin_param=Trainer.train_steps = 6"
    assert "Resuming from step 4." in succeeds(cli, "train", "--model_dir=run", *longer).out
    expected = logits(keras.saving.load_model("run/model.keras"))
    assert_same_logits(exported(cli, "run", "peft")[0], expected)


@slow
def test_a_link_in_a_base_that_came_with_the_run_is_not_copied(cli):
    with tarfile.open(Path(__file__).with_name("per_head_run.tar.xz")) as archive:
        archive.extractall(filter="data")
    Path("secret").write_text("{}")
    Path("base/added_tokens.json").symlink_to("../secret")
    assert "added_tokens.json is a link" in refusal(cli, "run", "--format=peft")


@slow
def test_a_run_from_someone_else_runs_no_code_and_needs_no_torch(cli):
    run = shutil.move(trained(cli, preset("gpt2")), "received")
    assert "not in the format of transformers" in refusal(cli, run, "--format=peft")
    Path("blocked").mkdir()
    for name in ("torch", "transformers", "peft"):
        Path(f"blocked/{name}.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, "-m", "neurst_like", "export", f"--model_dir=../{run}"]
    subprocess.run([*command, "--format=transformers"], cwd="blocked", check=True)
    assert Path(run, "export-transformers/model.safetensors").exists()

    Path(run, "theirs.py").write_text("open('ran', 'w')")
    with Path(run, "config.gin").open("a") as config:
        config.write("\nimport received.theirs\n")
    for format in ("transformers", "peft"):
        assert "--trust_run" in refusal(cli, run, f"--format={format}")


@slow
def test_another_kind_of_run_gets_one_line_and_is_left_alone(cli):
    run = shipping.trained(cli, "digits", "Trainer.train_steps = 1")
    assert "GPT-2, Llama" in refusal(cli, run, "--format=transformers")
    assert "takes a run of CausalLMTask" in refusal(cli, run, "--format=peft")


def test_an_unknown_format_is_named(cli):
    assert "Did you mean 'transformers'?" in refusal(cli, ".", "--format=transformer")


@slow
@pytest.mark.parametrize(
    ("family", "message"), [("gemma2", "another Gemma"), ("qwen3", "is a Qwen3CausalLM")]
)
def test_a_family_that_is_not_converted_whole_is_refused(family, message):
    model = from_preset("CausalLM", tiny_transformers.saved(family, Path("base")))
    with pytest.raises(ConfigError, match=message):
        whole_model.write(model, {}, Path("out"))
    assert not Path("out").exists()


@slow
def test_the_norms_epsilon_is_the_one_that_was_trained_with():
    """As after release 0.1, which took KerasHub's default for Llama, whatever its config said."""
    _, transformers, _ = tiny_transformers.libraries()
    model, published = adapted(tiny_transformers.saved("llama", Path("base")))
    config = json.loads(published["config.json"]) | {"rms_norm_eps": 0.1}
    published["config.json"] = json.dumps(config).encode()
    with pytest.raises(ConfigError, match=r"rms_norm_eps is 0\.1 in base, and 1e-05 here"):
        peft_adapter.write(model, "base", None, published, Path("out"))
    expected = logits(model)
    whole_model.write(model, published, Path("out"))
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("out"), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"also_train": "layer_norm/beta"}, "the run trained .*layer_norm/beta"),
        ({"layers": "token_embedding"}, "the run trained .*lora_embeddings_a"),
    ],
)
def test_what_a_peft_adapter_would_lose_is_refused(settings, message):
    model, _ = adapted(preset("gpt2"), **settings)
    with pytest.raises(ConfigError, match=message):
        peft_adapter.write(model, "base", None, {"config.json": b"{}"}, Path("out"))
    assert not Path("out").exists()
