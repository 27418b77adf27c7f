"""A folder on a POSIX file system.

Invariant: a name appears only for a file that is whole and synced, and a write returns only once
the name is synced too. So: write a temporary file, sync it, name it, sync the directory.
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
from rl_checkpoint.sinks.base import BLOB_NAME, PIECE_BYTES, Folder, check_same, digest_of, reaching
from rl_checkpoint.sinks.files import Reader, Writer

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]+\.tmp")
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
        with reaching(f"create {self.location}"):
            _make(self.location)

    def exists(self) -> bool:
        with reaching(f"read {self.location}"):
            try:
                os.stat(self.location)
            except (FileNotFoundError, NotADirectoryError):
                return False
            return True

    def inode(self) -> tuple[int, int]:
        with reaching(f"read {self.location}"):
            found = os.stat(self.location)
        return found.st_dev, found.st_ino

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        with self._staged(name, self._rename) as append:
            append(*parts)

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[BinaryIO]:
        with self._staged(name, self._rename) as append, Writer(append).opened() as file:
            yield file

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        created: list[bool] = []
        with self._staged(name, lambda *names: created.append(self._link(*names))) as append:
            append(*parts)
        return created[0]

    def get(self, name: str) -> bytes:
        with self._open(name) as file, reaching(f"read {self._path(name)}"):
            return file.read()

    def stream(self, name: str) -> Iterator[bytes]:
        with self._open(name) as file, reaching(f"read {self._path(name)}"):
            yield from _pieces(file)

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        what = f"read {self._path(name)}"

        def read_at(position: int, target: memoryview) -> int:
            with reaching(what):
                file.seek(position)
                return file.readinto(target)

        with self._open(name) as file:
            with reaching(what):
                size = file.seek(0, os.SEEK_END)
            with Reader(size, read_at).opened() as reader:
                yield reader

    def delete(self, names: Iterable[str]) -> None:
        self._unlink(name for name in names if BLOB_NAME.fullmatch(name))

    def names(self) -> list[str]:
        return [name for name in self._entries() if BLOB_NAME.fullmatch(name)]

    def sync(self) -> None:
        with reaching(f"sync {self.location}"):
            _sync(self.location)

    def unfinished(self) -> list[str]:
        return list(self._partial_files().values())

    def discard_unfinished(self, names: Collection[str]) -> None:
        self._unlink(file for file, name in self._partial_files().items() if name in names)

    def _partial_files(self) -> dict[str, str]:
        """Each temporary file, with the name that it was meant to get."""
        return {found[0]: found[1] for found in map(_PARTIAL.fullmatch, self._entries()) if found}

    def _path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def _entries(self) -> list[str]:
        with reaching(f"list {self.location}"):
            return os.listdir(self.location)

    def _unlink(self, names: Iterable[str]) -> None:
        """A file that cannot be deleted raises only after the others have gone."""
        stuck = []
        for name in names:
            try:
                os.unlink(self._path(name))
            except FileNotFoundError:
                pass
            except OSError as error:
                stuck.append((name, error))
        if stuck:
            with reaching(f"delete {self._path(stuck[0][0])}"):
                raise stuck[0][1]

    def _open(self, name: str) -> BufferedReader:
        with reaching(f"read {self._path(name)}"):
            if BLOB_NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    return open(self._path(name), "rb")
            os.stat(self.location)  # A lost mount is not an absent file.
        raise KeyError(name)

    def _rename(self, temporary: str, name: str) -> None:
        """A check and a rename also work on mounts that have no hard links."""
        if os.access(self._path(name), os.F_OK):
            with open(temporary, "rb") as file, suppress(KeyError):  # It may just have been deleted.
                check_same(self, name, digest_of(_pieces(file)))
        os.rename(temporary, self._path(name))

    def _link(self, temporary: str, name: str) -> bool:
        # The caller chose this name by those that it saw, which their writer may not have synced.
        # A power cut must not keep this one and lose them.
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
        """A function that appends to a temporary file. Once that is synced, `publish` gives it its name."""
        if not BLOB_NAME.fullmatch(name):
            raise InvalidValueError(f"{name!r} cannot be the name of a stored file")
        temporary, what = self._path(f".{name}.{keys.token()}.tmp"), f"write {self._path(name)}"

        def append(*parts: Bytes) -> None:
            with reaching(what):
                _write(descriptor, parts)

        try:
            with reaching(what):
                descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                yield append
                with reaching(what):
                    os.fsync(descriptor)
            finally:
                with reaching(what):
                    os.close(descriptor)
            with reaching(what):
                publish(temporary, name)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        with reaching(what):
            _sync(self.location)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def _write(descriptor: int, parts: Sequence[Bytes]) -> None:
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
    parent = os.path.dirname(directory)
    if os.path.isdir(directory):
        # Whoever made it may have died before syncing. The parent need not be ours to open.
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
