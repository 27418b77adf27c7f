"""The `Folder` behind "memory://". It serves tests, and rollouts that need not outlive the process."""

import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NoReturn

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.sinks.base import Folder, check_same, digest_of
from rl_checkpoint.sinks.files import BlobWriter


class MemoryFolder(Folder):
    """Blobs in a dict. It refuses to be pickled, since another process would write to a copy."""

    durable = False

    def __init__(self) -> None:
        self.location = f"memory://{keys.token()}"
        self._lock = threading.Lock()
        self._blobs: dict[str, bytes] = {}
        self._children: dict[str, MemoryFolder] = {}

    def child(self, name: str) -> "MemoryFolder":
        return self._children.setdefault(name, MemoryFolder())

    def children(self) -> list[str]:
        return sorted(self._children)

    def exists(self) -> bool:
        return True

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        if not self.create(name, parts):
            check_same(self, name, digest_of(parts))

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[BinaryIO]:
        buffer = io.BytesIO()
        with BlobWriter(buffer.write).opened() as file:
            yield file
        self.put(name, [buffer.getvalue()])

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        data = b"".join(parts)
        with self._lock:
            absent = name not in self._blobs
            self._blobs.setdefault(name, data)
            return absent

    def get(self, name: str) -> bytes:
        return self._blobs[name]

    def reading(self, name: str) -> BinaryIO:
        return io.BytesIO(self.get(name))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with self._lock:
                self._blobs.pop(name, None)

    def names(self) -> list[str]:
        with self._lock:
            return list(self._blobs)

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(
            "memory:// cannot be sent to another process: use a directory, a bucket or a RaySink"
        )
