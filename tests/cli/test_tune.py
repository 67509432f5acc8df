"""`tune`'s search under a memory budget, over trials whose figures are made up."""

import pytest

from neurst_like.cli.commands import tune
from support.commands import SMALL

SAVED = {"shard_optimizer": 300, "sparse_updates": 100, "shard_embeddings": 400}


def trial(self, choice):
    bound = dict(binding.removeprefix("Trainer.").split(" = ") for binding in choice.bindings)
    size = int(bound["micro_batch_size"])
    megabytes = 1000 + 10 * size - sum(saved for name, saved in SAVED.items() if name in bound)
    return {"rate": size, "megabytes": megabytes, "batch": 16, "xla": True}


@pytest.mark.parametrize(
    ("budget", "options", "size"),
    [
        (1080, [], 8),
        (1020, ["shard_optimizer"], 8),
        (720, ["shard_optimizer"], 2),
        (690, ["shard_embeddings"], 8),
        (340, ["shard_optimizer", "shard_embeddings"], 4),
    ],
)
def test_the_result_is_changed_only_if_nothing_else_fits(cli, monkeypatch, budget, options, size):
    monkeypatch.setattr(tune._Tuner, "_try", trial)
    done = cli("tune", f"--gin_file={SMALL}", "--backend=mirrored", f"--memory_megabytes={budget}")
    advice = done.out.partition("In a gin file:")[2]
    assert [name for name in SAVED if f"Trainer.{name} = True" in advice] == options
    assert f"micro_batch_size = {size}\n" in advice
    assert ("change the result" in advice) == ("shard_embeddings" in options)
