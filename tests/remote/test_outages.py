import pytest
from remote.runs import eventually, save, store_of

from neurst_like.errors import Stopped, TrainingError


def test_an_outage_during_a_save_harms_nothing_and_is_retried(run, proxy):
    with run.job(keep=1) as folder:
        save(folder, 1, keep=1)
        eventually(lambda: run.steps() == [1])
        proxy.cut_at = b"checkpoints/2/manifest.json"
        save(folder, 2, keep=1)
        (folder / "model.keras").write_text("model")
        eventually(lambda: run.warnings)
        assert run.steps() == [1]
        assert "checkpoints/2/arrays.bin" in run.names()
        assert "model.keras" not in run.names()
        save(folder, 3, keep=1)
        proxy.mend()
        eventually(lambda: len(run.warnings) == 2)
    assert "Training goes on" in run.warnings[0]
    assert {key for key in run.names() if "/" in key} == {
        "checkpoints/3/arrays.bin",
        "checkpoints/3/manifest.json",
    }


def test_an_outage_past_the_end_names_the_local_copy_which_the_next_job_uploads(run, proxy):
    with pytest.raises(TrainingError, match="not up to date") as caught, run.job() as folder:
        save(folder, 1)
        eventually(lambda: run.steps() == [1])
        proxy.cut_at = b"checkpoints/2/arrays.bin"
        save(folder, 2)
        eventually(lambda: proxy.down)
        (folder / "metrics.jsonl").write_text("up to 2")
        raise Stopped("saved")
    assert caught.value.exit_status == 1
    assert str(folder) in str(caught.value)
    assert run.steps() == [1]
    proxy.mend()
    with run.job() as folder:
        assert store_of(folder).latest(print).step == 2
    assert run.steps() == [1, 2]
    assert run.read("metrics.jsonl") == b"up to 2"


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [("nothing", [1, 5]), ("removed", []), ("overtaken", [9]), ("other config", [2]), ("rot", [1])],
)
def test_a_local_checkpoint_is_kept_only_if_it_is_ahead_in_the_same_run(
    memory, tmp_path, monkeypatch, meanwhile, expected
):
    with pytest.raises(RuntimeError), memory.job() as staging:
        save(staging, 1)
        raise RuntimeError
    save(staging, 5)
    if meanwhile == "removed":
        memory.remove()
    elif meanwhile == "rot":
        (staging / "checkpoints/5/arrays.bin").write_text("rot")
    elif meanwhile != "nothing":
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("NEURST_LIKE_CACHE", str(tmp_path / "elsewhere"))
            with memory.job() as folder:
                save(folder, *expected, identity="same" if meanwhile == "overtaken" else "other")
    with memory.job() as folder:
        assert store_of(folder).steps() == expected


def test_a_checkpoint_removed_from_the_store_does_not_come_back(memory):
    with pytest.raises(RuntimeError), memory.job() as folder:
        save(folder, 1)
        save(folder, 2)
        raise RuntimeError
    memory.remove("checkpoints/2")
    with memory.job() as folder:
        assert store_of(folder).steps() == [1]
