"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import hmac
import os
import re
import secrets
import subprocess
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.client import HTTPConnection
from pathlib import Path

from minio_server import BUCKET

PROGRAM = Path(__file__).parents[2] / ".venv/azurite/node_modules/.bin/azurite-blob"
ACCOUNT = "trainers"


def _make_container(port, key):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    signed = "\n".join([*lines, f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}", "restype:container"])
    signature = base64.b64encode(hmac.digest(key, signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("PUT", f"/{ACCOUNT}/{BUCKET}?restype=container", headers=headers)
        assert connection.getresponse().status == 201


@contextmanager
def azurite_server():
    """Yields the variables with which a client reaches the empty container `az://{BUCKET}`."""
    key = secrets.token_bytes(32)
    text = base64.b64encode(key).decode()
    command = [PROGRAM, "--blobHost=127.0.0.1", "--blobPort=0", "--inMemoryPersistence", "--silent"]
    settings = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{text}"}
    with subprocess.Popen([*command, "--disableTelemetry"], env=settings, stdout=subprocess.PIPE) as server:
        try:
            port = next(
                int(found[1]) for line in server.stdout if (found := re.search(rb"listens on .*:(\d+)", line))
            )
            _make_container(port, key)
            yield {
                "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
                "AZURE_STORAGE_ACCOUNT_KEY": text,
                "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
            }
        finally:
            server.kill()
