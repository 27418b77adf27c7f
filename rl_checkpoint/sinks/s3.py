"""A folder that is a prefix in an S3 bucket.

Invariant: a blob is absent only if the server says so of that key, and a name is taken only if the
server says that the blob is there. Every other refusal is a `StorageError`.
"""

import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError, StorageError
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import s3_client
from rl_checkpoint.sinks.base import BLOB_NAME, PIECE_BYTES, check_same
from rl_checkpoint.sinks.s3_client import Client, code_of

SCHEME = "s3://"
_BUCKET = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{1,254}")
_SEGMENT = re.compile(r"(?!\.\.?\Z)[^\x00-\x1f\x7f\ud800-\udfff]+")
_MAX_PREFIX_BYTES = 800  # A key has at most 1,024, with the folder's and the blob's name.
_PROBE = ".if-none-match"
_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4


def open_s3(url: str) -> "S3Folder":
    """The prefix is taken as it is written: nothing in it is a query or an escape."""
    bucket, *segments = url.removeprefix(SCHEME).rstrip("/").split("/")
    if not _BUCKET.fullmatch(bucket):  # The URL is not shown, since it may hold "key:secret@".
        raise InvalidValueError(
            "an S3 location is 's3://bucket/prefix', with only letters, digits, '.', '_' and '-' in the "
            "bucket's name. The endpoint and the keys come from the AWS_* environment variables"
        )
    prefix = "".join(f"{segment}/" for segment in segments)
    if not all(map(_SEGMENT.fullmatch, segments)) or len(prefix.encode()) > _MAX_PREFIX_BYTES:
        raise InvalidValueError(
            f"cannot open {url!r}: a prefix has at most {_MAX_PREFIX_BYTES} bytes, no control character, "
            "and no part that is empty, '.' or '..'"
        )
    return S3Folder(Client(bucket), prefix)


class S3Folder:
    """A prefix with one object for each blob."""

    durable = True

    def __init__(self, client: Client, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self.location = f"{SCHEME}{client.bucket}/{prefix}".removesuffix("/")

    def child(self, name: str) -> "S3Folder":
        return S3Folder(self._client, f"{self._prefix}{name}/")

    def make(self) -> None:
        """A prefix needs no making. This sends no request, and sets up the client for threads to share."""
        with self._client.asking(f"open {self.location}"):
            pass

    def exists(self) -> bool:
        """Whether anything lies under the prefix."""
        with self._client.asking(f"list {self.location}") as store:
            return bool(next(iter(store.list(self._prefix, chunk_size=1)), None))

    def inode(self) -> None:
        """A prefix cannot be renamed, only copied."""

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        key, size = self._new_key(name), sum(memoryview(part).nbytes for part in parts)
        if size <= _PART_BYTES and self._client.accepts_conditions:
            try:
                if not self._create(name, b"".join(parts)):
                    check_same(self, name, parts)
                return
            except s3_client.UnsupportedError:
                self._client.accepts_conditions = False
        with self._client.asking(f"write {self.location}/{name}") as store:
            with suppress(FileNotFoundError):  # This upload cannot be conditional, so ask first.
                store.head(key)
                return check_same(self, name, parts)
            if size <= _PART_BYTES:
                store.put(key, b"".join(parts), use_multipart=False)
                return
            part_bytes = max(_PART_BYTES, size // _MAX_PARTS + 1)

            def upload() -> None:
                store.put(key, _slices(parts), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

            try:
                upload()
            except FileNotFoundError:
                upload()  # If the reply to its completion was lost, the retry found the upload gone.

    def check_can_create(self) -> None:
        """Create one object twice. It stays, since deleting it could mislead another writer's check."""
        if self._client.honours_conditions:
            return
        if self._create(_PROBE, b"") and self._create(_PROBE, b""):
            with suppress(StorageError):
                self._delete([_PROBE])
            raise StorageError(
                f"the server of {self.location} ignores If-None-Match, so two writers could overwrite each "
                "other's checkpoints. Keep the store on one that has conditional writes; this one can "
                "still be the sink"
            )
        self._client.honours_conditions = True

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """If a reply is lost, the retry meets its own blob and gives False. The bytes tell whose it is."""
        self._new_key(name)
        self.check_can_create()
        return self._create(name, b"".join(parts))

    def get(self, name: str) -> bytes:
        buffer = io.BytesIO()  # Joining the pieces would hold a large blob twice.
        buffer.writelines(self.stream(name))
        return buffer.getvalue()

    def stream(self, name: str) -> Iterator[bytes]:
        if BLOB_NAME.fullmatch(name):
            with self._client.asking(f"read {self.location}/{name}") as store:
                try:
                    yield from map(bytes, store.get(self._prefix + name).stream(PIECE_BYTES))
                    return
                except FileNotFoundError as error:
                    if code_of(error) != "NoSuchKey":
                        raise
        raise KeyError(name)

    def delete(self, names: Iterable[str]) -> None:
        self._delete([name for name in names if BLOB_NAME.fullmatch(name)])

    def names(self) -> list[str]:
        with self._client.asking(f"list {self.location}") as store:
            paths = [found["path"] for found in store.list_with_delimiter(self._prefix)["objects"]]
        # A console's marker for the folder itself is listed as the prefix without its slash.
        return list(filter(BLOB_NAME.fullmatch, (path[len(self._prefix) :] for path in paths)))

    def sync(self) -> None:
        """An object is durable before it shows."""

    def unfinished(self) -> list[str]:
        """obstore cannot list unfinished uploads. They are for the bucket's lifecycle rule to remove."""
        return []

    def discard_unfinished(self, names: Collection[str]) -> None:
        pass

    def _new_key(self, name: str) -> str:
        if not BLOB_NAME.fullmatch(name):
            raise InvalidValueError(f"{name!r} cannot be the name of a stored object")
        return self._prefix + name

    def _delete(self, names: list[str]) -> None:
        if names:
            with self._client.asking(f"delete from {self.location}") as store:
                store.delete([self._prefix + name for name in names])

    def _create(self, name: str, data: bytes) -> bool:
        key, what = self._prefix + name, f"create {self.location}/{name}"
        with self._client.asking(what) as store:
            from obstore.exceptions import AlreadyExistsError, GenericError

            failure: Exception
            for _ in config.S3_BACKOFF.tries(Clock()):
                try:
                    store.put(key, data, mode="create")
                    return True
                except AlreadyExistsError as error:
                    if code_of(error) == "PreconditionFailed":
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
                    if not s3_client.was_interrupted(error):
                        raise
                    failure = error
            raise failure


def _slices(parts: Sequence[Bytes]) -> Iterator[memoryview]:
    """The bytes in small pieces, so that an upload never holds a second copy of them all."""
    for part in parts:
        view = memoryview(part)
        for start in range(0, len(view), _PART_BYTES):
            yield view[start : start + _PART_BYTES]
