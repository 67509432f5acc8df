import pytest

from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.store import Store
from neurst_like.errors import ConfigError
from neurst_like.remote.mirror import fetched, published


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_fetched_without_logs_and_with_the_checkpoints_asked_for(memory):
    url = memory.url
    with published(url) as made:
        for step in (1, 2, 3):
            Store(made / "checkpoints").save(Checkpoint(step, {}, {}))
    for key in ("model.keras", "assets/vocab", "logs/a", "checkpoints/4/arrays.bin"):
        memory.write(key, b"")
    memory.store.pipe_file(f"{memory.root}-2/other", b"")
    with fetched(f"{url}/") as copy:
        assert names(copy) == {"model.keras", "assets/vocab"}
    assert not copy.exists()
    with fetched(url, checkpoints=True, only=["assets"]) as copy:
        assert Store(copy / "checkpoints").steps() == [1, 2, 3]
        assert not (copy / "model.keras").exists()
    with fetched(url, checkpoints=True, newest=2) as copy:
        assert Store(copy / "checkpoints").steps() == [2, 3]


def test_a_file_goes_up_and_comes_back_under_its_name(s3):
    with published(f"{s3.url}/models/base.keras") as made:
        made.write_text("weights")
    with fetched(f"{s3.url}/models/base.keras") as copy:
        assert (copy.name, copy.read_text()) == ("base.keras", "weights")
    s3.put("models/", b"")
    with fetched(f"{s3.url}/models") as copy:
        assert names(copy) == {"base.keras"}


def test_a_block_that_fails_publishes_nothing(s3, tmp_path):
    for path in (f"{s3.url}/out", str(tmp_path / "local" / "out")):
        with pytest.raises(RuntimeError), published(path) as made:
            made.write_text("half")
            raise RuntimeError
    assert not list((tmp_path / "local").iterdir())
    with pytest.raises(ConfigError, match="nothing at"), fetched(f"{s3.url}/out"):
        pass


def test_a_bad_place_is_refused_before_the_work(s3, tmp_path):
    (tmp_path / "file").touch()
    for path in ("s3://absent/out", "s3://", "nosuch://a/b", str(tmp_path / "file" / "out")):
        with pytest.raises(ConfigError), published(path):
            pytest.fail(f"{path} was accepted")


def test_a_local_folder_is_written_over_and_keeps_what_else_it_had(tmp_path):
    target = tmp_path / "export"
    for text in ("old", "new"):
        with published(str(target)) as made:
            (made / "variables").mkdir(parents=True)
            (made / "variables" / "data").write_text(text)
            (made / text).touch()
    assert names(target) == {"old", "new", "variables/data"}
    assert (target / "variables" / "data").read_text() == "new"
    with pytest.raises(ConfigError, match="is a folder"), published(str(target)) as made:
        made.touch()
