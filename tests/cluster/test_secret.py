import concurrent.futures

import pytest

from neurst_like.cluster import secret
from neurst_like.errors import ConfigError


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("NEURST_LIKE_SECRET", "")
    return tmp_path / "neurst-like/secret"


def test_the_variable_wins_and_makes_no_file(file, monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_SECRET", "from a file\n")
    assert (secret.of_user(), file.exists()) == ("from a file", False)


def test_hosts_that_start_together_make_one_private_file(file):
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        (made,) = set(threads.map(lambda _: secret.of_user(), range(16)))
    assert (len(made), list(file.parent.iterdir())) == (64, [file])
    assert [path.stat().st_mode & 0o777 for path in (file, file.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("text", "mode", "phrase"), [("known", 0o644, "chmod 600"), ("\n", 0o600, "is empty")]
)
def test_a_file_that_keeps_no_secret_is_refused(file, text, mode, phrase):
    secret.of_user()
    file.write_text(text)
    file.chmod(mode)
    with pytest.raises(ConfigError, match=phrase):
        secret.of_user()


def test_a_home_that_cannot_be_written_names_the_variable(file):
    file.parent.touch()
    with pytest.raises(ConfigError, match="Set NEURST_LIKE_SECRET"):
        secret.of_user()
