"""Reads batches from a sink, and describes stored files that are missing or damaged.

Invariant: a missing or damaged file is never confused with a sink that is down. Damage is returned as a
`Damage` value, so that a reader can carry on with the other calls. A sink that is down raises `StorageError`,
since its data may be intact.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

from rl_checkpoint import config
from rl_checkpoint.errors import DamagedError, InvalidTypeError
from rl_checkpoint.format.batch import Batch, frame_of
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import map_ahead
from rl_checkpoint.sinks.base import Sink, as_storage_error, list_keys

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 8
_MAX_MISSES_RETRIED = 8
"""Once this many batches have stayed absent, further ones are assumed lost, and are not waited for."""


class Damage(NamedTuple):
    """Describes a file that is missing, or whose bytes differ from those that were written."""

    kind: Literal["batch", "manifest", "state file", "file of samples", "folder of samples"]
    name: str
    """A batch's key, or another file's path."""
    cause: str | None = None
    """What is wrong with the bytes, or None if the file is missing."""

    @property
    def problem(self) -> str:
        return "is missing" if self.cause is None else f"is damaged ({self.cause})"

    def __str__(self) -> str:
        return f"{self.kind} {self.name} {self.problem}"


class DamagedFileError(DamagedError):
    """Raised for damage to a file without which a checkpoint cannot be read at all, such as its manifest."""

    def __init__(self, damage: Damage) -> None:
        super().__init__(damage)
        self.damage = damage

    def __str__(self) -> str:
        return f"{self.damage.name}: the {self.damage.kind} {self.damage.problem}"


def read_expected(read: Callable[[], T], clock: Clock, *, wait: bool = True) -> T | None:
    """Reads a file that should exist, and returns None if it stays absent.

    A network file system can hide a new file for a moment, so unless `wait` is False, `read` is retried while
    it raises `KeyError`.
    """
    for _ in config.HIDDEN_FILE_BACKOFF.tries(clock) if wait else [None]:
        try:
            return read()
        except KeyError:
            continue
    return None


class Fetcher:
    """Makes one operation's requests to a sink in background threads, so that a hung sink cannot block it.

    Requests raise `TimedOutError` once the sink has made no progress for the length of the deadline.
    """

    def __init__(self, sink: Sink, deadline: Deadline) -> None:
        self.sink = sink
        self.deadline = deadline
        self._misses = 0

    def batch(self, key: str, digest: int | None = None) -> Batch | Damage:
        """Reads one batch, and checks its key and digest.

        This blocks for as long as the sink takes, so call it through `map`.
        """
        try:
            with as_storage_error(f"read batch {key}"):
                batch = read_expected(
                    lambda: self._get(key), self.deadline.clock, wait=self._misses < _MAX_MISSES_RETRIED
                )
        except DamagedError as error:
            return Damage("batch", key, str(error))
        if batch is None:
            self._misses += 1
            return Damage("batch", key)
        if batch.key != key or digest not in (None, frame_of(batch).digest):
            return Damage("batch", key, "it is not the batch that was written")
        return batch

    def _get(self, key: str) -> Batch:
        batch = self.sink.get(key)
        if not isinstance(batch, Batch):
            raise InvalidTypeError(f"a sink's get must return a Batch, not {type(batch).__name__}")
        return batch

    def listing(self) -> list[str]:
        """Returns all the keys in the sink."""
        return self.call(lambda: list_keys(self.sink))

    def call(self, function: Callable[[], R]) -> R:
        """Runs one request to the sink under the deadline."""
        (result,) = self.map(lambda _: function(), [None])
        return result

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yields the results in order. Only a few run ahead of the consumer, so memory stays bounded."""
        return map_ahead(function, items, _AT_ONCE, self.deadline)
