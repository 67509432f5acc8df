"""An S3 server on loopback. Import both fixtures into a test module or a conftest."""

import dataclasses
import logging
import os
import uuid

import pytest


@dataclasses.dataclass(frozen=True)
class Bucket:
    name: str
    client: object
    """A boto3 client of the server."""

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, data):
        """Stores an object without HTTP, so that a thousand take a moment."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(self.name, key, data)


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint's URL."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty bucket. The environment, which child processes inherit, points at its server."""
    import boto3
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = Bucket(f"test-{uuid.uuid4().hex}", boto3.Session().client("s3"))
    bucket.client.create_bucket(Bucket=bucket.name)
    yield bucket
    s3fs.S3FileSystem.clear_instance_cache()
