"""What tells one job of a user's from another."""

import functools
import sys
from pathlib import Path

import pytest

from neurst_like.launch import identity
from neurst_like.launch.hosts.joining import difference, terms
from neurst_like.launch.job import Job

CHECKOUT = {
    "job.gin": "import mine.task\nHF_TOKEN = 'hush-hush'\nDATA = 'here'\nTrainer.seed = 1\n",
    "script.py": "import numpy\nfrom mine import task\n",
    "mine/__init__.py": "",
    "mine/task.py": "import os\ndef build():\n    from .parts.deep import loss\n",
    "mine/parts/deep/loss.py": "from ... import shared\nimport beside\n",
    "mine/shared.py": "raise SystemExit\n",
    "beside.py": "def broken(:\n",
    "unused.py": "",
}
CONFIG = functools.partial(identity.of_config, ["job.gin"], [])
SCRIPT = functools.partial(identity.of_script, "script.py", False, ["--rate=1"])
MODULE = functools.partial(identity.of_script, "script", True, [])


@pytest.fixture
def terms_in(tmp_path_factory, monkeypatch):
    """The terms of a job in a new checkout that has these changes. None removes a file."""

    def make(read, changes=()):
        monkeypatch.chdir(tmp_path_factory.mktemp("checkout"))
        for name, text in (CHECKOUT | dict(changes)).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if text is not None:
                Path(name).write_bytes(text.encode())
        return terms(Job("horovod", 2, "a:b", Path(), identity=read))

    return make


@pytest.mark.parametrize("read", [CONFIG, SCRIPT, MODULE])
@pytest.mark.parametrize(
    "module", ["mine", "mine.task", "mine.parts.deep.loss", "mine.shared", "beside"]
)
def test_a_change_in_any_module_that_the_job_imports_is_named(terms_in, read, module):
    file = "mine/__init__.py" if module == "mine" else f"{module.replace('.', '/')}.py"
    found = difference(terms_in(read), terms_in(read, {file: CHECKOUT[file] + "RATE = 2\n"}))
    assert found == f"its module {module} differs from the job's"
    assert "mine" not in sys.modules


@pytest.mark.parametrize("read", [CONFIG, SCRIPT])
def test_another_folder_other_files_and_other_line_endings_are_the_same_job(terms_in, read):
    windows = {name: text.replace("\n", "\r\n") for name, text in CHECKOUT.items()}
    changes = windows | {"unused.py": "RATE = 2", "new.py": "", "beside.py": None}
    assert difference(terms_in(read), terms_in(read, changes)) is None


def test_installed_packages_are_not_read(terms_in):
    assert not {"module numpy", "module os"} & terms_in(SCRIPT)["code"].keys()


@pytest.mark.parametrize("binding", ["DATA = 'there'", "Trainer.exact = True"])
def test_a_binding_is_named_and_its_value_is_not_sent(terms_in, binding):
    ours, theirs = terms_in(CONFIG), terms_in(lambda: identity.of_config(["job.gin"], [binding]))
    assert difference(ours, theirs) == f"its binding of {binding.split()[0]} differs from the job's"
    assert "here" not in repr(ours)


def test_each_host_may_have_a_token_of_its_own(terms_in):
    theirs = terms_in(lambda: identity.of_config(["job.gin"], ["HF_TOKEN = 'another one'"]))
    assert difference(terms_in(CONFIG), theirs) is None


def test_a_scripts_text_and_arguments_count(terms_in):
    ours = terms_in(SCRIPT)
    assert "its script differs" in difference(ours, terms_in(SCRIPT, {"script.py": "import os"}))
    other = functools.partial(identity.of_script, "script.py", False, ["--rate=2"])
    assert "arguments for the script differs" in difference(ours, terms_in(other))


def test_a_variable_that_decides_how_the_engine_cuts_a_sum_must_be_alike(monkeypatch):
    job = Job("byteps", 2, "a:b", Path())
    monkeypatch.delenv("BYTEPS_PARTITION_BYTES", raising=False)
    ours = terms(job)
    monkeypatch.setenv("BYTEPS_PARTITION_BYTES", "4096")
    found = difference(ours, terms(job))
    assert found == "its BYTEPS_PARTITION_BYTES is 4096, and the job's is not set"
