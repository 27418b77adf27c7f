"""The `Folder` for a local or shared POSIX file system.

Invariant: a file gets its name only when it is whole and synced, and a write returns only once that name is
synced too. So a kill or a power cut never leaves a partial blob. Each write makes a temporary file, syncs it,
gives it its name, and syncs the directory.
"""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import BinaryIO

from rl_checkpoint.errors import InvalidValueError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.sinks.base import BLOB_NAME, PIECE_BYTES, Folder, as_storage_error, check_same, digest_of
from rl_checkpoint.sinks.files import BlobReader, BlobWriter

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]+\.tmp")
"""Matches a temporary file, and captures the name that it was meant to get."""
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class DirectoryFolder(Folder):
    """A directory with one file for each blob."""

    durable = True

    def __init__(self, path: str) -> None:
        self.location = os.path.realpath(path)

    def child(self, name: str) -> "DirectoryFolder":
        return DirectoryFolder(self._path(name))

    def children(self) -> list[str]:
        return sorted(name for name in self._entries() if os.path.isdir(self._path(name)))

    def make(self) -> None:
        with as_storage_error(f"create {self.location}"):
            _make(self.location)

    def exists(self) -> bool:
        with as_storage_error(f"read {self.location}"):
            try:
                os.stat(self.location)
            except (FileNotFoundError, NotADirectoryError):
                return False
            return True

    def inode(self) -> tuple[int, int]:
        with as_storage_error(f"read {self.location}"):
            found = os.stat(self.location)
        return found.st_dev, found.st_ino

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        with self._staged(name, self._rename) as append:
            append(*parts)

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[BinaryIO]:
        with self._staged(name, self._rename) as append, BlobWriter(append).opened() as file:
            yield file

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        created: list[bool] = []
        with self._staged(name, lambda *names: created.append(self._link(*names))) as append:
            append(*parts)
        return created[0]

    def get(self, name: str) -> bytes:
        with self._open(name) as file, as_storage_error(f"read {self._path(name)}"):
            return file.read()

    def stream(self, name: str) -> Iterator[bytes]:
        with self._open(name) as file, as_storage_error(f"read {self._path(name)}"):
            yield from _pieces(file)

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        what = f"read {self._path(name)}"

        def read_at(position: int, target: memoryview) -> int:
            with as_storage_error(what):
                file.seek(position)
                return file.readinto(target)

        with self._open(name) as file:
            with as_storage_error(what):
                size = file.seek(0, os.SEEK_END)
            with BlobReader(size, read_at).opened() as reader:
                yield reader

    def delete(self, names: Iterable[str]) -> None:
        self._unlink(name for name in names if BLOB_NAME.fullmatch(name))

    def names(self) -> list[str]:
        return [name for name in self._entries() if BLOB_NAME.fullmatch(name)]

    def sync(self) -> None:
        with as_storage_error(f"sync {self.location}"):
            _sync(self.location)

    def unfinished(self) -> list[str]:
        return list(self._partial_files().values())

    def discard_unfinished(self, names: Collection[str]) -> None:
        self._unlink(file for file, name in self._partial_files().items() if name in names)

    def _partial_files(self) -> dict[str, str]:
        """Returns each temporary file, with the name that it was meant to get."""
        return {found[0]: found[1] for found in map(_PARTIAL.fullmatch, self._entries()) if found}

    def _path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def _entries(self) -> list[str]:
        with as_storage_error(f"list {self.location}"):
            return os.listdir(self.location)

    def _unlink(self, names: Iterable[str]) -> None:
        """Deletes files. If one cannot be deleted, this raises only after it has tried all the others."""
        failures = []
        for name in names:
            try:
                os.unlink(self._path(name))
            except FileNotFoundError:
                pass
            except OSError as error:
                failures.append((name, error))
        if failures:
            name, first_error = failures[0]
            with as_storage_error(f"delete {self._path(name)}"):
                raise first_error

    def _open(self, name: str) -> BufferedReader:
        with as_storage_error(f"read {self._path(name)}"):
            if BLOB_NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    return open(self._path(name), "rb")
            # This raises if the directory is gone too, since a lost mount must not pass for an absent file.
            os.stat(self.location)
        raise KeyError(name)

    def _rename(self, temporary: str, name: str) -> None:
        """Publishes a file by a check and a rename, which work also on mounts that have no hard links."""
        if os.access(self._path(name), os.F_OK):
            # The existing file may be deleted just now, which raises `KeyError` and frees the name.
            with open(temporary, "rb") as file, suppress(KeyError):
                check_same(self, name, digest_of(_pieces(file)))
        os.rename(temporary, self._path(name))

    def _link(self, temporary: str, name: str) -> bool:
        """Publishes a file by a hard link, which fails if the name is taken. Returns whether it was free."""
        # The caller chose this name as the next after the files that it saw, whose writer may not have synced
        # them. The directory is synced first, so that a power cut cannot keep this file and lose those.
        _sync(self.location)
        try:
            os.link(temporary, self._path(name))
            created = True
        except FileExistsError:
            created = False
        except OSError as error:
            if error.errno not in (errno.EPERM, *_UNSUPPORTED):
                raise
            raise StorageError(
                f"{self.location} is on a mount without hard links ({error.strerror}), which a store needs "
                "to keep two writers apart. If it is a bucket under gcsfuse, Mountpoint or BlobFuse, give "
                "its gs://, s3:// or az:// URL. Otherwise use a POSIX file system"
            ) from error
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        return created

    @contextmanager
    def _staged(self, name: str, publish: Callable[[str, str], None]) -> Iterator[Callable[..., None]]:
        """Yields a function that appends to a temporary file.

        When the block ends, the file is synced, and `publish(temporary_path, name)` gives it its name.
        """
        if not BLOB_NAME.fullmatch(name):
            raise InvalidValueError(f"{name!r} cannot be the name of a stored file")
        temporary = self._path(f".{name}.{keys.token()}.tmp")
        what = f"write {self._path(name)}"

        def append(*parts: Bytes) -> None:
            with as_storage_error(what):
                _write(descriptor, parts)

        try:
            with as_storage_error(what):
                descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                yield append
                with as_storage_error(what):
                    os.fsync(descriptor)
            finally:
                with as_storage_error(what):
                    os.close(descriptor)
            with as_storage_error(what):
                publish(temporary, name)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        with as_storage_error(what):
            _sync(self.location)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def _write(descriptor: int, parts: Sequence[Bytes]) -> None:
    """Writes all the parts, though one `writev` may write only some of their bytes."""
    rest = [memoryview(part) for part in parts]
    while rest:
        written = os.writev(descriptor, rest)
        while rest and written >= len(rest[0]):
            written -= len(rest.pop(0))
        if rest:
            rest[0] = rest[0][written:]


def _sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Some file systems cannot sync a directory, and say so.
            raise
    finally:
        os.close(descriptor)


def _make(directory: str) -> None:
    """Creates a directory and its missing parents, and syncs the name of each."""
    parent = os.path.dirname(directory)
    if os.path.isdir(directory):
        # The process that made the directory may have died before syncing its name. The parent may belong to
        # another user, and then cannot be opened for that.
        with suppress(PermissionError):
            if os.access(directory, os.W_OK):
                _sync(parent)
        return
    _make(parent)
    try:
        os.mkdir(directory)
    except FileExistsError:
        if not os.path.isdir(directory):
            raise
    _sync(parent)
