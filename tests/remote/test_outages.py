import pytest
import s3fs
from remote.runs import arrays_of, eventually, files_of, save, store_of

from neurst_like.errors import Stopped, TrainingError
from neurst_like.remote import staging
from neurst_like.remote.mirror import published


def test_an_outage_during_a_save_harms_nothing_and_is_retried(run, proxy):
    with run.job(keep=1) as folder:
        save(folder, 1, keep=1)
        eventually(lambda: run.steps() == [1])
        proxy.cut_at = b"checkpoints/2/manifest.json"
        save(folder, 2, keep=1)
        arrays = arrays_of(folder, 2)
        (folder / "model.keras").write_text("model")
        eventually(lambda: run.warnings)
        assert run.steps() == [1]
        assert arrays in run.names()
        assert "model.keras" not in run.names()
        save(folder, 3, keep=1)
        last = files_of(folder, 3)
        proxy.mend()
        eventually(lambda: len(run.warnings) == 2)
    assert "Training goes on" in run.warnings[0]
    assert {key for key in run.names() if "/" in key} == last


def test_an_outage_past_the_end_names_the_local_copy_which_the_next_job_uploads(run, proxy):
    with pytest.raises(TrainingError, match="not up to date") as caught, run.job() as folder:
        save(folder, 1)
        eventually(lambda: run.steps() == [1])
        proxy.cut_at = b"checkpoints/2/"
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


def unfinished_uploads(s3):
    found = s3.client.list_multipart_uploads(Bucket=s3.name)
    return sorted(upload["Key"] for upload in found.get("Uploads", []))


def test_the_parts_of_an_upload_that_an_outage_cut_off_are_removed(run, s3, proxy, monkeypatch):
    monkeypatch.setattr(s3fs.core, "calculate_chunksize", lambda *_, **__: 5 << 20)
    with run.job() as folder:
        proxy.cut_at = b"partNumber=2"
        (folder / ".partial-big").write_bytes(bytes(11 << 20))
        (folder / ".partial-big").rename(folder / "big")
        eventually(lambda: run.warnings)
        assert unfinished_uploads(s3) == ["run/big"]
        proxy.mend()
    assert len(run.read("big")) == 11 << 20
    assert unfinished_uploads(s3) == []


def test_the_parts_that_a_killed_job_left_are_removed_and_no_others(run, s3):
    for key in ("run/checkpoints/1/a", "run-2/a", "out/model.keras", "out/other"):
        s3.client.create_multipart_upload(Bucket=s3.name, Key=key)
    with run.job(), published(f"{s3.url}/out/model.keras") as made:
        made.touch()
    assert unfinished_uploads(s3) == ["out/other", "run-2/a"]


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
        (staging / arrays_of(staging, 5)).write_text("rot")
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


@pytest.mark.parametrize(("seed", "is_same"), [(1, True), (2, False)])
def test_a_fact_that_only_one_release_records_makes_no_other_run(tmp_path, seed, is_same):
    save(tmp_path / "old", 1, identity={"seed": 1})
    save(tmp_path / "new", 2, identity={"seed": seed, "loss": "mse"})
    assert staging._is_same_run(tmp_path / "new", 2, tmp_path / "old", 1) is is_same
