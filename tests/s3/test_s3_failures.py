import random
import socket
import traceback

import pytest
from s3_proxy import proxy_to

from rl_checkpoint import Checkpointer, StorageError, config, open_sink
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.sinks import open_folder

SHIPPED_BACKOFF = config.CLOUD_BACKOFF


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
    assert fault.fired == config.CLOUD_BACKOFF.retries + 1


@pytest.mark.parametrize("write", ["put", "create"])
def test_a_conditional_write_is_retried_after_a_reset(url, proxy, write):
    folder, fault = open_folder(url), proxy.inject("reset", "PUT", "/name", times=2)
    getattr(folder, write)("name", [b"x"])
    assert fault.fired == 2 and folder.get("name") == b"x"

    fault = proxy.inject("reset", "PUT", "/other")
    with pytest.raises(StorageError, match="reset by peer"):
        getattr(folder, write)("other", [b"x"])
    assert fault.fired == config.CLOUD_BACKOFF.retries + 1


def test_a_silent_server_is_given_up_on(url, proxy, monkeypatch):
    monkeypatch.setattr(config, "CLOUD_READ_TIMEOUT", 0.03)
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


def test_the_retries_fill_their_window():
    assert SHIPPED_BACKOFF.first * SHIPPED_BACKOFF.retries > config.CLOUD_RETRY_TIMEOUT


@pytest.mark.parametrize("action", [503, 409, "reset"])
def test_a_long_outage_is_ridden_out_until_the_window_ends(url, proxy, monkeypatch, action):
    monkeypatch.setattr(
        config, "CLOUD_BACKOFF", config.CLOUD_BACKOFF._replace(retries=SHIPPED_BACKOFF.retries)
    )
    fault = proxy.inject(action, "PUT", "/name", times=40)
    assert open_folder(url).create("name", [b"x"]) and fault.fired == 40
    monkeypatch.setattr(config, "CLOUD_RETRY_TIMEOUT", 0.05)
    fault = proxy.inject(action, "PUT", "/other")
    with pytest.raises(StorageError):
        open_folder(url).create("other", [b"x"])
    assert 0 < fault.fired < SHIPPED_BACKOFF.retries


def test_a_download_that_breaks_after_the_window_goes_on(url, proxy, monkeypatch):
    data = random.Random(0).randbytes(7 << 20)
    open_folder(url).put("big", [data])
    monkeypatch.setattr(config, "CLOUD_RETRY_TIMEOUT", 0.1)
    fault = proxy.inject("late cut", "GET", "/big", times=2)
    assert open_folder(url).get("big") == data and fault.fired == 2


@pytest.mark.parametrize(("size", "request_part"), [(7 << 20, "/big"), (9 << 20, "partNumber=1")])
def test_a_slow_upload_is_not_taken_for_silence(url, proxy, monkeypatch, size, request_part):
    monkeypatch.setattr(config, "CLOUD_READ_TIMEOUT", 0.5)
    fault = proxy.inject(0.7, "PUT", request_part)
    open_folder(url).put("big", [bytes(size)])
    assert fault.fired == 1 and len(open_folder(url).get("big")) == size


def test_aws_profile_gives_the_keys_and_the_endpoint(url, minio, tmp_path, monkeypatch):
    pytest.importorskip("botocore")
    names = ("aws_access_key_id", "aws_secret_access_key")
    keys = "".join(f"{name} = {minio.environment[name.upper()]}\n" for name in names)
    (tmp_path / "keys").write_text(f"[lab]\n{keys}")
    endpoint = minio.environment["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(
        f"[profile lab]\nservices = x\n[services x]\ns3 =\n  endpoint_url = {endpoint}\n[profile bare]"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in names:
        monkeypatch.delenv(name.upper())
    for profile, cause in [("absent", "absent. could not be found"), ("bare", "has no credentials")]:
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(StorageError, match=cause):
            open_sink(url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with Checkpointer(url) as run:
        run.save(1, state={"cursor": 8})
    assert Checkpointer(url, read_only=True).restore().state == {"cursor": 8}


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        ("s3", "AWS_SESSION_TOKEN", "hush\r"),
        ("s3", "AWS_ENDPOINT_URL", "http://127.0.0.1:90000"),
        ("gs", "GOOGLE_BEARER_TOKEN", "hush\n"),
        ("gs", "GOOGLE_SERVICE_ACCOUNT", '{"private_key": "hush"}'),
    ],
)
def test_a_mistyped_setting_is_named_and_not_shown(minio, monkeypatch, scheme, name, value):
    monkeypatch.setenv("GOOGLE_BASE_URL", minio.environment["AWS_ENDPOINT_URL"])
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidValueError, match=name) as caught:
        open_sink(f"{scheme}://bucket/run")
    assert "hush" not in str(caught.value)
