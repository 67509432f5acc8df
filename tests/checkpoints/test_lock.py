import pytest

from neurst_like.checkpoints.lock import locked
from neurst_like.errors import Crash


@pytest.mark.parametrize(
    ("existed", "written", "message", "stays"),
    [
        (False, "logs", "A bad setting.", False),
        (False, "logs", "See {folder}/logs.", True),
        (False, "checkpoints", "A bad setting.", True),
        (True, "logs", "A bad setting.", True),
    ],
)
def test_a_failure_removes_only_a_new_folder_of_no_use(tmp_path, existed, written, message, stays):
    folder = tmp_path / "run"
    if existed:
        folder.mkdir()
    with pytest.raises(Crash), locked(folder):
        (folder / written).mkdir()
        raise Crash(message.format(folder=folder))
    assert folder.exists() == stays
