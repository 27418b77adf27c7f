"""Time, taken from outside so that tests can drive it."""

import time
from collections.abc import Iterator

# The pauses before each further look for something that should exist. A network file system can hide
# a new file from one reader for a moment.
_PAUSES = (0.05, 0.15, 0.4)
_PATIENCE = 2.0


class Clock:
    """The monotonic clock."""

    poll = 0.05
    """The longest real wait between two looks at the time, or for an interrupt."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def looks(clock: Clock, since: float | None = None) -> Iterator[None]:
    """Yield once for each look at something that may be hidden, pausing in between.

    Looks that share a `since` stop pausing soon after it, so that a thousand lost keys cost no
    more waiting than a few.
    """
    since = clock.now() if since is None else since
    yield
    for pause in _PAUSES:
        if clock.now() - since < _PATIENCE:
            clock.sleep(pause)
        yield
