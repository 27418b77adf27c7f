"""A MinIO server on loopback, for tests and benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

BUCKET = "rollouts"
_INSTALLED = Path(__file__).parents[1] / ".venv/minio/bin"
_START_SECONDS = 60


class NoMinioError(Exception):
    pass


class Minio(NamedTuple):
    port: int
    environment: dict[str, str]
    """The variables with which a client reaches `s3://{BUCKET}`."""


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        finally:
            connection.close()
    return False


@contextmanager
def minio_server(parent=None):
    """A server with one empty bucket. Its files lie in a temporary directory, under `parent` if given."""
    program = shutil.which("minio") or shutil.which("minio", path=_INSTALLED)
    if program is None:
        raise NoMinioError("minio is neither on PATH nor in .venv/minio/bin: `make minio` installs it")
    port, key, secret = _free_port(), secrets.token_hex(8), secrets.token_hex(16)
    with tempfile.TemporaryDirectory(dir=parent) as home, open(f"{home}/log", "w+") as log:
        os.makedirs(f"{home}/data/{BUCKET}")
        settings = {
            "HOME": home,
            "MINIO_ROOT_USER": key,
            "MINIO_ROOT_PASSWORD": secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{home}/data"]
        server = subprocess.Popen(command, env=settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"minio did not start: {Path(log.name).read_text()}")
                time.sleep(0.05)
            environment = {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            yield Minio(port, environment)
        finally:
            server.kill()
            server.wait()
