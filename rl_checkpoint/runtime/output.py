"""Writes the files that a command produces for the user, such as an export or the generated samples.

A file is written under a temporary name and then renamed, so a crash never leaves half a file at the path
that the user gave.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError


def check_writable(path: Path) -> None:
    """Creates the file's folder and checks that it is writable, so that a long job fails before it starts.

    Raises:
        InvalidValueError: The path is a stream, a folder or a device, which a rename must not replace.
        StorageError: The folder cannot be created or written to.
    """
    try:
        # /dev/stdout may lead to a file that the shell is appending to, which must not be replaced.
        is_stream = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
        if is_stream or (path.exists() and not path.is_file()):
            raise InvalidValueError(f"cannot write {path}: it exists and is not a regular file")
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` only if the block ends without an error.

    Raises:
        StorageError: The file cannot be written, or the block raised an `OSError`.
    """
    target = path.resolve()
    partial = target.with_name(f".rl-checkpoint.{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except CheckpointError:
        raise  # A `StorageError` is also an `OSError`, but it is about the store and not this file.
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)
