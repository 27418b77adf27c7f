"""Reading batches back from a sink.

Invariant: a batch that is absent or damaged is never confused with a sink that is down. The first
gives a `Damage`, and the second raises.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rl_checkpoint import config
from rl_checkpoint.errors import DamagedError, InvalidTypeError
from rl_checkpoint.format.batch import Batch, frame_of
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import map_ahead
from rl_checkpoint.sinks.base import Sink, list_keys, reaching

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 8
_MISSES_WAITED_FOR = 8  # After so many batches that stayed absent, more are lost and not hidden.


def expected(read: Callable[[], T], clock: Clock, *, wait: bool = True) -> T | None:
    """Read something that should exist, with retries while it raises `KeyError`. None if it stays absent."""
    for _ in config.HIDDEN_FILE_BACKOFF.tries(clock) if wait else [None]:
        try:
            return read()
        except KeyError:
            continue
    return None


class Fetcher:
    """The reads of one operation. They raise `TimedOutError` once the sink has stopped making progress."""

    def __init__(self, sink: Sink, deadline: Deadline) -> None:
        self.sink, self.deadline = sink, deadline
        self._misses = 0

    def batch(self, key: str, digest: int | None = None) -> Batch | Damage:
        """One verified batch. This waits for as long as the sink takes, so call it through `map`."""
        try:
            with reaching(f"read batch {key}"):
                batch = expected(
                    lambda: self._get(key), self.deadline.clock, wait=self._misses < _MISSES_WAITED_FOR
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
        return self.call(lambda: list_keys(self.sink))

    def call(self, function: Callable[[], R]) -> R:
        """Make one request of the sink."""
        (result,) = self.map(lambda _: function(), [None])
        return result

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """The results in order. Only a few run ahead of the consumer, so that memory stays bounded."""
        return map_ahead(function, items, _AT_ONCE, self.deadline)
