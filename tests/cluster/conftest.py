import contextlib

import pytest
from cluster.sites import SECRET, Site

from neurst_like.cli.main import main
from neurst_like.cluster.ports import reserved_addresses
from support.commands import result, train


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The hash of support/small.gin, trained on one process with no launcher."""
    folder = tmp_path_factory.mktemp("reference")
    assert main(train(folder)) == 0
    return result(folder)["weights_sha256"]


@pytest.fixture(autouse=True)
def _the_sites_secret(monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_SECRET", SECRET)


@pytest.fixture
def site(tmp_path):
    """Makes a `Site`, and ends what it has left running."""
    with contextlib.ExitStack() as stack:
        yield lambda *names, **options: stack.enter_context(Site(tmp_path, names, **options))


@pytest.fixture
def coordinator():
    with reserved_addresses("127.0.0.1", 1) as (address,):
        yield address
