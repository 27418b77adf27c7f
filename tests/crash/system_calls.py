"""Intercepts the directory sink's system calls, so that a test can watch, fail or delay them."""

import os
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

from rl_checkpoint.sinks import directory

READS = {"read", "stat", "listdir", "access"}


def plainly(name, act, *arguments):
    return act(*arguments)


class _Tapped:
    def __init__(self, system, tap):
        self._system, self._tap = system, tap

    def __getattr__(self, name):
        if name.isupper():
            return getattr(os, name)
        found = getattr(self._system, name)
        return partial(self._tap, name, found) if callable(found) else found


@contextmanager
def mounted(disk=None, tap=plainly):
    """Run the sink on a model disk, or the real one. Each call goes through `tap(name, act, *arguments)`.

    A save writes from several threads. A model disk takes their calls one at a time, each with its tap.
    """
    turn = threading.RLock() if disk else nullcontext()

    def in_turn(*call):
        with turn:
            return tap(*call)

    def read(path, *arguments, **options):
        return in_turn("read", lambda path: (disk.read if disk else open)(path, *arguments, **options), path)

    with (
        patch.object(directory, "os", _Tapped(disk or os, in_turn)),
        patch.object(directory, "open", read, create=True),
    ):
        yield
