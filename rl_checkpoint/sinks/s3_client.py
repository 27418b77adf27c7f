"""obstore's S3 client, set up from this process's environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.runtime import versions

if TYPE_CHECKING:
    from obstore.store import S3Store

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_URL = re.compile(r"https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[A-Za-z0-9._~/-]*)?")
# With none of these sets of variables complete, obstore asks the EC2 metadata service for keys.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)

_first_user: int | None = None
"""The process that obstore's threads run in. They are started once, and a fork does not copy them."""


class UnsupportedError(StorageError):
    """The server does not implement something that the request asked for."""


class Client:
    """One bucket's connections. A pickle holds the bucket's name and nothing else."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self.accepts_conditions = True
        """False once the server has refused a request for having If-None-Match."""
        self.honours_conditions = False
        """True once the server is proven to obey If-None-Match."""
        self._store: S3Store | None = None

    def __reduce__(self) -> tuple[type["Client"], tuple[str]]:
        return Client, (self.bucket,)

    @contextmanager
    def asking(self, what: str) -> Iterator["S3Store"]:
        """The client, for requests whose failures become `StorageError`."""
        global _first_user
        if _first_user not in (None, os.getpid()):
            raise StorageError(
                f"could not {what}: this process was forked from one that had used S3, and obstore would "
                "hang here. Start it with multiprocessing's 'spawn' or 'forkserver' method"
            )
        try:
            if self._store is None:
                self._store = _connect(self.bucket)
            _first_user = os.getpid()
            yield self._store
        except CheckpointError:
            raise
        except Exception as error:
            # Not chained: a server's reply can quote the request, session token included.
            kind = UnsupportedError if code_of(error) == "NotImplemented" else StorageError
            raise kind(f"could not {what}: {_brief(error)}") from None


def code_of(error: Exception) -> str | None:
    """The server's name for the error. obstore raises the same type for a missing key and bucket."""
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def was_interrupted(error: Exception) -> bool:
    """Whether the connection broke while the request was under way. obstore has no type for that."""
    return "kind: Interrupted" in str(error)


def _brief(error: Exception) -> str:
    text, _, details = str(error).partition("\n\nDebug source:")
    summary = re.split(r"<\?xml|<Error", text)[0].strip(": \n")[:500]
    message = re.search(r"<Message>(.*?)</Message>", text) or re.search(r'message: "(.*)"', details)
    return ": ".join(filter(None, (summary, code_of(error), message and message[1])))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _check_credentials() -> None:
    has_some = any(all(map(os.environ.get, variables)) for variables in _CREDENTIALS)
    if not has_some and _is_set("AWS_EC2_METADATA_DISABLED") and not _is_set("AWS_SKIP_SIGNATURE"):
        raise StorageError(
            "there are no S3 credentials in this process: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
            "AWS_EC2_METADATA_DISABLED rules out an instance's role, and ~/.aws and AWS_PROFILE are not read"
        )


def _endpoint() -> str | None:
    for variable in _ENDPOINTS:
        if variable in os.environ:
            if not _URL.fullmatch(os.environ[variable]):
                raise InvalidValueError(f"{variable} must be unset, or a URL such as https://host:9000")
            return os.environ[variable]
    return None


def _connect(bucket: str) -> "S3Store":
    try:
        from obstore.store import S3Store
    except ImportError as error:
        raise CheckpointError(
            "s3:// is reached with obstore: install rl-checkpoint with its extra [s3]"
        ) from error
    versions.check("obstore")
    endpoint = _endpoint()
    _check_credentials()
    return S3Store(
        bucket,
        config={"endpoint": endpoint} if endpoint else {},
        client_options={
            "allow_http": endpoint is not None and endpoint.startswith("http://"),
            "connect_timeout": timedelta(seconds=config.S3_CONNECT_TIMEOUT),
            "read_timeout": timedelta(seconds=config.S3_READ_TIMEOUT),
            "timeout": timedelta(seconds=config.S3_REQUEST_TIMEOUT),
        },
        retry_config={
            "max_retries": config.S3_BACKOFF.retries,
            "retry_timeout": timedelta(seconds=config.S3_RETRY_TIMEOUT),
            "backoff": {
                "init_backoff": timedelta(seconds=config.S3_BACKOFF.first),
                "max_backoff": timedelta(seconds=config.S3_BACKOFF.longest),
                "base": config.S3_BACKOFF.factor,
            },
        },
    )
