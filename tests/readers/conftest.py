import pytest

from support.s3 import s3, s3_server  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(folder))
    return folder
