"""Hashes a job's *identity*: the settings and source files that must be unchanged for it to catch up.

A restarted job reuses the rollouts of its unsaved steps only if it will train the same weights again. So the
user's `identity=` argument is stored with each checkpoint, and compared after a restart. It is stored as one
digest for each *part* (a setting or a module), so that a message can say which part has changed.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import xxhash

from rl_checkpoint.checkpoint.sources import file_to_import, source_files, text_of
from rl_checkpoint.errors import InvalidTypeError

SOURCE = "the source of "
"""The prefix of a part that is a source file. The module's name follows it."""
TASKS = "the tasks"
"""The part that stands for a pool's dataset. Each episode checks its own task, so it can outlive a change."""
_PATH = "the path of "
"""The prefix of an entry that holds a module's path, in case a restart cannot find the module by name.

Such an entry is stored among the parts, and is never compared.
"""


@dataclasses.dataclass(frozen=True)
class SourcesOf:
    """In an identity, this stands for a function's source files, but not for the arguments bound to it."""

    function: object


def parts_of(identity: object) -> dict[str, str]:
    """Returns the digest of each part of an identity.

    Each entry of a dict is a part. Each function or class in the identity adds a part for every source file
    that it uses. A value that is neither plain data nor code raises `InvalidTypeError`.
    """
    code: list[object] = []

    def plain(value: Any, is_strict: bool = True) -> object:
        """Converts a value to JSON data, and collects the functions and classes in it in `code`.

        A callable's bound arguments may be any objects, so they are converted without `is_strict`: an unknown
        object then stands for its type.
        """
        if isinstance(value, SourcesOf):
            code.append(value.function)
            return None
        if isinstance(value, Mapping):
            return {repr(key): plain(item, is_strict) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, is_strict) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(plain(list(value), is_strict), key=repr)  # type: ignore[call-overload]
        if isinstance(value, PurePath | Enum | bytes):
            return str(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if callable(value) or isinstance(value, ModuleType):
            code.append(value)
        if isinstance(value, partial):
            return plain([value.func, value.args, value.keywords], is_strict=False)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
            return plain(fields, is_strict=not callable(value))
        if hasattr(value, "tolist") and not callable(value):
            return value.tolist()
        if callable(value) or isinstance(value, ModuleType) or not is_strict:
            named = value if hasattr(value, "__name__") else type(value)
            return [getattr(named, "__module__", None), getattr(named, "__qualname__", named.__name__)]
        raise InvalidTypeError(
            "identity must be plain data, such as strings, numbers, lists and dicts, or functions and "
            f"classes: it holds a value of type {type(value).__name__}"
        )

    if not isinstance(identity, Mapping):
        identity = {} if identity is None else {"identity": identity}
    parts = {str(name): _digest(json.dumps(plain(value), sort_keys=True)) for name, value in identity.items()}
    return parts | {SOURCE + module: _files_digest(files) for module, files in source_files(code).items()}


def as_plain_data(settings: object) -> Any:
    """Converts a trainer's settings to JSON data.

    Any other object becomes the name of its type, since its `repr` may hold an address that changes.
    """

    def named(unknown: object) -> str:
        return str(unknown) if isinstance(unknown, Enum) else type(unknown).__name__

    return json.loads(json.dumps(settings, default=named, skipkeys=True))


def parts_of_modules(paths: Mapping[str, str]) -> dict[str, str]:
    """Returns the parts for modules that a worker has used, given each module's path on that worker."""
    parts = {_PATH + module: path for module, path in paths.items()}
    return parts | {
        SOURCE + module: _files_digest([file_to_import(module) or path]) for module, path in paths.items()
    }


def with_sources_of(parts: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Adds to `parts` the source files that only the `earlier` identity has, hashed as they are now.

    The earlier job found those files in use while it ran, so the restarted job has not met them yet.
    """
    modules = (part.removeprefix(SOURCE) for part in earlier.keys() - parts.keys() if part.startswith(SOURCE))
    return {**parts, **parts_of_modules({module: earlier.get(_PATH + module, "") for module in modules})}


def changed_parts(earlier: Mapping[str, str], parts: Mapping[str, str]) -> list[str]:
    """Returns the names of the parts that differ between two identities.

    A source file that only the new identity has is no change: it may merely have been found sooner this time.
    """
    names = {*earlier, *(part for part in parts if not part.startswith(SOURCE))}
    return sorted(
        part for part in names if earlier.get(part) != parts.get(part) and not part.startswith(_PATH)
    )


def _files_digest(paths: Iterable[str]) -> str:
    return _digest("\0".join(sorted(map(text_of, paths))))


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
