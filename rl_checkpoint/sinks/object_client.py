"""obstore's client for one bucket: its timeouts and retries, and what its errors mean."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError, StorageError
from rl_checkpoint.runtime import versions
from rl_checkpoint.sinks.clouds import CLOUDS, Settings

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_first_user: int | None = None
"""The process that obstore's threads run in. They are started once, and a fork does not copy them."""


class UnsupportedError(StorageError):
    """The server does not implement something that the request asked for."""


class Client:
    """One bucket's connections. A pickle holds the scheme, the bucket's name and nothing else."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.bucket, self.cloud = scheme, bucket, CLOUDS[scheme]
        self.accepts_conditions = True
        """False once the server has refused a write for being conditional."""
        self.honours_conditions = False
        """True once the server is proven to obey a write's condition."""
        self._settings: Settings | None = None
        self._stores: dict[float, ObjectStore] = {}

    def __reduce__(self) -> tuple[type["Client"], tuple[str, str]]:
        return Client, (self.scheme, self.bucket)

    @contextmanager
    def asking(self, what: str, sending: int = 0) -> Iterator["ObjectStore"]:
        """The client, for requests of up to `sending` bytes each. Their failures become `StorageError`."""
        global _first_user
        if _first_user not in (None, os.getpid()):
            raise StorageError(
                f"could not {what}: this process was forked from one that had used obstore, which would "
                "hang here. Start it with multiprocessing's 'spawn' or 'forkserver' method"
            )
        try:
            # obstore counts the time in which it sends as silence, so a larger request is allowed more.
            silence = config.CLOUD_READ_TIMEOUT * 2 ** (sending >> 20).bit_length()
            if silence not in self._stores:
                self._stores[silence] = self._connect(silence)
            _first_user = os.getpid()
            yield self._stores[silence]
        except CheckpointError:
            raise
        except Exception as error:
            # Not chained: a server's reply can quote the request, session token included.
            kind = UnsupportedError if code_of(error) == "NotImplemented" else StorageError
            raise kind(f"could not {what}: {_brief(error)}") from None

    def _connect(self, silence: float) -> "ObjectStore":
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
                "read_timeout": timedelta(seconds=silence),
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
