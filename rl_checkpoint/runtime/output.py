"""Output files that appear whole or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError


def check_writable(path: Path) -> None:
    """Makes the file's folder and checks that it can be written to. Call it before a long job starts."""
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
    """Yields a temporary file, which replaces `path` only if the block ends without an error."""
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
