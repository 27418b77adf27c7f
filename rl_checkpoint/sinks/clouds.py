"""Connects to a bucket of S3, Google Cloud Storage or Azure through the obstore library.

This file has what differs between the clouds: where credentials and endpoints come from, and how errors are
named. It also sets obstore's timeouts and retries. `objects.py` stores blobs through it.

Invariant: no secret gets into a pickle or an error message. Each process reads its own environment.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.runtime import versions

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_URL = re.compile(r"https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[A-Za-z0-9._~/-]*)?")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# With none of these sets of variables complete, obstore asks the EC2 metadata service for keys.
_AWS_CREDENTIALS = (
    _AWS_KEYS,
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
# botocore never returns keys that have less than ten minutes left, so they are good for this long.
_PROFILE_KEYS_LIFETIME = timedelta(minutes=9)
_AZURE_CONNECTION = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
"""obstore's option for each field of an Azure connection string."""

_obstore_pid: int | None = None
"""The id of the process that obstore's threads run in.

They are started once, and a fork does not copy them.
"""


class CloudSettings(NamedTuple):
    """The arguments for obstore's store class. obstore reads all other settings from the environment."""

    config: dict[str, str]
    credential_provider: Callable[[], dict[str, Any]] | None = None


class Cloud(NamedTuple):
    """What differs between the kinds of object store."""

    store: str
    """The name of obstore's class for it."""
    extra: str
    """The extra of this package that installs what it needs."""
    settings: Callable[[], CloudSettings]
    absent: str = "NoSuchKey"
    """The server's error code for an object that is absent from a bucket that exists."""
    condition: str = "If-None-Match"
    """The header that makes a write conditional. It is used only in a message."""


def _checked_url(name: str, url: str) -> str:
    found = _URL.fullmatch(url)
    if not found or int((found[2] or ":0")[1:]) >= 2**16:
        raise InvalidValueError(f"{name} must be unset, or a URL such as https://host:9000")
    return url.rstrip("/")


def _url_in(*variables: str) -> str | None:
    """Returns the URL in the first of these environment variables that is set, or None."""
    return next((_checked_url(name, os.environ[name]) for name in variables if name in os.environ), None)


def _check_header_values(*variables: str) -> None:
    """Rejects a variable that cannot go into an HTTP header, since obstore would panic at it."""
    for name in variables:
        if not re.fullmatch("[ -~]*", os.environ.get(name, "")):
            raise InvalidValueError(f"{name} holds a line end, or another character that it cannot have")


def _without_empty(**values: str | None) -> dict[str, str]:
    return {name: value for name, value in values.items() if value}


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _s3() -> CloudSettings:
    _check_header_values(*_AWS_KEYS, "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
    options = _without_empty(endpoint=_url_in("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    if _is_true("AWS_SKIP_SIGNATURE"):
        return CloudSettings(options)
    if (profile := os.environ.get("AWS_PROFILE")) and not all(map(os.environ.get, _AWS_KEYS)):
        return _aws_profile(profile, options)
    has_credentials = any(all(map(os.environ.get, variables)) for variables in _AWS_CREDENTIALS)
    if not has_credentials and _is_true("AWS_EC2_METADATA_DISABLED"):
        raise StorageError(
            "there are no S3 credentials in this process: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE. AWS_EC2_METADATA_DISABLED rules out an instance's role"
        )
    return CloudSettings(options)


def _aws_profile(name: str, options: dict[str, str]) -> CloudSettings:
    """Reads an AWS profile through botocore.

    obstore reads none, and would use the instance's role instead.
    """
    try:
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.session import Session
    except ImportError:
        raise CheckpointError(
            "AWS_PROFILE is read with botocore: install rl-checkpoint with its extra [s3]"
        ) from None
    session = Session()
    profile = session.get_scoped_config()

    def read_keys() -> dict[str, Any]:
        # A new session reads the files again, which a login tool may have rewritten.
        if (credentials := Session(profile=name).get_credentials()) is None:
            raise StorageError(f"the profile {name!r} of AWS_PROFILE has no credentials")
        frozen = credentials.get_frozen_credentials()
        found = {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
        }
        return found | {"expires_at": datetime.now(UTC) + _PROFILE_KEYS_LIFETIME}

    # Reading the keys now makes an expired login fail here, with botocore's own message.
    read_keys()
    has_region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = None if has_region else profile.get("region")
    endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    endpoint = endpoint and _checked_url(f"the endpoint_url of the profile {name!r}", endpoint)
    return CloudSettings(_without_empty(endpoint=endpoint, region=region) | options, read_keys)


def _gcs() -> CloudSettings:
    _check_header_values("GOOGLE_BEARER_TOKEN")
    for name in ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"):
        # obstore's own error would show the value, which may be a key.
        if name in os.environ and not os.path.exists(os.environ[name]):
            raise InvalidValueError(
                f"{name} must be the path of a file; a key itself goes in GOOGLE_SERVICE_ACCOUNT_KEY"
            )
    return CloudSettings(_without_empty(base_url=_url_in("GOOGLE_BASE_URL")))


def _azure() -> CloudSettings:
    """Reads Azure's settings. obstore ignores a connection string, and would use the machine's identity."""
    _check_header_values("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY")
    pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    options = _without_empty(**{option: fields.get(field) for field, option in _AZURE_CONNECTION.items()})
    if suffix := fields.get("EndpointSuffix"):
        options.setdefault("endpoint", f"https://{fields.get('AccountName')}.blob.{suffix}")
    if "endpoint" in options:
        options["endpoint"] = _checked_url("the connection string's BlobEndpoint", options["endpoint"])
    if "account_name" not in options and not os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        raise StorageError(
            "az:// needs AZURE_STORAGE_ACCOUNT_NAME, or AZURE_STORAGE_CONNECTION_STRING with one"
        )
    return CloudSettings(
        options | _without_empty(endpoint=_url_in("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"))
    )


CLOUDS = {
    "s3": Cloud("S3Store", "s3", _s3),
    "gs": Cloud("GCSStore", "gcs", _gcs, condition="x-goog-if-generation-match"),
    "az": Cloud("AzureStore", "azure", _azure, absent="BlobNotFound"),
}


class UnsupportedError(StorageError):
    """The server does not implement something that the request asked for."""


class BucketClient:
    """The connections to one bucket, opened on first use. Its pickle holds only the scheme and the name."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme = scheme
        self.bucket = bucket
        self.cloud = CLOUDS[scheme]
        self.accepts_conditions = True
        """False once the server has refused a write for being conditional."""
        self.honours_conditions = False
        """True once the server is proven to obey a write's condition."""
        self._settings: CloudSettings | None = None
        self._stores: dict[float, ObjectStore] = {}
        """An obstore client for each read timeout that has been needed."""

    def __reduce__(self) -> tuple[type["BucketClient"], tuple[str, str]]:
        return BucketClient, (self.scheme, self.bucket)

    @contextmanager
    def requesting(self, what: str, request_bytes: int = 0) -> Iterator["ObjectStore"]:
        """Yields obstore's client, and turns its failures into a `StorageError` that says "could not {what}".

        `request_bytes` is the size of the largest request that the block will send.
        """
        global _obstore_pid
        if _obstore_pid not in (None, os.getpid()):
            raise StorageError(
                f"could not {what}: this process was forked from one that had used obstore, which would "
                "hang here. Start it with multiprocessing's 'spawn' or 'forkserver' method"
            )
        try:
            # obstore counts the time spent sending against its read timeout, so a larger request gets more.
            read_timeout = config.CLOUD_READ_TIMEOUT * 2 ** (request_bytes >> 20).bit_length()
            if read_timeout not in self._stores:
                self._stores[read_timeout] = self._connect(read_timeout)
            _obstore_pid = os.getpid()
            yield self._stores[read_timeout]
        except CheckpointError:
            raise
        except Exception as error:
            # The cause is not chained, because a server's reply can quote the request and its session token.
            kind = UnsupportedError if code_of(error) == "NotImplemented" else StorageError
            raise kind(f"could not {what}: {_safe_summary(error)}") from None

    def _connect(self, read_timeout: float) -> "ObjectStore":
        try:
            import obstore.store
        except ImportError as error:
            advice = f"install rl-checkpoint with its extra [{self.cloud.extra}]"
            raise CheckpointError(f"{self.scheme}:// is reached with obstore: {advice}") from error
        versions.check("obstore")
        settings = self._settings = self._settings or self.cloud.settings()
        store: ObjectStore = getattr(obstore.store, self.cloud.store)(
            self.bucket,
            **settings._asdict(),
            client_options={
                "allow_http": any(value.startswith("http://") for value in settings.config.values()),
                "connect_timeout": timedelta(seconds=config.CLOUD_CONNECT_TIMEOUT),
                "read_timeout": timedelta(seconds=read_timeout),
                "timeout": timedelta(seconds=config.CLOUD_REQUEST_TIMEOUT),
            },
            retry_config={
                "max_retries": config.CLOUD_BACKOFF.retries,
                "retry_timeout": timedelta(seconds=config.CLOUD_RETRY_TIMEOUT),
                "backoff": {
                    "init_backoff": timedelta(seconds=config.CLOUD_BACKOFF.first),
                    "max_backoff": timedelta(seconds=config.CLOUD_BACKOFF.longest),
                    "base": config.CLOUD_BACKOFF.factor,
                },
            },
        )
        return store


def code_of(error: Exception) -> str | None:
    """Returns the server's error code, since obstore raises one type for a missing key or bucket."""
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def was_interrupted(error: Exception) -> bool:
    """Whether the connection broke while the request was under way. obstore has no type for that."""
    return "kind: Interrupted" in str(error)


def _safe_summary(error: Exception) -> str:
    """Shortens obstore's error to its summary, code and message, without the rest of the server's reply."""
    text, _, details = str(error).partition("\n\nDebug source:")
    summary = re.split(r"<\?xml|<Error", text)[0].strip(": \n")[:500]
    message = re.search(r"<Message>(.*?)</Message>", text) or re.search(r'message: "(.*)"', details)
    return ": ".join(filter(None, (summary, code_of(error), message and message[1])))
