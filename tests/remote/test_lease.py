import json
import subprocess
import sys
import time

import pytest
from remote.runs import eventually, save

from neurst_like.errors import ConfigError, TrainingError
from neurst_like.remote import lease


@pytest.mark.parametrize("cache", ["cache", "elsewhere"])
def test_a_second_job_is_refused_and_the_first_goes_on(memory, tmp_path, monkeypatch, cache):
    with memory.job() as folder:
        monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / cache))
        with pytest.raises(ConfigError, match="Another job") as caught, memory.job():
            pass
        assert memory.url in str(caught.value)
        save(folder, 1)
    assert memory.steps() == [1]


def test_a_dead_jobs_lease_ends_at_once_on_its_host_and_in_time_elsewhere(memory):
    with memory.job():
        (name,) = (key for key in memory.names() if key.startswith(".leases"))
        left = json.loads(memory.read(name))
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        left |= {"pid": dead.pid, "staging": "/another/cache"}
    memory.write(name, json.dumps(left | {"pid_space": "far", "host": "far"}).encode())
    with pytest.raises(ConfigError, match=r"on far\).*lease ends in \d+ s"), memory.job():
        pass
    for content in (left, left | {"pid_space": "far", "expires": time.time() - 1}):
        memory.write(name, json.dumps(content).encode())
        with memory.job():
            assert name not in memory.names()


def test_an_idle_job_keeps_its_lease(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LIFE_SECONDS", 0.5)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    with memory.job():
        time.sleep(0.6)
        monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / "elsewhere"))
        with pytest.raises(ConfigError, match="Another job"), memory.job():
            pass


def test_a_job_that_has_lost_its_lease_uploads_nothing(memory):
    with pytest.raises(TrainingError, match="taken over") as caught, memory.job() as folder:
        memory.remove(".leases")
        save(folder, 1)
        (folder / "metrics.jsonl").write_text("late")
        eventually(lambda: memory.warnings)
    assert str(folder) in str(caught.value)
    assert memory.names() == {".run-id"}
