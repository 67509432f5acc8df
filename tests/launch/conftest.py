import pytest

from neurst_like.cli.main import main
from support.commands import metrics, result, train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The hash and the metrics of support/small.gin, trained in one go on one process."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(train(folder)) == 0
    return result(folder)["weights_sha256"], metrics(folder)
