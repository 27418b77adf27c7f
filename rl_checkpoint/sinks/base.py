"""What a sink is, and the one that keeps batches in a folder of named blobs."""

import errno
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO, NamedTuple, Protocol

import xxhash

from rl_checkpoint.errors import CheckpointError, InvalidTypeError, StorageError
from rl_checkpoint.format.batch import Batch, frame_of
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime import checks

PIECE_BYTES = 2**20
BLOB_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,199}")


class Sink(Protocol):
    """A keyed store of batches, used from several threads at once.

    A sink whose `put` returns only once the batch would survive a power cut says so with the
    attribute `durable = True`. It declares anything else that it can do in `abilities`.
    """

    def put(self, batch: Batch) -> None:
        """Store the whole batch under `batch.key`, or raise."""

    def get(self, key: str) -> Batch:
        """The batch. `KeyError` means that it is absent, and nothing else."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove these batches. An absent key is no error."""

    def keys(self) -> Iterable[str]:
        """The keys of all stored batches."""


def _do_nothing(*arguments: object) -> None:
    pass


class Abilities(NamedTuple):
    """What a sink can do beyond its four methods. A wrapper keeps them by copying `abilities`."""

    location: str | None = None
    """Equal for two sinks only if they hold the same batches."""
    sync: Callable[[], None] = _do_nothing
    """Make durable the batches of a writer that died after they became visible, and before it synced."""
    unfinished: Callable[[], list[str]] = list
    """The keys of puts that have left something behind without ending."""
    discard_unfinished: Callable[[Collection[str]], None] = _do_nothing


def abilities_of(sink: Sink) -> Abilities:
    declared = getattr(sink, "abilities", None)
    return declared if isinstance(declared, Abilities) else Abilities()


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
    # The id decides, so the sink's own `__eq__` is never asked. The reference keeps the id from reuse.
    return abilities_of(sink).location or (id(sink), sink)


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
        # No variable holds the new error: its traceback would hold this frame, and make a reference cycle.
        raise _storage_error(what, error) from error


def _storage_error(what: str, cause: Exception) -> StorageError:
    error = StorageError(f"could not {what}: {describe(cause)}")
    error.errno = getattr(cause, "errno", None)
    return error


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def list_keys(sink: Sink) -> list[str]:
    with reaching("list the sink"):
        return list(sink.keys())


class Blobs(Protocol):
    """Named blobs, each written whole or not at all, and durable once the write returns.

    A backend that derives from this gets defaults for storage that never shows a partial or unsynced blob.
    """

    location: str
    durable: bool

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Write a blob. If the name is taken, it raises unless the bytes are the same."""

    def get(self, name: str) -> bytes:
        """`KeyError` means that the folder is there and the blob is not."""

    def stream(self, name: str) -> Iterator[bytes]:
        """As `get`, in pieces of about `PIECE_BYTES`."""
        yield self.get(name)

    def delete(self, names: Iterable[str]) -> None: ...

    def names(self) -> list[str]: ...

    def sync(self) -> None:
        """See `Abilities`, also for the next two."""
        return

    def unfinished(self) -> list[str]:
        return []

    def discard_unfinished(self, names: Collection[str]) -> None:
        return


class Folder(Blobs, Protocol):
    """Blobs that can hold a whole store."""

    def child(self, name: str) -> "Folder": ...

    def children(self) -> list[str]:
        """The names of the folders directly inside, sorted. An object store has no empty ones."""

    def make(self) -> None:
        """Bring the folder into being, if it takes that."""
        return

    def exists(self) -> bool: ...

    def inode(self) -> tuple[int, int] | None:
        """Its device and inode numbers, if it has any. A rename keeps them, and a copy does not."""
        return None

    def reading(self, name: str) -> AbstractContextManager[BinaryIO]:
        """As `get`, through a seekable file that holds little of the blob in memory."""

    def writing(self, name: str, size: int | None = None) -> AbstractContextManager[BinaryIO]:
        """As `put`, through a file that cannot seek. If the block raises, nothing is stored.

        An object store chooses the size of its parts by `size`, which may be off by a factor of two.
        """

    def check_can_create(self) -> None:
        """Raise unless `create` can be trusted here. The first `create` checks it, if nobody has before."""
        return

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Write unless the name is taken. Of two that race, one gets True."""


def digest_of(pieces: Iterable[Bytes]) -> bytes:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def check_same(folder: Blobs, name: str, digest: bytes) -> None:
    """For a put that finds its name taken. The same bytes are a retry, and others must not replace them."""
    if digest_of(folder.stream(name)) != digest:
        raise StorageError(f"{folder.location}/{name} exists with other contents, and is never replaced")


class FolderSink:
    """A sink with one blob for each batch."""

    def __init__(self, folder: Blobs) -> None:
        self.folder = folder

    @property
    def durable(self) -> bool:
        return self.folder.durable

    @property
    def abilities(self) -> Abilities:
        folder = self.folder
        return Abilities(folder.location, folder.sync, folder.unfinished, folder.discard_unfinished)

    def put(self, batch: Batch) -> None:
        self.folder.put(batch.key, frame_of(batch).parts)

    def get(self, key: str) -> Batch:
        return Batch.from_bytes(self.folder.get(key))

    def delete(self, keys: Iterable[str]) -> None:
        self.folder.delete(keys)

    def keys(self) -> list[str]:
        return self.folder.names()

    def __repr__(self) -> str:
        return f"<sink at {self.folder.location}>"
