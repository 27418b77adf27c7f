"""Writes a JSON lines file that appears whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rl_checkpoint.errors import InvalidValueError, StorageError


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


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
