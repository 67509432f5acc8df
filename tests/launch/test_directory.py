"""How the chief's address and the secret get round, under `horovodrun` and the DMLC roles."""

import dataclasses
import threading
from pathlib import Path

import pytest
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from neurst_like.cluster.launchers.membership import SCHEDULER, Membership
from neurst_like.cluster.ports import reserved_addresses
from neurst_like.errors import ConfigError
from neurst_like.launch.hosts.directory import Directory
from neurst_like.launch.job import Job


def directory_of(cluster, replicas=2, **changes):
    cluster = dataclasses.replace(cluster, **changes)
    return Directory(Job("horovod", replicas, "a:b", Path(), cluster=cluster))


@pytest.fixture
def horovodrun(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("NEURST_LIKE_SECRET", "")
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, False) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        yield store, Membership(hosts=2, directory=f"http://127.0.0.1:{store.server_port}")
        store.shutdown()


def test_horovodruns_store_has_the_secret_only_until_all_have_joined(horovodrun, tmp_path):
    store, cluster = horovodrun
    chief, member = directory_of(cluster), directory_of(cluster, index=1)
    with pytest.raises(OSError, match="it has not said"):
        _ = member.secret
    made = chief.secret
    assert (member.secret, len(made)) == (made, 64)
    chief.withdraw_secret()
    assert (member.secret, made in repr(store.cache)) == (made, False)
    assert not list(tmp_path.iterdir())


def test_a_secret_that_the_user_set_never_goes_to_horovodruns_store(horovodrun, monkeypatch):
    store, cluster = horovodrun
    monkeypatch.setenv("NEURST_LIKE_SECRET", "mine")
    assert [directory_of(cluster, index=index).secret for index in (0, 1)] == ["mine"] * 2
    assert not store.cache


def test_the_scheduler_takes_an_address_only_from_its_own_job(monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_SECRET", "mine")
    warnings = []
    with reserved_addresses("127.0.0.1", 1) as (address,):
        cluster = Membership(hosts=2, helpers=(SCHEDULER,), directory=f"http://{address}")
        member = directory_of(cluster, index=1)
        with (
            directory_of(cluster, role=SCHEDULER).served(warnings.append),
            directory_of(cluster).listen_as_chief() as chief,
        ):
            assert member.find_chief() == ("127.0.0.1", [chief.getsockname()[1]])
            with pytest.raises(ConfigError, match="its --replicas is 4"):
                directory_of(cluster, replicas=4).listen_as_chief()
            monkeypatch.setenv("NEURST_LIKE_SECRET", "another")
            for request in (Directory.listen_as_chief, Directory.find_chief):
                with pytest.raises(ConfigError, match="Set NEURST_LIKE_SECRET"):
                    request(directory_of(cluster))
            assert member.find_chief() == ("127.0.0.1", [chief.getsockname()[1]])
    assert len(warnings) == 2
