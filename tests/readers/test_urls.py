"""Azure's and Google's own clients, where they are installed, against a server on loopback."""

import base64
import http.server
import threading
import types

import fsspec
import pytest

from neurst_like.errors import ConfigError
from neurst_like.readers import read_text, urls
from neurst_like.readers.files import find
from neurst_like.remote.folder import MissingError, RefusedError, RemoteFolder, StoreError

ACCOUNT = "abfs://data@account.dfs.core.windows.net"
CONTENT = b"one\ntwo\n"
LISTING = f"""<?xml version="1.0" encoding="utf-8"?>
<EnumerationResults ContainerName="data"><Blobs><Blob><Name>texts/a.txt</Name><Properties>
<Etag>1</Etag><Content-Length>{len(CONTENT)}</Content-Length><BlobType>BlockBlob</BlobType>
</Properties><Metadata/></Blob></Blobs><NextMarker/></EnumerationResults>""".encode()


@pytest.fixture
def store(monkeypatch):
    """Has one blob, texts/a.txt. With a `status`, it answers every request with that instead."""
    state = types.SimpleNamespace(status=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, size = state.status or 404, b"", len(CONTENT)
            headers = {"ETag": '"1"', "x-ms-blob-type": "BlockBlob"}
            if not state.status and "comp=list" in self.path:
                status, body, headers = 200, LISTING, {"Content-Type": "application/xml"}
            elif not state.status and self.path.endswith("/a.txt"):
                status, body = 200, CONTENT
                if self.command == "GET":
                    status, headers["Content-Range"] = 206, f"bytes 0-{size - 1}/{size}"
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        key = base64.b64encode(b"key").decode()
        azure = {"connection_string": f"AccountName=a;AccountKey={key};BlobEndpoint={address}/a"}
        google = {"token": "anon", "project": "none", "endpoint_url": address}
        monkeypatch.setitem(fsspec.config.conf, "abfs", azure)
        monkeypatch.setitem(fsspec.config.conf, "gs", google)
        # Its other client would ask Google itself what kind of bucket this is.
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        yield state
        server.shutdown()


@pytest.mark.parametrize("path", ["/texts/a.txt", "/texts", ""])
def test_a_blob_on_azure_is_read_and_keeps_its_account(store, path):
    pytest.importorskip("adlfs")
    assert [file.path for file in find(ACCOUNT + path)] == [f"{ACCOUNT}/texts/a.txt"]
    assert len(read_text(ACCOUNT + path)) == 2
    assert RemoteFolder(f"{ACCOUNT}/texts/a.txt").names() == set()


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(("client", "url"), [("adlfs", ACCOUNT), ("gcsfs", "gs://data")])
def test_refused_credentials_are_bad_input_and_no_outage(store, client, url, status):
    pytest.importorskip(client)
    store.status = status
    remote = RemoteFolder(f"{url}/run")
    for request in (remote.is_file, remote.names, lambda: remote.write("a", b"")):
        with pytest.raises(RefusedError, match="credentials"):
            request()
    with pytest.raises(ConfigError, match="credentials"):
        read_text(f"{url}/texts/a.txt")


def test_a_missing_container_is_bad_input_and_a_conflict_is_not(store):
    pytest.importorskip("adlfs")
    with pytest.raises(MissingError, match="bucket exists"):
        RemoteFolder(f"{ACCOUNT}/run").write("a", b"")
    store.status = 409
    with pytest.raises(StoreError) as raised:
        RemoteFolder(f"{ACCOUNT}/run").write("a", b"")
    assert not isinstance(raised.value, ConfigError)


def test_what_those_clients_give_is_understood_without_them():
    lone = types.SimpleNamespace(find=lambda path, detail: [path], info=lambda key: {"size": 1})
    assert urls.find(lone, "data/a") == {"data/a": {"size": 1}}
    assert urls.url_of(None, "data/b/c", ACCOUNT, "data") == f"{ACCOUNT}/b/c"
    refusals = [OSError("Forbidden: b/data/o")]
    refusals += [type("Failure", (Exception,), {name: 401})() for name in ("status_code", "code")]
    assert all(map(urls.is_refusal, refusals))
    assert not any(map(urls.is_refusal, [OSError("Connection reset"), TimeoutError()]))
