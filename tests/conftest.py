import compileall
import gc
import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from neurst_like.launch.local import kernels
from neurst_like.launch.local.fork_server import shared_fork_server

os.environ.update(kernels.fastest())  # So that runs in this process match launched ones.
# A shell starts a background job with Ctrl-C ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis would take examples from the constants in our source. That costs a minute, and any
# edit would change what the seeded tests try.
providers.is_local_module_file = lambda path: False


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile our source anew."""
    for folder in ("neurst_like", "backends", "tasks", "tests/support"):
        compileall.compile_dir(session.config.rootpath / folder, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk the million objects of TensorFlow's import.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a group of processes, or else a module, go to one xdist worker."""
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        shared = hasattr(item.module, "outcome") and {"backend", "replicas"} <= given.keys()
        name = f"{given['backend']}-{given['replicas']}" if shared else item.module.__name__
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > float(os.environ.get("CI_DEADLINE", "inf")):  # See .ci/run.
        pytest.skip("CI's time is up")


@pytest.fixture(scope="session", autouse=True)
def _one_import_for_all_jobs():
    """Workers can import `support`, and every job forks from one import of TensorFlow."""
    with pytest.MonkeyPatch.context() as patch, shared_fork_server():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("NEURST_LIKE_SECRET", "only for tests")  # Or a job makes one in the real home.
        patch.delenv("TF_CONFIG", raising=False)
        yield


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status and both outputs."""
    from neurst_like.cli.main import main
    from support.commands import Finished

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Finished(status, *capsys.readouterr())

    return run
