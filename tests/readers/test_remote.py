import gzip
import http.server
import threading

import pytest
from readers.samples import everything, example, flat, records, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_images, read_table, read_text, read_tfrecords


def test_a_listing_goes_on_past_a_thousand_keys(s3, tmp_path):
    for n in range(1010):
        s3.put(f"set/test/a/{n}.png", b"unread")
    for n, name in enumerate(["train/a/1.png", "train/b/1.png"]):
        s3.put(f"set/{name}", flat(n))
        write(tmp_path / name, flat(n))
    s3.put("set/train/c/", b"")
    assert read_images(f"{s3.url}/set/").fingerprint() == read_images(tmp_path).fingerprint()


def test_files_and_globs_are_read(s3):
    s3.put("a.csv.gz", gzip.compress(b"x,y\n1,2\n"))
    for n in range(2):
        s3.put(f"shards/{n}.tfrecord", records([example(y=n)]))
    assert everything(read_table(f"{s3.url}/a.csv.gz", "y"))[1].tolist() == [2]
    assert everything(read_tfrecords(f"{s3.url}/shards/*.tfrecord", "y")).tolist() == [0, 1]


def test_a_changed_object_is_read_again(s3):
    for word in ("one", "two"):
        s3.put("a.txt", word.encode())
        assert everything(read_text(f"{s3.url}/a.txt")).tolist() == [word]


@pytest.fixture
def web():
    """A server on loopback that gives `web.body` with `web.headers`, and can't send a range."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": len(server.body), **server.headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/a.txt"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "headers",
    [{}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, {"ETag": 'W/"1"'}, {"ETag": '"{}"'}],
    ids=["no validator", "one time", "weak tag", "strong tag"],
)
def test_a_changed_web_page_of_the_same_size_is_read_again(web, headers):
    for word in ("one", "two"):
        web.body, web.headers = word.encode(), {k: v.format(word) for k, v in headers.items()}
        assert everything(read_text(web.url)).tolist() == [word]


def test_a_missing_key_or_bucket_is_refused(s3):
    for url in (f"{s3.url}/gone", f"{s3.url}-gone/a"):
        with pytest.raises(ConfigError, match="Check the path"):
            read_text(url)
