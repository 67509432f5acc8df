"""The bundled configs for pretrained models, through the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from support import shipping
from support.commands import result, train
from support.presets import labelled, preset, write_table
from support.shipping import succeeds

pytestmark = pytest.mark.cluster

SERVE = """
import json, sys
sys.modules["neurst_like"] = sys.modules["keras_hub"] = None
import tensorflow as tf, tensorflow_text
model = tf.saved_model.load(sys.argv[1])
found = model.serve(tf.constant(sys.argv[3:]))[sys.argv[2]]
print(json.dumps([text.decode() for text in found.numpy()]))
"""


def served(cli, run, column, texts, *flags):
    succeeds(cli, "export", f"--model_dir={run}", *flags)
    command = [sys.executable, "-c", SERVE, run / "export", column, *texts]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def predicted(cli, run, column, texts):
    (run / "new.txt").write_text("\n".join(texts))
    files = f"--input={run}/new.txt", f"--output={run}/new.jsonl"
    succeeds(cli, "predict", f"--model_dir={run}", *files)
    return [json.loads(line)[column] for line in (run / "new.jsonl").read_text().splitlines()]


def test_lora_has_one_hash_on_two_engines_and_across_a_resume(cli, tmp_path):
    texts, topics = labelled(24)
    data = write_table(tmp_path / "pairs.csv", prompt=topics, answer=[text[:9] for text in texts])
    bindings = [f"DATA = '{data}'", f"BACKBONE = '{preset('gpt2')}'", "STEPS = 4", "WARMUP = 1"]
    bindings += ["CausalLMTask.max_length = 24", "Trainer.micro_batch_tokens = 48"]
    bindings += ["Trainer.update_cycle = 3", "Trainer.exact = True", "Trainer.checkpoint_steps = 2"]
    whole, resumed, config = tmp_path / "whole", tmp_path / "resumed", "configs/causal_lm.gin"
    succeeds(cli, *train(whole, *bindings, gin_file=config, backend="horovod", replicas=2))
    for kept in ("checkpoints/2", "assets"):
        shutil.copytree(whole / kept, resumed / kept)
    done = succeeds(
        cli, *train(resumed, *bindings, gin_file=config, backend="mirrored", replicas=3)
    )
    assert "Resuming from step 2." in done.out
    for key in ("weights_sha256", "metrics"):
        assert result(resumed)[key] == result(whole)[key]

    adapter = f"--weights={whole}/adapter.safetensors"
    exported = served(cli, whole, "generation", ["card", "cash"], adapter)
    assert exported == predicted(cli, whole, "generation", ["card", "cash"])


@pytest.mark.parametrize("name", ["text_classification", "causal_lm", "embedding"])
def test_an_export_gives_what_predict_does_on_awkward_input(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awkward = ["  lost card\xa0", "cafe\u0301\r\nfee", "\u732b\U0001f642", "atm fee " * 20]
    texts, topics = labelled(24)
    if name == "causal_lm":
        task, backbone, column, target = "CausalLMTask", "gpt2", "prompt", "answer"
    else:
        task = "EmbeddingTask" if name == "embedding" else "TextClassificationTask"
        backbone, column, target = "bert", "text", "label"
    write_table(Path("data/train.csv"), **{column: [text[:9] for text in texts], target: topics})
    new = write_table(Path("data/test.csv"), **{column: awkward, target: topics[:4]})
    bindings = ["DATA = 'data'", f"BACKBONE = '{preset(backbone)}'", "STEPS = 4", "WARMUP = 1"]
    bindings += [f"{task}.max_length = 24", "RATE = 0.01"]
    bindings += [
        "Trainer.lora = @LoRA()" if name == "embedding" else "Trainer.micro_batch_tokens = 48"
    ]
    run = shipping.trained(cli, name, *bindings)

    columns = shipping.predicted(cli, run, f"--input={new}")
    assert columns["cut"] == [False, False, False, True]
    export = shipping.exported(cli, run)
    shipping.assert_same_outputs(export.serve(tf.constant(awkward)), columns)
    shipping.assert_same_outputs(shipping.predicted(cli, run, "--split=test"), columns)
    if name == "causal_lm":  # As docs/pretrained.md shows it.
        model = keras.saving.load_model(run / "model.keras")
        model.compile(sampler="top_k")
        assert model.generate("Two dogs", max_length=20).startswith("Two dogs")


def test_a_real_encoder_is_fine_tuned_and_exported(cli, tmp_path):
    """The default `BACKBONE`, which is downloaded. It has to know words that the data lacks."""
    pets = ["my dog barks", "the cat is asleep", "a puppy with a bone", "feed the hamster"]
    money = ["pay the invoice", "my loan is due", "a bank transfer", "the interest rate"]
    data = write_table(tmp_path / "few.csv", text=pets + money, label=["pets"] * 4 + ["money"] * 4)
    bindings = [f"DATA = '{data}'", "STEPS = 4", "WARMUP = 1", "Trainer.micro_batch_tokens = 32"]
    bindings += ["TextClassificationTask.validation_fraction = 0", "Trainer.lora = @LoRA()"]
    succeeds(cli, *train(tmp_path / "run", *bindings, gin_file="configs/text_classification.gin"))
    texts = ["Kittens purr", "Mortgage fees", "Our terrier", "Credit card debt"]
    assert served(cli, tmp_path / "run", "class", texts) == ["pets", "money"] * 2
