"""What makes a restarted job the same job: its settings, and the source files of its functions.

An identity is a digest for each *part*, so that a message can say which part has changed.
"""

import dis
import inspect
import json
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from rl_checkpoint.errors import InvalidTypeError

SOURCE = "the source of "
"""The name of a part that is a source file begins with this, and ends with its module's name."""

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_MAX_ITEMS = 1_000
"""How many items of a list or dict are searched for functions."""


def parts_of(identity: object) -> dict[str, str]:
    """Each entry of a dict is a part. A function or class in it adds the source files that it uses."""
    code: list[object] = []

    def plain(value: Any) -> object:
        if isinstance(value, Mapping):
            return {repr(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, set | frozenset):
            return sorted(map(plain, value), key=repr)
        if isinstance(value, PurePath | Enum | bytes):
            return str(value)
        if callable(value) or isinstance(value, ModuleType):
            code.append(value)
            return getattr(value, "__qualname__", type(value).__name__)
        if value is None or isinstance(value, str | int | float):
            return value
        if hasattr(value, "tolist"):
            return value.tolist()
        raise InvalidTypeError(
            "identity must be plain data, such as strings, numbers, lists and dicts, or functions and "
            f"classes: it holds a value of type {type(value).__name__}"
        )

    named = identity if isinstance(identity, Mapping) else {} if identity is None else {"identity": identity}
    parts = {str(name): _digest(json.dumps(plain(value), sort_keys=True)) for name, value in named.items()}
    return parts | {SOURCE + module: _files_digest(files) for module, files in source_files(code).items()}


def parts_of_modules(modules: Iterable[str]) -> dict[str, str]:
    """The parts for modules that are known by name. A module that is not loaded stays so."""
    parts = {}
    for module in modules:
        file = getattr(sys.modules.get(module), "__file__", None) or _file_to_import(module)
        parts[SOURCE + module] = _files_digest([file] if file else [])
    return parts


def with_sources_of(parts: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Adds the files that an earlier start found in use while it ran, as they are now."""
    modules = (part.removeprefix(SOURCE) for part in earlier.keys() - parts.keys() if part.startswith(SOURCE))
    return {**parts, **parts_of_modules(modules)}


def source_files(roots: list[Any]) -> dict[str, set[str]]:
    """By module, the files that define these, and those of the user's own files that their code refers to."""
    found: dict[str, set[str]] = {}
    seen: dict[int, object] = {}  # It holds each value, so that no other can get its id.
    waiting = [(root, True) for root in reversed(roots)]
    while waiting:
        value, is_root = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if not issubclass(type(value), FunctionType | type | ModuleType | str):
            waiting += [(inner, is_root) for inner in _wrapped(value)]
            waiting += [(inner, False) for inner in _held(value)]
        elif place := _place_of(value):
            module, file = place
            if is_root or _is_users(module, file):
                found.setdefault(module, set()).add(file)
            waiting += [(inner, False) for inner in _used_by(value, _is_users(module, file))]
    return found


def _place_of(value: Any) -> tuple[str, str] | None:
    """The module and file of a function, class or module. A string is the name of a module."""
    if isinstance(value, str):
        return (value, file) if (file := _file_to_import(value)) else None
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", ""), value.__code__.co_filename
    with suppress(TypeError, OSError):  # It is built in.
        return value.__name__ if isinstance(value, ModuleType) else value.__module__, inspect.getfile(value)
    return None


def _file_to_import(module: str) -> str | None:
    with suppress(ImportError, ValueError):
        if (spec := find_spec(module)) and spec.has_location:
            return spec.origin
    return None


def _is_users(module: str, file: str) -> bool:
    is_library = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) or _LIBRARY_FOLDERS.intersection(
        PurePath(file).parts
    )
    return not is_library and module.partition(".")[0] != "rl_checkpoint"


def _wrapped(value: object) -> list[object]:
    """What runs when this object, which is no function itself, is called."""
    if type(value) is partial:
        return [value.func]
    if type(value) in (MethodType, staticmethod, classmethod):
        return [value.__func__]  # type: ignore[attr-defined]
    return [type(value)] if callable(value) else []


def _held(value: Any) -> list[object]:
    """The code that an object holds. It calls none of the object's own methods, which may have effects."""
    items: Iterable[object] = ()
    if type(value) is partial:
        items = [*value.args, *value.keywords.values()]
    elif type(value) is MethodType:
        items = [value.__self__]
    elif type(value) in (list, tuple, set, frozenset, dict):
        items = value.values() if isinstance(value, dict) else value
    else:
        items = [type(value)]
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            items = [type(value), *filter(callable, list(attributes.values()))]
    return _without_scalars(list(islice(items, _MAX_ITEMS)))


def _used_by(value: Any, is_users: bool) -> list[object]:
    """Of a library's function, only what it wraps is followed: it may be a decorator of the user's."""
    if isinstance(value, type):
        return _without_scalars([*value.__bases__, *vars(value).values()]) if is_users else []
    if not isinstance(value, FunctionType):
        return []
    used = [getattr(value, "__wrapped__", None)]
    if not is_users:
        return used
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    names = {name for code in _codes(value.__code__) for name in code.co_names}
    used += [value.__globals__[name] for name in names & value.__globals__.keys()]
    used += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for inner in used:  # It grows meanwhile, so `package.module.function` is followed to its end.
        if type(inner) is ModuleType and (place := _place_of(inner)) and _is_users(*place):
            attributes = (vars(inner)[name] for name in names & vars(inner).keys())
            used += [attribute for attribute in attributes if not any(attribute is one for one in used)]
    return [*_without_scalars(used), *_imports(value.__code__)]


def _without_scalars(values: list[Any]) -> list[object]:
    """A string would be taken for a module's name, and a dataset's numbers would take long to search."""
    return [value for value in values if not issubclass(type(value), (str, int, float))]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _imports(code: CodeType) -> list[str]:
    """The user's modules that a function imports when it runs."""
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    modules = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    # Finding a module imports its packages, so a library's are ruled out by their top level.
    tops = {module: _place_of(module.partition(".")[0]) for module in modules if module}
    return [module for module, top in tops.items() if top and _is_users(*top)]


def _files_digest(files: Iterable[str]) -> str:
    """`linecache` also knows the cells of a notebook, and files in archives."""
    texts = []
    for file in files:
        linecache.checkcache(file)
        texts.append("".join(linecache.getlines(file)))
    return _digest("\0".join(sorted(texts)))


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
