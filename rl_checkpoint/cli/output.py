"""Output files that appear whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.format import keys


def check_writable(path: Path) -> None:
    """Fails before the work is done, not after it. Makes the file's folder."""
    try:
        if path.exists() and not path.is_file():
            raise InvalidValueError(f"cannot write {path}: it exists and is not a regular file")
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    partial = target.with_name(f".rl-checkpoint.{keys.token()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except CheckpointError:
        raise  # It is the store's, and not this file's.
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with whole_file(path) as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
