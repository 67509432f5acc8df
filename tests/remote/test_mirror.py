import hashlib
import shutil
import subprocess

import pytest
import s3fs
from remote.runs import arrays_of, eventually, files_of, save, store_of

from neurst_like.checkpoints import lock
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.store import Store
from neurst_like.cluster.launchers import sagemaker
from neurst_like.errors import ConfigError, Stopped, TrainingError
from neurst_like.remote import background
from neurst_like.remote.folder import RemoteFolder
from neurst_like.remote.mirror import fetched, is_url, working_folder
from neurst_like.remote.staging import Staging


def test_a_local_path_is_used_as_it_is(tmp_path):
    assert is_url("s3://bucket/run")
    assert not is_url("runs/a://b")
    for name in (str(tmp_path), f"file://{tmp_path}"):
        with working_folder(name, 2, print) as folder:
            assert folder == tmp_path


def test_files_and_checkpoints_arrive_as_the_run_goes_and_come_back(run):
    with run.job() as folder, lock.locked(folder):
        (folder / "logs").mkdir()
        (folder / "logs" / "rank [0].log").write_text("one")
        (folder / ".partial-model.keras").write_text("half")
        for step in (9, 10, 11):
            save(folder, step)
            eventually(lambda step=step: step in run.steps())
            subprocess.run(["true"], preexec_fn=lambda: None, check=True)
        assert run.read("logs/rank [0].log") == b"one"
        (folder / "result.json").write_text("{}")
        kept = files_of(folder, 10) | files_of(folder, 11)
    assert not folder.exists()
    assert run.names() == {".run-id", "logs/rank [0].log", "result.json"} | kept
    with run.job() as folder:
        assert store_of(folder).steps() == [11]
        assert store_of(folder).latest(print).arrays["w"][0] == 11
        assert (folder / "result.json").read_text() == "{}"
    assert run.steps() == [10, 11]
    assert not run.warnings


@pytest.mark.parametrize("error", [Stopped("stopped"), RuntimeError("crashed")])
def test_the_checkpoint_is_stored_before_an_error_leaves(memory, monkeypatch, error):
    monkeypatch.setattr(background, "POLL_SECONDS", 60)
    with pytest.raises(type(error), match=str(error)), memory.job() as folder:
        save(folder, 4)
        save(folder, 5)
        raise error
    assert memory.steps() == [4, 5]


def test_the_newest_checkpoint_is_found_beyond_a_thousand_keys(run, s3, tmp_path):
    save(tmp_path, 999)
    for step in range(100, 620):
        for file in ("arrays.bin", "manifest.json"):
            s3.put(f"run/checkpoints/{step}/{file}", b"never read")
    for path in (tmp_path / "checkpoints" / "999").iterdir():
        s3.put(f"run/checkpoints/999/{path.name}", path.read_bytes())
    with run.job() as folder:
        assert store_of(folder).steps() == [999]


def test_an_unfinished_upload_is_no_checkpoint_and_is_removed(memory):
    memory.write("checkpoints/7/arrays.bin", b"half")
    memory.write("best/7/arrays.bin", b"half")
    with memory.job() as folder:
        assert store_of(folder).latest(print) is None
    assert memory.names() == {".run-id"}


def test_a_damaged_checkpoint_is_reported_and_does_not_push_out_a_whole_one(memory):
    with memory.job() as folder:
        save(folder, 10)
        save(folder, 20)
        arrays = arrays_of(folder, 20)
    memory.write(arrays, b"rot")
    with memory.job(keep=1) as folder:
        assert store_of(folder).latest(memory.warnings.append).step == 10
        store_of(folder).go_on_from(10)
        save(folder, 15, keep=1)
    assert "checkpoint 20 is damaged" in memory.warnings[0]
    assert memory.steps() == [15]
    assert memory.read(arrays.replace("/20/", "/20.damaged-1/")) == b"rot"


def test_a_damaged_checkpoint_is_replaced_when_its_step_is_saved_again(memory):
    with memory.job() as folder:
        save(folder, 10)
        save(folder, 20)
    memory.write("checkpoints/20/manifest.json", b"{")
    with memory.job() as folder:
        store_of(folder).go_on_from(10)
        save(folder, 20)
    with fetched(memory.url, checkpoints=True) as copy:
        assert store_of(copy).steps() == [10, 20]
        assert store_of(copy).latest(print).step == 20


def test_a_file_that_the_run_removes_leaves_the_store(memory):
    with memory.job() as folder:
        Store(folder / "best", 1).save(Checkpoint(1, {}, {}))
    with memory.job() as folder:
        Store(folder / "best", 1).save(Checkpoint(2, {}, {}))
        best = {f"best/2/{path.name}" for path in (folder / "best/2").iterdir()}
    assert memory.names() == {".run-id", *best}


def test_emptying_the_cache_under_a_job_removes_nothing_from_the_store(
    memory, tmp_path, monkeypatch
):
    monkeypatch.setattr(background, "POLL_SECONDS", 60)
    memory.write("assets/vocab", b"words")
    with memory.job() as folder:
        shutil.rmtree(tmp_path / "cache")
        save(folder, 1)
    assert memory.read("assets/vocab") == b"words"
    assert memory.steps() == [1]


def test_a_local_checkpoint_without_its_arrays_is_not_committed(memory, monkeypatch):
    monkeypatch.setattr(background, "POLL_SECONDS", 60)
    with pytest.raises(TrainingError, match="checkpoint 1 is damaged"), memory.job() as folder:
        save(folder, 1)
        (folder / arrays_of(folder, 1)).unlink()
    assert memory.steps() == []


def test_a_checkpoint_of_many_files_arrives_whole_though_pruned_meanwhile(memory, monkeypatch):
    upload, write, committed = RemoteFolder.upload, RemoteFolder.write, []

    def overtaken(self, source, name):
        if store_of(folder).steps() == [1]:
            save(folder, 2, keep=1)
            expected.append(files_of(folder, 2))
        upload(self, source, name)

    def commit(self, name, content):
        write(self, name, content)
        if name.endswith("manifest.json"):
            committed.append({n for n in memory.names() if n.startswith(name.rpartition("/")[0])})

    monkeypatch.setattr(background, "POLL_SECONDS", 60)
    monkeypatch.setattr(RemoteFolder, "upload", overtaken)
    monkeypatch.setattr(RemoteFolder, "write", commit)
    with memory.job(keep=1) as folder:
        save(folder, 1, keep=1)
        (folder / "checkpoints/1/z.safetensors").write_text("another writer's")
        expected = [files_of(folder, 1)]
    assert committed == expected
    assert memory.names() == {".run-id", *expected[1]}
    assert not memory.warnings


def test_a_checkpoint_that_is_pruned_before_its_upload_is_passed_over(memory, monkeypatch):
    upload = RemoteFolder.upload

    def overtaken(self, source, name):
        if name == "metrics.jsonl":
            save(folder, 2, keep=1)
        upload(self, source, name)

    monkeypatch.setattr(background, "POLL_SECONDS", 60)
    monkeypatch.setattr(RemoteFolder, "upload", overtaken)
    with memory.job(keep=1) as folder:
        save(folder, 1, keep=1)
        (folder / "metrics.jsonl").touch()
    assert {name.split("/")[1] for name in memory.names() if "/" in name} == {"2"}
    assert memory.steps() == [2]
    assert not memory.warnings


def test_a_missing_bucket_is_refused_and_not_made(s3):
    with pytest.raises(ConfigError, match="bucket"), working_folder("s3://absent/run", 2, print):
        pass
    assert "absent" not in [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]]


def test_bad_or_absent_credentials_are_refused(run, monkeypatch):
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    with pytest.raises(ConfigError, match="credentials"), run.job():
        pass
    s3fs.S3FileSystem.clear_instance_cache()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ConfigError, match="credentials"), run.job():
        pass


def test_a_key_that_is_no_file_name_is_refused(memory, tmp_path):
    memory.write("../outside", b"")
    with pytest.raises(ConfigError, match="can't be the name of a file"), memory.job():
        pass
    assert not list(tmp_path.rglob("outside"))


def test_a_store_with_real_folders_works(tmp_path):
    url = f"local://{tmp_path}/store/run"
    with working_folder(url, 1, print) as folder:
        save(folder, 1)
    shutil.rmtree(tmp_path / "cache")
    with working_folder(url, 1, print) as folder:
        assert store_of(folder).latest(print).step == 1
        save(folder, 2)
    assert [path.name for path in (tmp_path / "store/run/checkpoints").iterdir()] == ["2"]


@pytest.mark.parametrize("inside", ["", "first"])
def test_on_sagemaker_a_run_outlives_its_model_folder_and_ends_in_it(tmp_path, monkeypatch, inside):
    model, durable = tmp_path / "model" / inside, tmp_path / "durable"
    monkeypatch.setenv("SM_MODEL_DIR", str(tmp_path / "model"))
    monkeypatch.setattr(sagemaker, "CHECKPOINTS", durable)
    with working_folder(str(model), 2, print) as folder:
        assert folder == model  # The job has no CheckpointConfig.
    durable.mkdir()
    with working_folder(str(tmp_path / "other"), 2, print) as folder:
        assert folder == tmp_path / "other"

    with pytest.raises(Stopped), working_folder(str(model), 2, print) as folder:
        save(folder, 1)
        raise Stopped("interrupted")
    assert not model.exists()
    with working_folder(str(model), 2, print) as folder, lock.locked(folder):
        assert folder == durable / inside
        assert store_of(folder).steps() == [1]
        for name in ("model.keras", "model.keras.sagemaker-uploaded"):
            (folder / name).write_text("weights")
    assert {path.name: path.read_text() for path in model.iterdir()} == {"model.keras": "weights"}


def test_the_staging_folder_is_private_and_outlasts_a_change_of_password():
    def home(password):
        return Staging(RemoteFolder(f"http://ann:{password}@127.0.0.1/run"), print).home

    assert home("old") == home("new")
    assert home("old").parent.stat().st_mode & 0o777 == 0o700
    # An earlier release named it after the whole URL.
    key = hashlib.sha256(b"http://ann:old@127.0.0.1/run").hexdigest()[:16]
    (earlier := home("old").with_name(key)).mkdir()
    (earlier / "uploaded.json").touch()
    assert home("old") == earlier
