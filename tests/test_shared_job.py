"""The harness in which the other tests share a job."""

import pytest

from support.shared_job import of_script

SCRIPT = """
import neurst_like
from support.shared_job import record_script

backend = neurst_like.get_backend()

def before():
    return backend.rank

def on_rank_1():
    return backend.all_reduce(1 / (1 - backend.rank))

def after():
    return backend.all_gather_object(backend.rank)

record_script(backend, [before, on_rank_1, after])
"""


def test_a_case_that_raises_on_one_rank_fails_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("ONLY_CASES", raising=False)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    job = of_script(script, "byteps", 2)
    assert (job["before"], job["after"]) == ([0, 1], [[0, 1]] * 2)
    with pytest.raises(AssertionError, match=r"on_rank_1 failed: .*ZeroDivisionError"):
        job["on_rank_1"]
