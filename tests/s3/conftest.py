import os

import pytest
from minio_server import BUCKET, NoMinioError, minio_server
from s3_proxy import proxy_to

from rl_checkpoint import config
from rl_checkpoint.format import keys


@pytest.fixture(scope="session")
def minio():
    pytest.importorskip("obstore")
    try:
        with minio_server() as server:
            yield server
    except NoMinioError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def environment(minio, monkeypatch):
    """Only this server's endpoint and keys, and short pauses between retries."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        config, "CLOUD_BACKOFF", config.CLOUD_BACKOFF._replace(first=0.001, longest=0.002, retries=8)
    )


@pytest.fixture
def url():
    return f"s3://{BUCKET}/{keys.token()}"


@pytest.fixture
def proxy(minio, environment, monkeypatch):
    with proxy_to(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
