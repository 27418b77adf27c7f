"""A folder that is a prefix in a bucket of an object store.

Invariant: a blob is absent only if the server says so of that key, and a name is taken only if the
server says that the blob is there. Every other refusal is a `StorageError`.
"""

import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from typing import BinaryIO

import xxhash

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError, StorageError
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import Task, map_at_once, spawn, spawn_or_raise
from rl_checkpoint.sinks.base import BLOB_NAME, PIECE_BYTES, Folder, check_same, digest_of
from rl_checkpoint.sinks.clouds import Client, UnsupportedError, code_of, was_interrupted
from rl_checkpoint.sinks.files import Reader, Writer, copy_start

_BUCKET = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{1,254}")
_SEGMENT = re.compile(r"(?!\.\.?\Z)[^\x00-\x1f\x7f\ud800-\udfff]+")
_MAX_PREFIX_BYTES = 800  # A key has at most 1,024, with the folder's and the blob's name.
_PROBE = ".if-none-match"
_MAX_PARTS = 10_000
_UNKNOWN_SIZE = 150 << 30
"""What an upload of unknown size is taken to have, which makes its parts about 30 MiB."""

# A large object moves in parts, a few at a time, so that memory stays small whatever its size.
PART_BYTES = 8 << 20
PARTS_AT_ONCE = 4


def open_objects(url: str) -> "ObjectFolder":
    """The prefix is taken as it is written: nothing in it is a query or an escape."""
    scheme, _, path = url.partition("://")
    bucket, *segments = path.rstrip("/").split("/")
    if not _BUCKET.fullmatch(bucket):  # The URL is not shown, since it may hold "key:secret@".
        raise InvalidValueError(
            f"a location is '{scheme}://bucket/prefix', with only letters, digits, '.', '_' and '-' in the "
            "bucket's name. The endpoint and the keys come from environment variables"
        )
    prefix = "".join(f"{segment}/" for segment in segments)
    if not all(map(_SEGMENT.fullmatch, segments)) or len(prefix.encode()) > _MAX_PREFIX_BYTES:
        raise InvalidValueError(
            f"cannot open {url!r}: a prefix has at most {_MAX_PREFIX_BYTES} bytes, no control character, "
            "and no part that is empty, '.' or '..'"
        )
    return ObjectFolder(Client(scheme, bucket), prefix)


class ObjectFolder(Folder):
    """A prefix with one object for each blob. Unfinished uploads are left to the bucket's lifecycle rule."""

    durable = True

    def __init__(self, client: Client, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self.location = f"{client.scheme}://{client.bucket}/{prefix}".removesuffix("/")

    def child(self, name: str) -> "ObjectFolder":
        return ObjectFolder(self._client, f"{self._prefix}{name}/")

    def children(self) -> list[str]:
        with self._client.asking(f"list {self.location}") as store:
            paths = store.list_with_delimiter(self._prefix)["common_prefixes"]
        return sorted(path[len(self._prefix) :] for path in paths)

    def make(self) -> None:
        """A prefix needs no making. This sends no request, and sets up the client for threads to share."""
        with self._client.asking(f"open {self.location}"):
            pass

    def exists(self) -> bool:
        """Whether anything lies under the prefix."""
        with self._client.asking(f"list {self.location}") as store:
            return bool(next(iter(store.list(self._prefix, chunk_size=1)), None))

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        with self.writing(name, sum(memoryview(part).nbytes for part in parts)) as file:
            file.writelines(parts)

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[BinaryIO]:
        self._check_name(name)
        upload = Upload(lambda pieces: self._put_in_parts(name, pieces, size or _UNKNOWN_SIZE))
        try:
            with Writer(upload.take).opened() as file:
                yield file
            upload.finish()
        except BaseException as error:
            upload.abandon()
            if isinstance(error, Exception):  # Ctrl-C does not wait for the server.
                upload.wait()
            raise
        if not upload.started:
            self._put_at_once(name, bytes(upload.head))

    def _put_at_once(self, name: str, data: bytes) -> None:
        if self._client.accepts_conditions:
            try:
                if not self._create(name, data):
                    check_same(self, name, digest_of([data]))
                return
            except UnsupportedError:
                self._client.accepts_conditions = False
        with self._client.asking(f"write {self.location}/{name}", len(data)) as store:
            if self._has(name):
                return check_same(self, name, digest_of([data]))
            store.put(self._prefix + name, data, use_multipart=False)

    def _put_in_parts(self, name: str, pieces: Iterator[bytes], size: int) -> None:
        part_bytes, digest, is_whole = max(PART_BYTES, 2 * size // _MAX_PARTS), xxhash.xxh3_128(), False

        def digested() -> Iterator[bytes]:
            nonlocal is_whole
            for piece in pieces:
                digest.update(piece)
                yield piece
            is_whole = True

        with self._client.asking(f"write {self.location}/{name}", part_bytes) as store:
            if self._has(name):  # This upload cannot be conditional, so ask first.
                return check_same(self, name, digest_of(pieces))
            try:
                store.put(
                    self._prefix + name, digested(), chunk_size=part_bytes, max_concurrency=PARTS_AT_ONCE
                )
            except FileNotFoundError:
                # If the reply to its completion was lost, the retry found the upload gone.
                if not (is_whole and self._has(name)):
                    raise
                check_same(self, name, digest.digest())

    def _has(self, name: str) -> bool:
        with self._client.asking(f"look for {self.location}/{name}") as store, suppress(FileNotFoundError):
            store.head(self._prefix + name)
            return True
        return False

    def check_can_create(self) -> None:
        """Create one object twice. It stays, since deleting it could mislead another writer's check."""
        if self._client.honours_conditions:
            return
        if self._create(_PROBE, b"") and self._create(_PROBE, b""):
            with suppress(StorageError):
                self._delete([_PROBE])
            raise StorageError(
                f"the server of {self.location} ignores {self._client.cloud.condition}, so two writers could "
                "overwrite each other's checkpoints. Keep the store on one that has conditional writes; this "
                "one can still be the sink"
            )
        self._client.honours_conditions = True

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """If a reply is lost, the retry meets its own blob and gives False. The bytes tell whose it is."""
        self._check_name(name)
        self.check_can_create()
        return self._create(name, b"".join(parts))

    def get(self, name: str) -> bytes:
        buffer = io.BytesIO()  # Joining the pieces would hold a large blob twice.
        buffer.writelines(self.stream(name))
        return buffer.getvalue()

    def stream(self, name: str) -> Iterator[bytes]:
        return (piece for _, piece in self._download(name))

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        size, first = 0, io.BytesIO()
        with closing(self._download(name)) as pieces:  # A range would be refused if the object is empty.
            for size, piece in pieces:  # noqa: B007
                if first.write(piece[: PART_BYTES - first.tell()]) < len(piece):
                    break

        def fetch(start: int, stop: int) -> bytes:
            return b"".join(piece for _, piece in self._download(name, (start, stop)))

        with Reader(size, Ranges(size, first.getvalue(), fetch).read_at).opened() as file:
            yield file

    def _download(
        self, name: str, span: tuple[int, int] | None = None
    ) -> Generator[tuple[int, bytes], None, None]:
        """Yields the object's size with each piece. A download that breaks goes on from where it was."""
        if not BLOB_NAME.fullmatch(name):
            raise KeyError(name)
        with self._client.asking(f"read {self.location}/{name}") as store:
            while True:
                try:
                    reply = store.get(self._prefix + name, options={"range": span} if span else {})
                except FileNotFoundError as error:
                    if code_of(error) != self._client.cloud.absent:
                        raise
                    break
                size, (start, stop), received = reply.meta["size"], reply.range, 0
                try:
                    for piece in reply.stream(PIECE_BYTES):
                        received += len(piece)
                        yield size, bytes(piece)
                    return
                except Exception:
                    # obstore resumes a download only within the retry window that began with its request.
                    if not received:
                        raise
                    if start + received == stop:
                        return
                    span = start + received, stop
        raise KeyError(name)

    def delete(self, names: Iterable[str]) -> None:
        self._delete([name for name in names if BLOB_NAME.fullmatch(name)])

    def names(self) -> list[str]:
        with self._client.asking(f"list {self.location}") as store:
            paths = [found["path"] for found in store.list_with_delimiter(self._prefix)["objects"]]
        # A console's marker for the folder itself is listed as the prefix without its slash.
        return list(filter(BLOB_NAME.fullmatch, (path[len(self._prefix) :] for path in paths)))

    def _check_name(self, name: str) -> None:
        if not BLOB_NAME.fullmatch(name):
            raise InvalidValueError(f"{name!r} cannot be the name of a stored object")

    def _delete(self, names: list[str]) -> None:
        if names:
            with self._client.asking(f"delete from {self.location}") as store:
                try:
                    store.delete([self._prefix + name for name in names])
                except FileNotFoundError as error:
                    # Azure's batches have no code.
                    if code_of(error) not in (None, self._client.cloud.absent):
                        raise
                    # Unlike S3, the other clouds report an absent object, and obstore then drops the rest.
                    if len(names) > 1:
                        map_at_once(self._delete, ([name] for name in names))

    def _create(self, name: str, data: bytes) -> bool:
        key, what = self._prefix + name, f"create {self.location}/{name}"
        with self._client.asking(what, len(data)) as store:
            from obstore.exceptions import AlreadyExistsError, GenericError

            failure: Exception
            window = Deadline(Clock(), config.CLOUD_RETRY_TIMEOUT)
            for _ in config.CLOUD_BACKOFF.tries(Clock()):
                try:
                    store.put(key, data, mode="create", use_multipart=False)
                    return True
                except AlreadyExistsError as error:
                    if code_of(error) in ("PreconditionFailed", "BlobAlreadyExists"):
                        return False
                    # obstore says the same of a 409, where a rival write is under way and may yet fail.
                    with suppress(FileNotFoundError):
                        store.head(key)
                        return False
                    failure = StorageError(
                        f"could not {what}: the server keeps reporting a conflict, and has no such object"
                    )
                except GenericError as error:
                    # obstore does not repeat a conditional write after a reset, since it may have landed.
                    # Repeating it is safe here, because whoever finds a name taken compares the bytes.
                    if not was_interrupted(error):
                        raise
                    failure = error
                if window.expired:
                    break
            raise failure


class Upload:
    """Turns writes into the iterator that `send` consumes in a thread of its own.

    Nothing is sent until there is more than one part. Until then, the bytes are in `head`.
    """

    def __init__(self, send: Callable[[Iterator[bytes]], None]) -> None:
        self.head = bytearray()
        self._send = send
        self._task: Task[None] | None = None
        self._pieces: SimpleQueue[bytes | bool] = SimpleQueue()
        """After the last piece comes whether the object is whole."""
        self._room: SimpleQueue[bool] = SimpleQueue()
        """True for each piece that the sender asks for, and False once it has stopped."""

    @property
    def started(self) -> bool:
        return self._task is not None

    def take(self, data: memoryview) -> None:
        if self._task is None:
            if len(self.head) + len(data) <= PART_BYTES:
                self.head += data
                return
            self._task = spawn_or_raise(self._run)
            head, self.head = self.head, bytearray()
            self.take(memoryview(head))
        for start in range(0, len(data), PIECE_BYTES):
            if not self._room.get():
                self._task.result()
                raise StorageError("the upload ended before its last byte")
            self._pieces.put(bytes(data[start : start + PIECE_BYTES]))

    def finish(self) -> None:
        self._pieces.put(True)
        if self._task:
            self._task.result()

    def abandon(self) -> None:
        """The sender's iterator raises, so that the parts are discarded and the object never shows."""
        self._pieces.put(False)

    def wait(self) -> None:
        if self._task:
            self._task.wait()

    def _run(self) -> None:
        try:
            self._send(self._arriving())
        finally:
            self._room.put(False)

    def _arriving(self) -> Iterator[bytes]:
        self._room.put(True)
        while isinstance(piece := self._pieces.get(), bytes):
            self._room.put(True)
            yield piece
        if not piece:
            raise StorageError("the upload was abandoned")


class Ranges:
    """Reads an object in ranges of `PART_BYTES`, and ahead of a reader that goes through them in order."""

    def __init__(self, size: int, first: bytes, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._number, self._current = 0, first
        self._ahead: dict[int, Task[bytes]] = {}

    def read_at(self, position: int, target: memoryview) -> int:
        number, offset = divmod(position, PART_BYTES)
        if number != self._number:
            count = PARTS_AT_ONCE if number == self._number + 1 else 1
            wanted = range(number, min(number + count, -(-self._size // PART_BYTES)))
            self._ahead = {part: self._ahead.get(part) or spawn(self._range, part) for part in wanted}
            self._number, self._current = number, self._ahead.pop(number).result()
        return copy_start(self._current, offset, target)

    def _range(self, number: int) -> bytes:
        return self._fetch(number * PART_BYTES, min((number + 1) * PART_BYTES, self._size))
