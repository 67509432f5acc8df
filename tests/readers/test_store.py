import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from readers.samples import everything, write

from neurst_like.cache import cache_root
from neurst_like.errors import ConfigError
from neurst_like.readers import read_table, read_text
from neurst_like.readers.store import cached

RANK = """
import sys, time
from neurst_like.readers.store import cached

def build(folder):
    print("built")
    time.sleep(0.3)
    return 7

assert not {"tensorflow", "keras", "gin", "PIL", "pyarrow", "fsspec"} & set(sys.modules)
print(cached("test", "key", build)[1])
"""


def test_of_ranks_that_start_together_one_builds():
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(rank.communicate(timeout=60)[0] for rank in ranks) == ["7\n", "7\n", "built\n7\n"]


def test_a_failed_build_leaves_nothing_to_be_read():
    def fail(folder):
        write(folder / "half", "x")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("test", "key", fail)
    folder, value = cached("test", "key", lambda _: 1)
    assert (value, (folder / "half").exists()) == (1, False)


def test_the_fingerprint_follows_content_not_path_or_time(tmp_path):
    path = write(tmp_path / "a", "one\n")
    before, status = read_text(path).fingerprint(), path.stat()
    assert read_text(write(tmp_path / "b", "one\n")).fingerprint() == before
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        os.utime(write(path, "two\n"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert everything(read_text(path)).tolist() == ["two"]
    assert read_text(path).fingerprint() != before


def test_the_cache_follows_the_environment(cache, tmp_path, monkeypatch):
    assert cache_root() == cache
    monkeypatch.delenv("NEURST_LIKE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == tmp_path / "neurst-like"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_root() == tmp_path / ".cache" / "neurst-like"


def test_an_unusable_cache_names_the_setting(tmp_path, monkeypatch):
    path = write(tmp_path / "a", "text")
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(path))
    with pytest.raises(ConfigError, match="Set NEURST_LIKE_CACHE"):
        read_text(path)


def test_a_full_cache_names_the_setting_and_keeps_nothing(cache):
    with pytest.raises(ConfigError, match=r"no room in the cache at .*/data.*NEURST_LIKE_CACHE"):
        cached("test", "key", lambda _: Path("/dev/full").write_bytes(b"x"))
    with pytest.raises(ConfigError, match="no room in the cache"):
        cached("test", "key", lambda _: np.zeros(100_000).tofile("/dev/full"))
    assert [path.suffix for path in (cache / "data").iterdir()] == [".lock"]


def test_a_missing_extra_gives_the_install_command_and_csv_needs_none(tmp_path, monkeypatch):
    for module in ("PIL", "fsspec"):
        monkeypatch.setitem(sys.modules, module, None)
    assert len(read_table(write(tmp_path / "a.csv", "a,b\n1,2\n"))) == 1
    with pytest.raises(ConfigError, match="pip install fsspec s3fs"):
        read_table("memory://a.csv")


def test_the_cache_is_private_also_where_an_earlier_release_made_it(tmp_path, monkeypatch):
    monkeypatch.delenv("NEURST_LIKE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = tmp_path / "neurst-like"
    (root / "remote").mkdir(parents=True)
    for folder in (root, root / "remote"):
        folder.chmod(0o755)
    cached("kind", "key", lambda folder: 1)
    assert {(root / name).stat().st_mode & 0o777 for name in ("", "data", "remote")} == {0o700}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder to another user")
def test_a_shared_root_keeps_its_mode_and_another_users_folder_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(root := tmp_path / "shared"))
    (root / "data").mkdir(parents=True)
    root.chmod(0o777)
    os.chown(root / "data", 12345, 12345)
    folder, _ = cached("kind", "key", lambda folder: 1)
    assert folder.parent == root / "data-0"
    assert [path.stat().st_mode & 0o777 for path in (root, folder.parent)] == [0o777, 0o700]
