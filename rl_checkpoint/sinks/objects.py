"""The `Folder` for a prefix in a bucket of S3, Google Cloud Storage or Azure. `clouds.py` has the client.

Invariant: a blob is absent only if the server says so of that key, and a name is taken only if the server
says that the blob is there. Every other refusal is a `StorageError`. So a wrong bucket or an outage never
passes for an empty store, or for a commit by another writer.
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
from rl_checkpoint.runtime.threads import Task, map_at_once, spawn, spawn_or_raise
from rl_checkpoint.sinks.base import BLOB_NAME, PIECE_BYTES, Folder, check_same, digest_of
from rl_checkpoint.sinks.clouds import BucketClient, UnsupportedError, code_of, was_interrupted
from rl_checkpoint.sinks.files import BlobReader, BlobWriter, read_from_buffer

_BUCKET = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{1,254}")
_SEGMENT = re.compile(r"(?!\.\.?\Z)[^\x00-\x1f\x7f\ud800-\udfff]+")
# A key has at most 1,024 bytes, which must also hold the names of a subfolder and a blob.
_MAX_PREFIX_BYTES = 800
_PROBE = ".if-none-match"
"""The name of the empty object with which `check_can_create` tests the server."""
_MAX_PARTS = 10_000
_UNKNOWN_SIZE = 150 << 30
"""The size that is assumed for an upload of unknown size. It makes the parts about 30 MiB."""

# A large object moves in parts, a few at a time, so that memory stays small whatever its size.
PART_BYTES = 8 << 20
PARTS_AT_ONCE = 4


def open_objects(url: str) -> "ObjectFolder":
    """Returns the folder at a bucket's URL. The prefix is literal: "?" and "%20" have no special meaning."""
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
    return ObjectFolder(BucketClient(scheme, bucket), prefix)


class ObjectFolder(Folder):
    """A prefix with one object for each blob. Unfinished uploads are left to the bucket's lifecycle rule."""

    durable = True

    def __init__(self, client: BucketClient, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self.location = f"{client.scheme}://{client.bucket}/{prefix}".removesuffix("/")

    def child(self, name: str) -> "ObjectFolder":
        return ObjectFolder(self._client, f"{self._prefix}{name}/")

    def children(self) -> list[str]:
        with self._client.requesting(f"list {self.location}") as store:
            paths = store.list_with_delimiter(self._prefix)["common_prefixes"]
        return sorted(path[len(self._prefix) :] for path in paths)

    def make(self) -> None:
        """A prefix needs no making. This sends no request, and sets up the client for threads to share."""
        with self._client.requesting(f"open {self.location}"):
            pass

    def exists(self) -> bool:
        """Whether anything lies under the prefix."""
        with self._client.requesting(f"list {self.location}") as store:
            return bool(next(iter(store.list(self._prefix, chunk_size=1)), None))

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        with self.writing(name, sum(memoryview(part).nbytes for part in parts)) as file:
            file.writelines(parts)

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[BinaryIO]:
        self._check_name(name)
        upload = StreamingUpload(lambda pieces: self._put_in_parts(name, pieces, size or _UNKNOWN_SIZE))
        try:
            with BlobWriter(upload.take).opened() as file:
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
        """Writes a small blob in one request, conditionally if the server accepts that."""
        if self._client.accepts_conditions:
            try:
                if not self._create(name, data):
                    check_same(self, name, digest_of([data]))
                return
            except UnsupportedError:
                self._client.accepts_conditions = False
        with self._client.requesting(f"write {self.location}/{name}", len(data)) as store:
            if self._has(name):
                return check_same(self, name, digest_of([data]))
            store.put(self._prefix + name, data, use_multipart=False)

    def _put_in_parts(self, name: str, pieces: Iterator[bytes], size: int) -> None:
        """Writes a large blob as a multipart upload."""
        part_bytes = max(PART_BYTES, 2 * size // _MAX_PARTS)
        digest = xxhash.xxh3_128()
        is_whole = False

        def digested() -> Iterator[bytes]:
            nonlocal is_whole
            for piece in pieces:
                digest.update(piece)
                yield piece
            is_whole = True

        with self._client.requesting(f"write {self.location}/{name}", part_bytes) as store:
            # A multipart upload cannot be conditional, so the name is checked first.
            if self._has(name):
                return check_same(self, name, digest_of(pieces))
            try:
                store.put(
                    self._prefix + name, digested(), chunk_size=part_bytes, max_concurrency=PARTS_AT_ONCE
                )
            except FileNotFoundError:
                # The upload may have succeeded: if the reply to its last request was lost, obstore's retry
                # finds the upload gone.
                if not (is_whole and self._has(name)):
                    raise
                check_same(self, name, digest.digest())

    def _has(self, name: str) -> bool:
        with (
            self._client.requesting(f"look for {self.location}/{name}") as store,
            suppress(FileNotFoundError),
        ):
            store.head(self._prefix + name)
            return True
        return False

    def check_can_create(self) -> None:
        """Creates one object twice, which must fail the second time.

        The object is left there, since deleting it could mislead the check of another writer.
        """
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
        """Also returns False if a reply was lost and the retry met this very blob.

        The caller must then compare the bytes to tell whose blob it is.
        """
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
        size = 0
        first = io.BytesIO()
        # The first part is read without a byte range, which the server would refuse for an empty object.
        with closing(self._download(name)) as pieces:
            for size, piece in pieces:  # noqa: B007
                if first.write(piece[: PART_BYTES - first.tell()]) < len(piece):
                    break

        def fetch(start: int, stop: int) -> bytes:
            return b"".join(piece for _, piece in self._download(name, (start, stop)))

        with BlobReader(size, _ReadAhead(size, first.getvalue(), fetch).read_at).opened() as file:
            yield file

    def _download(
        self, name: str, span: tuple[int, int] | None = None
    ) -> Generator[tuple[int, bytes], None, None]:
        """Yields each piece of an object, or of a range of it, together with the object's size.

        A download that breaks is continued from where it was.
        """
        if not BLOB_NAME.fullmatch(name):
            raise KeyError(name)
        with self._client.requesting(f"read {self.location}/{name}") as store:
            while True:
                try:
                    reply = store.get(self._prefix + name, options={"range": span} if span else {})
                except FileNotFoundError as error:
                    if code_of(error) != self._client.cloud.absent:
                        raise
                    break
                size = reply.meta["size"]
                (start, stop) = reply.range
                received = 0
                try:
                    for piece in reply.stream(PIECE_BYTES):
                        received += len(piece)
                        yield size, bytes(piece)
                    return
                except Exception:
                    # obstore resumes a download only within the retry window that began with its request, so
                    # a long one is resumed here, as long as it makes progress.
                    if not received:
                        raise
                    if start + received == stop:
                        return
                    span = start + received, stop
        raise KeyError(name)

    def delete(self, names: Iterable[str]) -> None:
        self._delete([name for name in names if BLOB_NAME.fullmatch(name)])

    def names(self) -> list[str]:
        with self._client.requesting(f"list {self.location}") as store:
            paths = [found["path"] for found in store.list_with_delimiter(self._prefix)["objects"]]
        # A console's marker for the folder itself is listed as the prefix without its slash.
        return list(filter(BLOB_NAME.fullmatch, (path[len(self._prefix) :] for path in paths)))

    def _check_name(self, name: str) -> None:
        if not BLOB_NAME.fullmatch(name):
            raise InvalidValueError(f"{name!r} cannot be the name of a stored object")

    def _delete(self, names: list[str]) -> None:
        if names:
            with self._client.requesting(f"delete from {self.location}") as store:
                try:
                    store.delete([self._prefix + name for name in names])
                except FileNotFoundError as error:
                    # Errors within Azure's batch deletes have no code.
                    if code_of(error) not in (None, self._client.cloud.absent):
                        raise
                    # Unlike S3, the other clouds report an absent object, and obstore then skips the rest. So
                    # each name is deleted on its own.
                    if len(names) > 1:
                        map_at_once(self._delete, ([name] for name in names))

    def _create(self, name: str, data: bytes) -> bool:
        """Writes an object with a conditional request. Returns False if the name is taken."""
        key = self._prefix + name
        what = f"create {self.location}/{name}"
        with self._client.requesting(what, len(data)) as store:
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
                    # obstore raises the same error for a 409 reply, which only means that another write of
                    # this key is under way. That write may yet fail.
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


class StreamingUpload:
    """Turns a file's writes into an iterator of pieces, which `send` consumes in a thread of its own.

    The thread starts only when there is more than one part. Until then the bytes wait in `head`, so that the
    caller can send a small blob in a single request.
    """

    def __init__(self, send: Callable[[Iterator[bytes]], None]) -> None:
        self.head = bytearray()
        self._send = send
        self._task: Task[None] | None = None
        self._pieces: SimpleQueue[bytes | bool] = SimpleQueue()
        """The pieces for the sender. After the last comes True if the object is whole, and False if not."""
        self._demand: SimpleQueue[bool] = SimpleQueue()
        """True for each piece that the sender asks for, and False once it has stopped."""

    @property
    def started(self) -> bool:
        return self._task is not None

    def take(self, data: memoryview) -> None:
        """Adds bytes, and waits while the sender is behind. It raises the sender's error, if there is one."""
        if self._task is None:
            if len(self.head) + len(data) <= PART_BYTES:
                self.head += data
                return
            self._task = spawn_or_raise(self._run)
            head = self.head
            self.head = bytearray()
            self.take(memoryview(head))
        for start in range(0, len(data), PIECE_BYTES):
            if not self._demand.get():
                self._task.result()
                raise StorageError("the upload ended before its last byte")
            self._pieces.put(bytes(data[start : start + PIECE_BYTES]))

    def finish(self) -> None:
        """Ends the object, and waits until it is sent. It raises the sender's error, if there is one."""
        self._pieces.put(True)
        if self._task:
            self._task.result()

    def abandon(self) -> None:
        """Makes the sender's iterator raise, so that the parts are discarded and the object never appears."""
        self._pieces.put(False)

    def wait(self) -> None:
        """Waits for the sender to stop, and ignores its error."""
        if self._task:
            self._task.wait()

    def _run(self) -> None:
        try:
            self._send(self._iterate_pieces())
        finally:
            self._demand.put(False)

    def _iterate_pieces(self) -> Iterator[bytes]:
        self._demand.put(True)
        while isinstance(piece := self._pieces.get(), bytes):
            self._demand.put(True)
            yield piece
        if not piece:
            raise StorageError("the upload was abandoned")


class _ReadAhead:
    """Reads an object in ranges of `PART_BYTES`, and fetches ahead while they are read in order.

    `first` is the first range, and `fetch(start, stop)` downloads any other.
    """

    def __init__(self, size: int, first: bytes, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._number = 0
        self._current = first
        self._ahead: dict[int, Task[bytes]] = {}

    def read_at(self, position: int, target: memoryview) -> int:
        """Serves as the `read_at` of a `BlobReader`."""
        number, offset = divmod(position, PART_BYTES)
        if number != self._number:
            count = PARTS_AT_ONCE if number == self._number + 1 else 1
            part_count = (self._size + PART_BYTES - 1) // PART_BYTES
            wanted = range(number, min(number + count, part_count))
            self._ahead = {part: self._ahead.get(part) or spawn(self._range, part) for part in wanted}
            self._current = self._ahead.pop(number).result()
            self._number = number
        return read_from_buffer(self._current, offset, target)

    def _range(self, number: int) -> bytes:
        return self._fetch(number * PART_BYTES, min((number + 1) * PART_BYTES, self._size))
