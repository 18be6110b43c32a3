"""An S3 server on loopback, and settings with which no client reaches any other address."""

import contextlib
import logging
import os
import secrets

import pytest

REGION, KEY = "us-east-1", "made-up"


class Server:
    """moto's. Its objects lie in this process, so they outlast `stop` and `start`."""

    def __init__(self):
        pytest.importorskip("s3fs")
        self._moto, self.port = pytest.importorskip("moto.server"), 0
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()

    def start(self):
        self._server = self._moto.ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    @property
    def client(self):
        return pytest.importorskip("fsspec").filesystem("s3", use_listings_cache=False)

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.client.mkdir(name)
        return f"s3://{name}"

    def open_uploads(self, url):
        return self.client.list_multipart_uploads(url.split("/")[2])


@contextlib.contextmanager
def running_server():
    """Inside, s3:// means this server, here and in child processes."""
    server, fsspec = Server(), pytest.importorskip("fsspec")
    settings = {"endpoint_url": server.variables["AWS_ENDPOINT_URL"], "key": KEY, "secret": KEY}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in server.variables.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", settings)
        patch.setattr("s3fs.S3FileSystem.retries", 1)
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def server():
    with running_server() as running:
        yield running


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def bucket(request, tmp_path, monkeypatch):
    """The URL of an empty one. Nothing may take it for a local folder."""
    store = pytest.importorskip("fsspec").filesystem("memory")
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    if request.param == "s3":
        yield request.getfixturevalue("server").new_bucket()
    else:
        yield "memory://bucket"
        store.store.clear()
    assert not os.listdir(tmp_path / "working")
