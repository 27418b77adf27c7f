"""What makes a restarted job the same job: its settings, and the source files of its functions.

An identity is a digest for each *part*, so that a message can say which part has changed.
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
"""The name of a part that is a source file begins with this, and ends with its module's name."""
_PATH = "the path of "
"""Such an entry is no part. It says where a module lay, in case a restart cannot find it by its name."""


@dataclasses.dataclass(frozen=True)
class SourcesOf:
    """In an identity, it stands for a function's source files, and not for the arguments bound to it."""

    function: object


def parts_of(identity: object) -> dict[str, str]:
    """Each entry of a dict is a part. A function or class in it adds the source files that it uses."""
    code: list[object] = []

    def plain(value: Any, is_strict: bool = True) -> object:
        """What a function has bound may be any object, and is then known by its type."""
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

    named = identity if isinstance(identity, Mapping) else {} if identity is None else {"identity": identity}
    parts = {str(name): _digest(json.dumps(plain(value), sort_keys=True)) for name, value in named.items()}
    return parts | {SOURCE + module: _files_digest(files) for module, files in source_files(code).items()}


def as_plain_data(settings: object) -> Any:
    """An object among them is named by its type, since its `repr` may hold an address that changes."""

    def named(unknown: object) -> str:
        return str(unknown) if isinstance(unknown, Enum) else type(unknown).__name__

    return json.loads(json.dumps(settings, default=named, skipkeys=True))


def parts_of_modules(paths: Mapping[str, str]) -> dict[str, str]:
    """The parts for modules that were met elsewhere, each with the path that it had there."""
    parts = {_PATH + module: path for module, path in paths.items()}
    return parts | {
        SOURCE + module: _files_digest([file_to_import(module) or path]) for module, path in paths.items()
    }


def with_sources_of(parts: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Adds the files that an earlier start found in use while it ran, as they are now."""
    modules = (part.removeprefix(SOURCE) for part in earlier.keys() - parts.keys() if part.startswith(SOURCE))
    return {**parts, **parts_of_modules({module: earlier.get(_PATH + module, "") for module in modules})}


def changed_parts(earlier: Mapping[str, str], parts: Mapping[str, str]) -> list[str]:
    """A file that only the new identity has is no change: it may merely have been found earlier this time."""
    names = {*earlier, *(part for part in parts if not part.startswith(SOURCE))}
    return sorted(
        part for part in names if earlier.get(part) != parts.get(part) and not part.startswith(_PATH)
    )


def _files_digest(paths: Iterable[str]) -> str:
    return _digest("\0".join(sorted(map(text_of, paths))))


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
