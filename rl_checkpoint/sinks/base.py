"""The storage interfaces, and the helpers that every user of storage shares.

- `Sink` is the public interface: a store of token batches by key.
- `Blobs` is a flat store of named byte strings, and `FolderSink` turns one into a `Sink`.
- `Folder` adds what a whole checkpoint store needs: subfolders, streamed files and an atomic create.

Invariant: a name is never given other bytes, and a missing blob is told apart from storage that is down.
Otherwise a retry could damage a checkpoint, or an outage could pass for lost tokens.
"""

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
    """A store of token batches by key. Any object with these four methods is a sink.

    The methods are called from several threads at once. To be used in another process, a sink must pickle.
    Any exception other than `get`'s `KeyError` is taken to mean that the storage is down, and never that data
    is lost.

    A sink should set the attribute `durable = True` if a batch survives a power cut once `put` has returned.
    Without it, each `Checkpointer.save` copies the batches into the store. A sink that wraps another should
    copy that one's `durable`, and its `abilities` if it has any.
    """

    def put(self, batch: Batch) -> None:
        """Stores all of `batch.to_bytes()` under `batch.key`, or nothing.

        Args:
            batch: The batch. Its key is never used for other bytes.

        Raises:
            Exception: The batch is not known to be stored. A capture then tries again under a new key.
        """

    def get(self, key: str) -> Batch:
        """Reads a batch.

        Args:
            key: The key under which it was put.

        Returns:
            `Batch.from_bytes` of the stored bytes.

        Raises:
            KeyError: There is no such batch. Raise it for nothing else, since the tokens then count as lost.
            DamagedError: The stored bytes are damaged. `Batch.from_bytes` raises it.
            Exception: The storage cannot be read.
        """

    def delete(self, keys: Iterable[str]) -> None:
        """Removes batches.

        Args:
            keys: Their keys. An absent key is no error.

        Raises:
            Exception: A batch could not be removed. A later sweep tries again.
        """

    def keys(self) -> Iterable[str]:
        """Lists the sink.

        Returns:
            The keys of all stored batches, in any order.

        Raises:
            Exception: The storage cannot be listed. Never return a part of the keys in that case.
        """


def _do_nothing(*arguments: object) -> None:
    pass


class Abilities(NamedTuple):
    """The optional operations of a built-in sink, which it declares in its `abilities` attribute."""

    location: str | None = None
    """Where the batches lie. It is equal for two sinks only if they hold the same batches."""
    sync: Callable[[], None] = _do_nothing
    """Makes durable the batches that are visible, but whose writer died before it had synced them."""
    unfinished: Callable[[], list[str]] = list
    """Lists the keys of puts that never ended and have left something behind, such as a temporary file."""
    discard_unfinished: Callable[[Collection[str]], None] = _do_nothing
    """Removes what the unfinished puts of these keys have left behind."""


def abilities_of(sink: Sink) -> Abilities:
    """Returns the sink's abilities. For a sink that declares none, each of them does nothing."""
    declared = getattr(sink, "abilities", None)
    return declared if isinstance(declared, Abilities) else Abilities()


def checked_sink(sink: Sink) -> Sink:
    """Returns a user's `sink` argument, or raises `InvalidTypeError` if it lacks one of the four methods."""
    lacks = [name for name in ("put", "get", "delete", "keys") if not callable(getattr(sink, name, None))]
    if lacks:
        raise InvalidTypeError(
            f"{checks.shown(sink)} is not a sink: it lacks {', '.join(lacks)}. "
            "open_sink() makes one from a path"
        )
    return sink


def is_durable(sink: Sink) -> bool:
    """Whether the sink declares that a batch survives a power cut once `put` has returned."""
    return getattr(sink, "durable", False) is True


def place_of(sink: Sink) -> object:
    """Returns a value that is equal for two sinks only if they hold the same batches."""
    # The id comes first, so the sink's own `__eq__` is never called. The reference to the sink keeps its id
    # from being reused.
    return abilities_of(sink).location or (id(sink), sink)


def describe(error: BaseException) -> str:
    """Returns an error's text for a message, with the name of its type unless it is one of ours."""
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


@contextmanager
def as_storage_error(what: str) -> Iterator[None]:
    """Turns whatever a storage client raises into a `StorageError` that says "could not {what}"."""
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
    """Whether the error means a full disk or an exhausted quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def list_keys(sink: Sink) -> list[str]:
    """Returns the keys of all batches in a sink, or raises `StorageError`."""
    with as_storage_error("list the sink"):
        return list(sink.keys())


class Blobs(Protocol):
    """A store of named blobs. Each is written whole or not at all.

    A backend that derives from this gets defaults that suit storage which never shows a partial or unsynced
    blob.

    Attributes:
        location: Names the storage in messages. It is equal for two objects only if they hold the same blobs.
        durable: Whether a blob survives a power cut once its write has returned.
    """

    location: str
    durable: bool

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Writes a blob. Writing the same bytes again is no error, so a write can be retried.

        Args:
            name: The blob's name, which must match `BLOB_NAME`.
            parts: Its bytes, in pieces that are stored one after the other.

        Raises:
            StorageError: The write failed, or the name is taken by other bytes.
        """

    def get(self, name: str) -> bytes:
        """Reads a blob.

        Args:
            name: The blob's name.

        Returns:
            Its bytes.

        Raises:
            KeyError: The storage is there, and the blob is not.
            StorageError: The storage is absent or cannot be read.
        """

    def stream(self, name: str) -> Iterator[bytes]:
        """Reads a blob without holding all of it in memory. It raises as `get` does.

        Args:
            name: The blob's name.

        Yields:
            Its bytes, in pieces of about `PIECE_BYTES`. The default yields one piece.
        """
        yield self.get(name)

    def delete(self, names: Iterable[str]) -> None:
        """Removes blobs.

        Args:
            names: Their names. An absent one is no error.

        Raises:
            StorageError: A blob could not be removed.
        """

    def names(self) -> list[str]:
        """Lists the blobs.

        Returns:
            The names of all whole blobs, in any order.

        Raises:
            StorageError: The storage cannot be listed.
        """

    def sync(self) -> None:
        """Makes durable the blobs that are visible, but whose writer died before it had synced them.

        Raises:
            StorageError: The storage cannot be synced.
        """
        return

    def unfinished(self) -> list[str]:
        """Lists the writes that never ended and have left something behind, such as a temporary file.

        Returns:
            The names that those blobs were meant to get.

        Raises:
            StorageError: The storage cannot be listed.
        """
        return []

    def discard_unfinished(self, names: Collection[str]) -> None:
        """Removes what unfinished writes have left behind.

        Args:
            names: Names that `unfinished` has returned.

        Raises:
            StorageError: Something could not be removed.
        """
        return


class Folder(Blobs, Protocol):
    """A store of blobs that also has subfolders and an atomic create, and so can hold a checkpoint store."""

    def child(self, name: str) -> "Folder":
        """Names a subfolder, without creating it or checking that it exists.

        Args:
            name: The subfolder's name.

        Returns:
            The subfolder.
        """

    def children(self) -> list[str]:
        """Lists the subfolders. An object store has no empty ones.

        Returns:
            The names of the folders directly inside this one, sorted.

        Raises:
            StorageError: The folder cannot be listed.
        """

    def make(self) -> None:
        """Creates the folder and its parents, if they are absent and the backend has real folders.

        Raises:
            StorageError: The folder cannot be created.
        """
        return

    def exists(self) -> bool:
        """Checks whether the folder is there.

        Returns:
            True if it is. In an object store, that means that it holds something.

        Raises:
            StorageError: The storage cannot be reached.
        """

    def inode(self) -> tuple[int, int] | None:
        """Identifies the folder in a way that a rename keeps and a copy does not.

        Returns:
            Its device and inode numbers, or None if the backend has none.

        Raises:
            StorageError: The folder is absent or cannot be read.
        """
        return None

    def reading(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Opens a blob for reading, without holding all of it in memory. It raises as `get` does.

        Args:
            name: The blob's name.

        Returns:
            A context manager that gives a seekable binary file.
        """

    def writing(self, name: str, size: int | None = None) -> AbstractContextManager[BinaryIO]:
        """Opens a new blob for writing, without holding all of it in memory. It raises as `put` does.

        Args:
            name: The blob's name, which must match `BLOB_NAME`.
            size: The expected number of bytes, which may be off by a factor of two. An object store chooses
                the size of its parts by it.

        Returns:
            A context manager that gives a binary file which cannot seek. The blob is stored when the block
                ends. If the block raises, nothing is stored.
        """

    def check_can_create(self) -> None:
        """Checks that `create` is atomic here. The first `create` calls this, if nobody has before.

        Raises:
            StorageError: The storage ignores the condition, or cannot be reached.
        """
        return

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Writes a blob only if its name is free. Commits rely on this to keep two writers apart.

        Args:
            name: The blob's name, which must match `BLOB_NAME`.
            parts: Its bytes, in pieces that are stored one after the other.

        Returns:
            Whether the blob was written. Of two calls that race for a name, at most one gets True.

        Raises:
            StorageError: The write failed, or the storage has no atomic create.
        """


def digest_of(pieces: Iterable[Bytes]) -> bytes:
    """Hashes bytes that come in pieces, for `check_same`."""
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def check_same(folder: Blobs, name: str, digest: bytes) -> None:
    """Raises `StorageError` unless the stored blob has this digest. A put calls it if its name is taken.

    The same bytes mean that the put is a retry. Other bytes must never replace them.
    """
    if digest_of(folder.stream(name)) != digest:
        raise StorageError(f"{folder.location}/{name} exists with other contents, and is never replaced")


class FolderSink:
    """A `Sink` that stores each batch as one blob, named by its key."""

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
