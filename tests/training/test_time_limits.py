import pytest

from neurst_like.errors import ConfigError
from support.commands import metrics, result, saved_steps, train
from support.groups import ENGINES, quick_with

AT_ONCE = 1e-9
SPARSELY = "Trainer.checkpoint_steps = 1000", "Trainer.keep_checkpoints = 100"


@pytest.fixture
def unbroken(cli, tmp_path):
    def hash_of(*bindings):
        assert cli(*train(tmp_path / "unbroken", *bindings)).status == 0
        return result(tmp_path / "unbroken")["weights_sha256"]

    return hash_of


@quick_with("horovod", among=ENGINES)
def test_a_run_with_max_minutes_ends_with_the_unbroken_hash(cli, tmp_path, unbroken, backend):
    bindings = "Trainer.train_steps = 3", *SPARSELY
    limit = f"Trainer.max_minutes = {AT_ONCE}"
    command = train(tmp_path / "run", *bindings, limit, backend=backend, replicas=2)
    for step in (1, 2):
        done = cli(*command)
        assert done.status == 75
        assert f"Stopped by max_minutes at step {step}, with a checkpoint saved." in done.err
    assert cli(*command).status == 0
    assert result(tmp_path / "run")["weights_sha256"] == unbroken(*bindings)
    times = [line["elapsed_seconds"] for line in metrics(tmp_path / "run")]
    assert 0 < times[0] < times[1] < times[2]


@pytest.mark.parametrize(
    "binding",
    [
        "Trainer.callbacks = [@RateByCalls()]",
        pytest.param("Trainer.shard_optimizer = True", marks=pytest.mark.cluster),
    ],
)
def test_the_chiefs_clock_makes_all_save_and_changes_nothing(cli, tmp_path, unbroken, binding):
    run = tmp_path / "run"
    bindings = (
        *SPARSELY,
        binding,
        "Trainer.optimizer = 'adam'",
        "Trainer.summary_steps = 100",
        "Trainer.eval_steps = 5",
    )
    often = f"Trainer.checkpoint_minutes = {AT_ONCE}"
    done = cli(*train(run, *bindings, often, backend="horovod", replicas=2))
    assert done.status == 0, done.err
    assert saved_steps(run) == list(range(1, 17))
    assert result(run)["weights_sha256"] == unbroken(*bindings)


def test_limits_that_are_not_reached_do_nothing(tmp_path):
    trainer(checkpoint_minutes=60, max_minutes=60).train(tmp_path)
    assert saved_steps(tmp_path) == [4]


def test_limits_that_would_lose_work_or_change_the_result_are_refused():
    from neurst_like.step.reducers.local_steps import LocalSteps

    with pytest.raises(ConfigError, match=r"max_minutes.*model_dir"):
        trainer(max_minutes=1).train()
    with pytest.raises(ConfigError, match="Use checkpoint_steps"):
        trainer(checkpoint_minutes=1, compression=LocalSteps()).train()
    with pytest.raises(ConfigError, match="max_minutes must be a positive number"):
        trainer(max_minutes=0).train()


def trainer(**settings):
    from neurst_like import SupervisedTask, Trainer
    from support.project import small_data, small_model

    return Trainer(SupervisedTask(small_model, "mse", small_data()), train_steps=4, **settings)
