"""The installer end to end, with real pip, on a toy engine in scratch environments."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import time
import venv
from pathlib import Path

import pytest

TOY_ENGINE = Path(__file__).with_name("toy_engine.py")
MEND = "; run: python -m neurst_like install toy"
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "toy_engine"\nbackend-path = ["."]\n'


class Environment:
    """A virtual environment that sees this one's packages, behind a TensorFlow of its own."""

    def __init__(self, root, name, started):
        self.root, self.started = root, started
        venv.create(root / name, symlinks=True)
        self.python = root / name / "bin/python"
        (self.site,) = (root / name).glob("lib/*/site-packages")
        outer = sysconfig.get_path("purelib")
        (self.site / "outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")
        self.pretend("tensorflow", "2.22.0")

    def pretend(self, name, version):
        for old in self.site.glob(f"{name}-*.dist-info"):
            shutil.rmtree(old)
        info = self.site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")

    def start(self, action="install", **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        env |= {
            "TOY": str(self.root),
            "NEURST_LIKE_CACHE": str(self.root / "cache"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.root / "index"),
            "CXX": sys.executable,
            **variables,
        }
        process = subprocess.Popen(
            [self.python, TOY_ENGINE, action],
            env=env,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.started.append(process)
        return process

    def install(self, **variables):
        return finish(self.start(**variables))

    def problem(self, **variables):
        return finish(self.start("problem", **variables))[1].strip()

    def toy_files(self):
        return sorted(path.name for path in self.site.glob("toy*"))

    def events(self):
        file = self.root / "events"
        return file.read_text().split() if file.exists() else []

    def start_until(self, step):
        (self.root / f"hold-{step}").touch()
        process = self.start()
        deadline = time.monotonic() + 120
        while step not in self.events():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        return process


def finish(process):
    output, _ = process.communicate(timeout=120)
    return process.returncode, output


@pytest.fixture
def env(tmp_path):
    (tmp_path / "index").mkdir()
    files = {
        "pyproject.toml": PYPROJECT,
        "toy_engine.py": TOY_ENGINE.read_text(),
        "toy.py": "ANSWER = 41\n",
    }
    with tarfile.open(tmp_path / "index/toy-1.0.tar.gz", "w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"toy-1.0/{name}")
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    started = []
    yield Environment(tmp_path, "first", started)
    for process in started:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def test_one_build_serves_every_later_install(env):
    assert env.problem() == f"toy is not installed{MEND}"
    assert env.install(TOY_BUILD_ERROR="1")[0] == 0
    assert (env.site / "toy.py").read_text() == "ANSWER = 42\n"
    assert env.problem() == "None"
    assert env.install() == (0, "toy is already installed.\n")

    second = Environment(env.root, "second", env.started)
    assert second.install(CXX="no-such-compiler")[0] == 0
    assert second.toy_files() == env.toy_files()
    assert env.events() == ["metadata", "build", "check", "check"]


@pytest.mark.cluster
def test_a_build_for_something_else_is_reported_and_replaced(env):
    env.pretend("toy", "1.0")
    assert env.problem() == f"toy 1.0 was not installed by neurst-like{MEND}"
    assert env.install()[0] == 0
    assert "another version of neurst-like" in env.problem(ANSWER="43")

    env.pretend("tensorflow", "2.23.0rc1")
    assert env.problem() == f"toy was built for TensorFlow 2.22.0, but this is 2.23.0rc1{MEND}"
    assert env.install()[0] == 0
    assert env.problem() == "None"
    assert env.events().count("build") == 2
    assert len(list(env.site.glob("toy-*.dist-info"))) == 1


@pytest.mark.cluster
def test_written_wheels_serve_a_machine_with_no_index_or_cache(env):
    status, output = finish(env.start("wheels"))
    assert status == 0
    assert env.toy_files() == []

    shutil.rmtree(env.root / "cache")
    _, *advice = output.splitlines()[-1].split()
    subprocess.run([env.python, *advice], check=True)
    assert (env.site / "toy.py").read_text() == "ANSWER = 42\n"
    assert env.problem() == "None"


def test_a_release_with_the_wrong_hash_never_runs(env):
    status, output = env.install(PIN="0" * 64)
    assert status == 1
    assert "DO NOT MATCH THE HASHES" in output
    assert env.events() == []
    assert env.toy_files() == []


def test_a_missing_compiler_is_named_before_any_download(env):
    status, output = env.install(CXX="no-such-compiler")
    assert status == 2
    assert "no-such-compiler" in output and "apt-get install g++ make" in output
    assert env.events() == []


def test_a_cache_that_cannot_be_made_names_the_variable(env):
    status, output = env.install(NEURST_LIKE_CACHE=str(env.root / "index/toy-1.0.tar.gz"))
    assert status == 2
    assert "NEURST_LIKE_CACHE" in output


def test_a_failed_build_shows_its_first_error_and_keeps_the_log(env):
    (env.root / "break-build").touch()
    status, output = env.install()
    assert status == 1
    assert "toy.cc:1: error: no such thing" in output
    assert "more output" in Path(re.search(r"The log is (\S+);", output)[1]).read_text()
    assert not list(env.root.glob("cache/**/*.whl"))


def test_a_failed_check_leaves_nothing_installed(env):
    (env.root / "break-check").touch()
    status, output = env.install()
    assert status == 1
    assert "The sum was wrong." in output
    assert env.toy_files() == []


@pytest.mark.cluster
def test_a_killed_build_is_cleared_away_and_started_again(env):
    process = env.start_until("build")
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    assert env.toy_files() == []

    (env.root / "hold-build").unlink()
    assert env.install()[0] == 0
    assert env.problem() == "None"
    assert not list(env.root.glob("cache/engines/*/work-*"))


@pytest.mark.cluster
def test_a_build_stays_unchecked_until_its_check_has_passed(env):
    process = env.start_until("check")
    process.kill()
    finish(process)

    (env.root / "hold-check").unlink()
    assert env.install()[0] == 0
    assert env.events() == ["metadata", "build", "check", "check"]


@pytest.mark.cluster
def test_ctrl_c_during_the_check_removes_the_build(env):
    process = env.start_until("check")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] != 0
    assert env.toy_files() == []


@pytest.mark.cluster
def test_concurrent_installs_build_and_check_once(env):
    first = env.start_until("build")
    second = env.start()
    assert "Waiting for another install" in second.stdout.readline()
    (env.root / "hold-build").unlink()
    assert [finish(first)[0], finish(second)[0]] == [0, 0]
    assert env.events() == ["metadata", "build", "check"]
    assert env.problem() == "None"
