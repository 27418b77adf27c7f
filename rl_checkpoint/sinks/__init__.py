"""Storage backends, and the functions that choose one from a path or a URL.

A `Sink` stores batches of tokens by key, and users may write their own. A `Folder` stores named blobs, and
can hold a whole checkpoint store. `base.py` defines both. `directory.py`, `objects.py` (buckets) and
`memory.py` implement `Folder`, and `FolderSink` makes a sink of any of them.
"""

import os
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.sinks.base import Folder, FolderSink, Sink
from rl_checkpoint.sinks.clouds import CLOUDS
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.sinks.memory import MemoryFolder
from rl_checkpoint.sinks.objects import open_objects

if TYPE_CHECKING:
    from rl_checkpoint.sinks.transferqueue import TransferQueueSink as TransferQueueSink

__all__ = ["Sink", "open_sink"]

Location = str | os.PathLike[str]


def __getattr__(name: str) -> object:
    """Imports `TransferQueueSink` only when it is asked for, since it loads Ray and torch."""
    if name != "TransferQueueSink":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rl_checkpoint.sinks import transferqueue

    return transferqueue.TransferQueueSink


def open_folder(location: Location) -> Folder:
    """Returns the folder at a path or URL, without creating it. A bad location is refused."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise InvalidTypeError(f"a location is a path or a URL, not {checks.shown(location)}")
    if text == "memory://":
        return MemoryFolder()
    if text.startswith(tuple(f"{scheme}://" for scheme in CLOUDS)):
        return open_objects(text)
    if local := re.fullmatch(r"file://(?:localhost)?(/.*)", text, re.DOTALL):
        text = unquote(local[1], errors="surrogateescape")
    # pathlib turns "s3://bucket" into "s3:/bucket", which must not become a local directory.
    if not text or "\0" in text or re.match(r"[A-Za-z][A-Za-z0-9+]+:/", text):
        buckets = ", ".join(f"'{scheme}://bucket/prefix'" for scheme in CLOUDS)
        raise InvalidValueError(
            f"cannot open {text!r}: give a path, 'file:///path', {buckets} or 'memory://'"
        )
    return DirectoryFolder(os.path.expanduser(text))


def open_sink(location: Location) -> Sink:
    """Opens a built-in sink.

    Args:
        location: A directory, as a path or "file:///path", which is created if it is absent; a prefix in an
            existing bucket, as "s3://bucket/prefix", "gs://bucket/prefix" or "az://container/prefix"; or
            "memory://", for a new sink in this process's memory. A bucket's endpoint and credentials come
            from the environment.

    Returns:
        The sink.

    Raises:
        ValueError: The location has none of these forms, or a cloud's environment variable is malformed.
        StorageError: The directory cannot be created, or the bucket cannot be reached.
        CheckpointError: The extra for that cloud is not installed.
    """
    folder = open_folder(location)
    folder.make()
    folder.exists()  # In a bucket, this first request shows up a wrong bucket, endpoint or key.
    return FolderSink(folder)
