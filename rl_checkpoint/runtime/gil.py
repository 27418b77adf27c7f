"""Long loops that leave room for an engine's thread.

A decode step gives up the GIL at each array operation. While another thread runs Python code, it then waits
for the interpreter's switch interval, 5 ms, every time.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_ITEMS_PER_TURN = 32


def sharing_the_gil(items: Iterable[T]) -> Iterator[T]:
    """The same items. Between some of them, a thread that waits for the GIL gets it."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % _ITEMS_PER_TURN:
            time.sleep(0)
