import socket
import traceback

import pytest
from s3_proxy import proxy_to

from rl_checkpoint import Checkpointer, StorageError, config, open_sink
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.sinks import open_folder


def assert_everything_fails(url, match):
    folder = open_folder(url)
    for attempt in (
        lambda: open_sink(url),
        lambda: Checkpointer(url),
        lambda: Checkpointer(url, read_only=True),
        lambda: folder.get("name"),
        lambda: folder.put("name", [b"x"]),
        lambda: folder.create("name", [b"x"]),
        lambda: folder.delete(["name"]),
        folder.names,
    ):
        with pytest.raises(StorageError, match=match):
            attempt()


def test_a_missing_bucket():
    assert_everything_fails("s3://no-such-bucket/run", "NoSuchBucket")


def test_wrong_keys(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert_everything_fails(url, "SignatureDoesNotMatch")


def test_a_dead_server(url, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        assert_everything_fails(url, "refused")


def test_a_404_that_is_not_about_the_key(url, proxy):
    proxy.inject(404)
    assert_everything_fails(url, "Injected")


def test_an_error_does_not_quote_the_whole_reply(url, proxy):
    proxy.inject(403)
    with pytest.raises(StorageError, match="Injected: a fault") as caught:
        open_sink(url)
    assert "<Echo>" not in "".join(traceback.format_exception(caught.value))


def test_retries_are_bounded(url, proxy):
    fault = proxy.inject(503)
    with pytest.raises(StorageError, match="503"):
        open_folder(url).get("name")
    assert fault.fired == config.S3_BACKOFF.retries + 1


@pytest.mark.parametrize("write", ["put", "create"])
def test_a_conditional_write_is_retried_after_a_reset(url, proxy, write):
    folder, fault = open_folder(url), proxy.inject("reset", "PUT", "/name", times=2)
    getattr(folder, write)("name", [b"x"])
    assert fault.fired == 2 and folder.get("name") == b"x"

    fault = proxy.inject("reset", "PUT", "/other")
    with pytest.raises(StorageError, match="reset by peer"):
        getattr(folder, write)("other", [b"x"])
    assert fault.fired == config.S3_BACKOFF.retries + 1


def test_a_silent_server_is_given_up_on(url, proxy, monkeypatch):
    monkeypatch.setattr(config, "S3_READ_TIMEOUT", 0.03)
    fault = proxy.inject("hang")
    with pytest.raises(StorageError):
        open_folder(url).get("name")
    assert fault.fired


@pytest.mark.parametrize("half", [None, "AWS_ROLE_ARN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
def test_without_credentials_no_metadata_is_asked_for(url, minio, monkeypatch, half):
    with proxy_to(minio.port) as metadata:
        asked = metadata.inject(404)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", metadata.url)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        if half:
            monkeypatch.setenv(half, "not enough")
        assert_everything_fails(url, "no S3 credentials")
        assert not asked.fired
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        with pytest.raises(StorageError):
            open_sink(url)
        assert asked.fired, "the stand-in is where the request would have gone"


def test_the_endpoint_for_s3_comes_first(url, minio, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio.environment["AWS_ENDPOINT_URL"] + "/")
    assert open_sink(url).keys() == [] and not proxy.requests


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:{}", "http://127.0.0.1:{} "])
def test_a_bad_endpoint_is_refused(url, minio, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.format(minio.port))
    with pytest.raises(InvalidValueError, match="AWS_ENDPOINT_URL"):
        open_sink(url)
