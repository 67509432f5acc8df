import gin
import keras
import pytest

from neurst_like.config import files, load
from support.task_data import small_run


@pytest.fixture(autouse=True, scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEURST_LIKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def configured(tmp_path):
    """Makes a bundled config's task, on small data in `tmp_path / name`."""
    written = {}

    def make(name, *bindings):
        if name not in written:
            written[name] = small_run(name, tmp_path)
        load.load(files.read([f"configs/{name}.gin"], [*written[name], *bindings]))
        return load.build("neurst_like.Trainer").task

    yield make
    gin.clear_config()
