"""How `tune` leaves nothing behind: it writes only in a scratch folder, whose removal no signal stops."""

import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rl_checkpoint.format import keys
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.sinks.directory import DirectoryFolder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def scratch_in(store: Folder) -> Iterator[Folder]:
    """Makes a folder that no store or sink lists. Removes it on exit, with any parents made for it."""
    scratch = store.child(f".tune-{keys.token()}")
    is_directory = isinstance(scratch, DirectoryFolder)
    absent = [path for path in Path(scratch.location).parents if is_directory and not path.exists()]
    try:
        scratch.make()
        yield scratch
    finally:
        if not is_directory:
            scratch.delete(scratch.names())
        elif scratch.exists():
            shutil.rmtree(scratch.location)
        for path in absent:
            with suppress(OSError):  # Someone else has begun to use it.
                path.rmdir()


@contextmanager
def signals_deferred() -> Iterator[Callable[[], None]]:
    """In this block, a signal to stop takes effect only when the yielded function is called, or on exit."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    earlier = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield check
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    check()
