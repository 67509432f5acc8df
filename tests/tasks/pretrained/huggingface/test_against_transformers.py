"""Tokens, loss masks and models' outputs, held to those of `transformers`."""

import importlib.util
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import from_preset
from neurst_like.tasks.images.base import ImageData
from neurst_like.tasks.images.finetune import FineTuneTask
from neurst_like.tasks.inference import TEXT, traced
from neurst_like.tasks.pretrained.causal_lm import CausalLMTask
from neurst_like.tasks.pretrained.huggingface import hub
from support import shipping
from support.chat_models import AWKWARD, chat, llama, write_records
from support.commands import result, train
from support.namespaces import require

pytestmark = pytest.mark.cluster

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    chat("What is 12 + 30?", "Either:\n\n1. 42\n2.  1230"),
    [{"role": "system", "content": "Be brief."}, *chat(*AWKWARD[2:])],
    chat("Say nothing", "", " and now? ", "\n\n  ok\n"),
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1.5, "a": "<\u00e9>"}}}
WITH_TOOLS = [*chat("Add"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
WITH_TOOLS += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "3"}]
# As Qwen3's does, it shows reasoning only in the last turn, so no chat's text begins the next's.
REASONING = """\
{{ bos_token }}
{% if tools %}{{ tools | tojson }}{% endif %}
{% set seen = namespace(turns=0) %}
{% for m in messages %}
    {% set seen.turns = seen.turns + 1 %}
    {% if m.role != 'assistant' %}
{{ seen.turns }}. {{ m.role }}: {{ m.content | trim }}<|im_end|>
        {% continue %}
    {% endif %}
assistant:
{% generation %}{{ '<think></think>' if loop.last }}{{ m.content }}
{{- m.tool_calls | tojson(indent=1) if m.tool_calls }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}
assistant:
{% endif %}
"""


@pytest.fixture
def transformers():
    require(
        importlib.util.find_spec("transformers"), 'needs transformers: pip install ".[dev-torch]"'
    )
    return importlib.import_module("transformers")


def assert_as_in_transformers(tokenizer, with_blocks, backbone, records, tmp_path):
    """transformers gives a mask only for a template `with_blocks` around its answers."""
    data = write_records(tmp_path / "chats.jsonl", records)
    task = CausalLMTask(data, backbone, validation_fraction=0, max_length=999)
    for row, record in enumerate(records):
        x, y, weights = task.prepare(task.data("train").read([row]), None, True)
        given = {"conversation": record["messages"], "tools": record.get("tools")}
        own = tokenizer.apply_chat_template(**given)["input_ids"]
        marked = tokenizer.apply_chat_template(
            **given, chat_template=with_blocks, return_assistant_tokens_mask=True
        )
        assert [x["token_ids"][0, 0], *y[0]] == own == marked["input_ids"]
        assert [0, *weights.numpy()[0]] == marked["assistant_masks"]
    return task


def test_smollm2s_ids_and_loss_mask_are_those_of_its_template(transformers, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.folder(SMOLLM2))
    with_blocks = tokenizer.chat_template.replace(
        " + message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% set turn = message['content'] + '<|im_end|>' %}{% if message.role == 'assistant' %}"
        "{% generation %}{{ turn }}{% endgeneration %}{% else %}{{ turn }}{% endif %}{{ '\n' }}",
    )
    records = [{"messages": messages} for messages in CHATS]
    task = assert_as_in_transformers(tokenizer, with_blocks, SMOLLM2, records, tmp_path)
    in_an_export = traced(task.tokenizer.for_export(99).encode, TEXT)
    assert in_an_export(AWKWARD).to_list() == tokenizer(AWKWARD)["input_ids"]


@pytest.mark.parametrize("has_blocks", [True, False])
def test_so_are_those_of_a_template_with_tools_and_reasoning(transformers, tmp_path, has_blocks):
    plain = REASONING.replace(" generation ", " if true ").replace(" endgeneration ", " endif ")
    folder = llama(tmp_path / "model", REASONING if has_blocks else plain)
    records = [{"messages": m} for m in CHATS] + [{"messages": WITH_TOOLS, "tools": [CALL]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_as_in_transformers(tokenizer, REASONING, folder, records, tmp_path)


def test_gpt2s_ids_are_its_own_in_training_and_in_an_export(transformers, tmp_path):
    name, texts = "hf://distilbert/distilgpt2", [text.strip() for text in AWKWARD]
    data = write_records(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    task = CausalLMTask(data, name, validation_fraction=0)
    wanted = transformers.AutoTokenizer.from_pretrained(hub.folder(name))(texts)["input_ids"]
    found = [task.data("train").read([row])[0][0].tolist() for row in range(len(texts))]
    assert found == [[50256, *ids, 50256] for ids in wanted]
    assert traced(task.tokenizer.for_export(99).encode, TEXT)(texts).to_list() == wanted


def test_a_llama_has_the_epsilon_and_the_rope_of_its_config(transformers, tmp_path):
    import torch

    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    folder = llama(tmp_path / "model", rms_norm_eps=0.5, rope_parameters=rope)
    ids = np.arange(3, 43)[np.newaxis]
    wanted = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(ids)).logits
    found = from_preset("CausalLM", folder)({"token_ids": ids, "padding_mask": ids > 0})
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_an_image_model_is_given_its_own_size_and_scale(transformers, tmp_path, family):
    import torch

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 16, "patch_size": 8, "layer_norm_eps": 1e-6, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **sizes)
    theirs = transformers.AutoModelForImageClassification.from_config(config).eval()
    theirs.save_pretrained(folder := tmp_path / family)
    scales = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.5, 0.7]}
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, **scales)
    processor.save_pretrained(folder)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=[0, 1, 0, 1])

    model = FineTuneTask(ImageData(tmp_path / "images.npz"), folder).build_model()
    found = keras.Model(model.input, model.get_layer("pool").output)(pixels.astype("float32"))
    with torch.no_grad():
        states = theirs.base_model(**processor(list(pixels), return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(found, states.mean(1), atol=1e-3)


def test_finetune_gin_takes_a_name_on_the_hub(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stripes = np.broadcast_to(np.arange(32)[:, np.newaxis] // 4 % 2 * 255, (32, 32, 3))
    images = np.array([stripes, stripes.transpose(1, 0, 2)] * 10, np.uint8)
    np.savez("images.npz", images=images, labels=[0, 1] * 10)
    name = "hf://timm/resnet18.a1_in1k"
    bindings = ["DATA = 'images.npz'", f"BACKBONE = '{name}'", "ImageData.size = 32", "STEPS = 8"]
    run = shipping.trained(cli, "finetune", *bindings, "WARMUP = 1", "Trainer.jit_compile = False")
    assert (
        json.loads((run / "assets/backbone.json").read_text())["commit"]
        == hub.Base.named(name).commit
    )
    assert shipping.predicted(cli, run, "--input=images.npz")["class"] == ["0", "1"] * 10
    rescaling = keras.saving.load_model(run / "model.keras").get_layer("rescaling")
    imagenets_mean = 255 * np.array([[[[0.485, 0.456, 0.406]]]])
    np.testing.assert_allclose(rescaling(imagenets_mean), 0, atol=1e-5)


def test_chats_are_learned_on_two_replicas_resumed_answered_and_exported(cli, tmp_path):
    chats = [chat("a", "12"), chat("b", "\u732b", "why?", "so")]
    for name in ("train", "val"):
        write_records(tmp_path / "data" / f"{name}.jsonl", [{"messages": m} for m in chats * 2])
    bindings = [f"DATA = '{tmp_path}/data'", f"BACKBONE = '{llama(tmp_path / 'model')}'"]
    bindings += ["STEPS = 200", "RATE = 0.05", "Trainer.lora = None", "Trainer.exact = True"]
    bindings += ["Trainer.micro_batch_tokens = 96", "Trainer.length_buckets = 1"]
    bindings += ["Trainer.checkpoint_steps = 100"]
    whole, resumed, config = tmp_path / "whole", tmp_path / "resumed", "configs/causal_lm.gin"
    shipping.succeeds(cli, *train(whole, *bindings, gin_file=config, backend="horovod", replicas=2))
    for kept in ("checkpoints/100", "assets"):
        shutil.copytree(whole / kept, resumed / kept)
    shipping.succeeds(cli, *train(resumed, *bindings, gin_file=config))
    assert result(resumed)["weights_sha256"] == result(whole)["weights_sha256"]

    shutil.rmtree(tmp_path / "model")
    flags = (
        f"--model_dir={whole}",
        f"--input={tmp_path}/data/val.jsonl",
        f"--output={whole}/a.jsonl",
    )
    shipping.succeeds(cli, "predict", *flags)
    assert shipping.columns_in(whole / "a.jsonl")["generation"] == ["12", "so"] * 2
    export = shipping.exported(cli, whole)
    served = export.serve(tf.constant([" a", "b"]))
    assert [text.decode() for text in served["generation"].numpy()] == ["12", "\u732b"]


def test_smollm2_trains_is_saved_and_answers(transformers, cli, tmp_path, monkeypatch):
    """Its first layer, since tracing all thirty takes minutes. The rate is too low to change it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hub.folder(SMOLLM2, weights=True), "model")
    config = hub.config_in("model") | {"num_hidden_layers": 1}
    Path("model/config.json").write_text(json.dumps(config))
    write_records(Path("chats.jsonl"), [{"messages": CHATS[0]}] * 2)
    bindings = ["DATA = 'chats.jsonl'", "BACKBONE = 'model'", "STEPS = 2", "WARMUP = 1"]
    bindings += ["RATE = 1e-9", "Trainer.length_buckets = 1", "Trainer.micro_batch_tokens = 80"]
    bindings += ["CausalLMTask.validation_fraction = 0", "CausalLMTask.max_new_tokens = 4"]
    run = shipping.trained(cli, "causal_lm", *bindings)

    theirs = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    prompt, ids = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=opens, return_tensors="pt")
        for turns, opens in [(CHATS[0][:1], True), (CHATS[0], False)]
    )
    start, labels = prompt.input_ids.shape[1], ids.input_ids.clone()
    labels[0, :start] = labels[0, -1] = -100  # A line break follows the end token.
    loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    assert loss == pytest.approx(theirs(**ids, labels=labels).loss.item(), rel=1e-4)
    answer = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=4)[0, start:])
    shutil.rmtree("model")
    assert shipping.predicted(cli, run, "--input=chats.jsonl")["generation"] == [answer] * 2
