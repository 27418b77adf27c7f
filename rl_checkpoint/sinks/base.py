"""What a sink is, and the one that keeps batches in a folder of named blobs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from rl_checkpoint.errors import CheckpointError, InvalidTypeError, StorageError
from rl_checkpoint.format.batch import Batch, parts_of
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime import checks

PIECE_BYTES = 2**20
BLOB_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,199}")


class Sink(Protocol):
    """A keyed store of batches, used from several threads at once.

    A sink whose `put` returns only once the batch would survive a power cut says so with the
    attribute `durable = True`.
    """

    def put(self, batch: Batch) -> None:
        """Store the whole batch under `batch.key`, or raise."""

    def get(self, key: str) -> Batch:
        """The batch. `KeyError` means that it is absent, and nothing else."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove these batches. An absent key is no error."""

    def keys(self) -> Iterable[str]:
        """The keys of all stored batches."""


def checked_sink(sink: Sink) -> Sink:
    lacks = [name for name in ("put", "get", "delete", "keys") if not callable(getattr(sink, name, None))]
    if lacks:
        raise InvalidTypeError(
            f"{checks.shown(sink)} is not a sink: it lacks {', '.join(lacks)}. "
            "open_sink() makes one from a path"
        )
    return sink


def is_durable(sink: Sink) -> bool:
    return getattr(sink, "durable", False) is True


def place_of(sink: Sink) -> object:
    """A value that is equal for two sinks only if they hold the same batches."""
    return sink.folder.location if isinstance(sink, FolderSink) else _Identity(sink)


class _Identity:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.sink is other.sink


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


@contextmanager
def reaching(what: str) -> Iterator[None]:
    """Turn whatever a storage client raises into `StorageError`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        failure = StorageError(f"could not {what}: {describe(error)}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def list_keys(sink: Sink) -> list[str]:
    with reaching("list the sink"):
        return list(sink.keys())


class Blobs(Protocol):
    """Named blobs, each written whole or not at all, and durable once the write returns."""

    location: str
    durable: bool

    def put(self, name: str, parts: Sequence[Bytes]) -> None: ...

    def get(self, name: str) -> bytes:
        """`KeyError` means that the folder is there and the blob is not."""

    def delete(self, names: Iterable[str]) -> None: ...

    def names(self) -> list[str]: ...

    def sync(self) -> None:
        """Make durable the blobs of a writer that died between showing and syncing them."""

    def discard_partial(self, is_garbage: Callable[[str], bool]) -> None:
        """Remove what unfinished writes to such names have left behind."""


class Folder(Blobs, Protocol):
    """Blobs that can hold a whole store."""

    def child(self, name: str) -> "Folder": ...

    def make(self) -> None:
        """Bring the folder into being, if it takes that."""

    def exists(self) -> bool: ...

    def stream(self, name: str) -> Iterator[bytes]:
        """As `get`, in pieces of about `PIECE_BYTES`."""

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Write unless the name is taken. Of two that race, one gets True."""


class FolderSink:
    """A sink with one blob for each batch."""

    def __init__(self, folder: Blobs) -> None:
        self.folder = folder

    @property
    def durable(self) -> bool:
        return self.folder.durable

    def put(self, batch: Batch) -> None:
        self.folder.put(batch.key, parts_of(batch))

    def get(self, key: str) -> Batch:
        return Batch.from_bytes(self.folder.get(key))

    def delete(self, keys: Iterable[str]) -> None:
        self.folder.delete(keys)

    def keys(self) -> list[str]:
        return self.folder.names()

    def __repr__(self) -> str:
        return f"<sink at {self.folder.location}>"
