"""Where batches are kept."""

import os
import re
from typing import TYPE_CHECKING

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.sinks.base import Folder, FolderSink, Sink
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.sinks.memory import MemoryFolder
from rl_checkpoint.sinks.s3 import SCHEME, open_s3

if TYPE_CHECKING:
    from rl_checkpoint.sinks.transferqueue import TransferQueueSink as TransferQueueSink

__all__ = ["Sink", "open_sink"]

Location = str | os.PathLike[str]


def __getattr__(name: str) -> object:
    """`TransferQueueSink` loads Ray and torch, so it is imported only when asked for."""
    if name != "TransferQueueSink":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rl_checkpoint.sinks import transferqueue

    return transferqueue.TransferQueueSink


def open_folder(location: Location) -> Folder:
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise InvalidTypeError(f"a location is a path or a URL, not {checks.shown(location)}")
    if text == "memory://":
        return MemoryFolder()
    if text.startswith(SCHEME):
        return open_s3(text)
    # pathlib turns "s3://bucket" into "s3:/bucket", which must not become a local directory.
    if not text or "\0" in text or re.match(r"[A-Za-z][A-Za-z0-9+]+:/", text):
        raise InvalidValueError(f"cannot open {text!r}: give a path, 'memory://' or 's3://bucket/prefix'")
    return DirectoryFolder(os.path.expanduser(text))


def open_sink(location: Location) -> Sink:
    """The sink at a path (created if absent), a new one for `"memory://"`, or one at `"s3://bucket/prefix"`."""
    folder = open_folder(location)
    folder.make()
    folder.exists()  # On S3, this first request shows up a wrong bucket, endpoint or key.
    return FolderSink(folder)
