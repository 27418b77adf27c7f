"""Finds the user's source files that a function may run. It runs none of their code, and imports nothing."""

import dis
import inspect
import linecache
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_MAX_ITEMS = 1_000
"""How many items of a list or dict are searched."""
_MAX_VALUES = 100_000
"""How many values that are no code are searched in all. The nearest come first."""


class _File(NamedTuple):
    """Where some code is defined."""

    module: str
    path: str

    @property
    def is_users(self) -> bool:
        is_standard = self.path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
        is_installed = not _LIBRARY_FOLDERS.isdisjoint(PurePath(self.path).parts)
        return not (is_standard or is_installed or self.module.partition(".")[0] == "rl_checkpoint")


def source_files(roots: Iterable[object], worker: object = None) -> dict[str, set[str]]:
    """By module, the files that define the roots, and the user's own files that they hold or refer to.

    Of `worker`, only the attributes that this code names are followed, since it holds the engine too.
    """
    search = _Search(worker)
    for root in roots:
        while _kind(root, partial, MethodType):
            search.add([root])
            root = root.func if isinstance(root, partial) else root.__func__  # type: ignore[attr-defined]
        code = root if _kind(root, FunctionType, type, ModuleType) or not callable(root) else type(root)
        if (file := _file_of(code)) and not file.path.startswith(sysconfig.get_path("stdlib")):
            search.note(file)
        search.add([root])
    return search.run()


def file_to_import(module: str) -> str | None:
    """The file of a module. Unlike `find_spec` alone, it does not import the module's packages."""
    if file := getattr(sys.modules.get(module), "__file__", None):
        return str(file)
    top, *rest = module.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = find_spec(top)
        for name in rest:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        return spec.origin if spec and spec.has_location else None
    return None


def text_of(path: str) -> str:
    """`linecache` also knows the cells of a notebook. A file that cannot be read is empty."""
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


class _Search:
    """Goes from value to value, breadth first."""

    def __init__(self, worker: object) -> None:
        self._worker = worker
        self._found: dict[str, set[str]] = {}
        self._waiting: deque[Any] = deque()
        self._seen: dict[int, object] = {id(worker): worker}
        """It holds each value, so that no other can get its id."""
        self._imported: set[str] = set()

    def note(self, file: _File) -> None:
        self._found.setdefault(file.module, set()).add(file.path)

    def add(self, values: Iterable[object]) -> None:
        for value in values:
            is_wanted = callable(value) or _kind(value, ModuleType) or len(self._seen) < _MAX_VALUES
            if is_wanted and id(value) not in self._seen and not _kind(value, str, int, float):
                self._seen[id(value)] = value
                self._waiting.append(value)

    def run(self) -> dict[str, set[str]]:
        while self._waiting:
            value = self._waiting.popleft()
            if not _kind(value, FunctionType, type, ModuleType):
                self.add(_held_by(value))
            elif (file := _file_of(value)) and file.is_users:
                self.note(file)
                if isinstance(value, FunctionType):
                    self._follow_function(value)
                elif isinstance(value, type):
                    self.add([*value.__bases__, *vars(value).values()])
            if isinstance(value, FunctionType):  # A library's decorator may wrap the user's function.
                self.add([getattr(value, "__wrapped__", None)])
        return self._found

    def _follow_function(self, function: FunctionType) -> None:
        names = sorted({name for code in _codes(function.__code__) for name in code.co_names})
        used = [function.__globals__.get(name) for name in names]
        used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        used += [inspect.getattr_static(self._worker, name, None) for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                used.append(cell.cell_contents)
        for value in used:  # It grows meanwhile, so `package.module.function` is followed to its end.
            if _kind(value, ModuleType) and (file := _file_of(value)) and file.is_users:
                attributes = (vars(value).get(name) for name in names)
                used += [attribute for attribute in attributes if not any(attribute is old for old in used)]
        self.add(used)
        self._follow_imports(function.__code__, function.__globals__.get("__package__"))

    def _follow_imports(self, code: CodeType, package: str | None) -> None:
        """A module that is imported only when the code runs counts whole, with all that it imports."""
        for module in sorted(_imports(code, package) - self._imported):
            self._imported.add(module)
            if (path := file_to_import(module)) and (file := _File(module, path)).is_users:
                self.note(file)
                with suppress(SyntaxError, ValueError):
                    parent = module if path.endswith("__init__.py") else module.rpartition(".")[0]
                    self._follow_imports(compile(text_of(path), path, "exec"), parent)


def _kind(value: object, *kinds: type) -> bool:
    """`isinstance` would ask a proxy object for its class, which may run its code."""
    return issubclass(type(value), kinds)


def _file_of(value: Any) -> _File | None:
    if _kind(value, FunctionType):
        return _File(value.__globals__.get("__name__", ""), value.__code__.co_filename)
    if _kind(value, ModuleType):
        path = vars(value).get("__file__")
        return _File(value.__name__, path) if isinstance(path, str) else None
    if not _kind(value, type):
        return None
    with suppress(TypeError, OSError):
        return _File(value.__module__, inspect.getfile(value))
    # Its module is built in, or was loaded from a path and never entered in `sys.modules`.
    return next((_file_of(method) for method in vars(value).values() if _kind(method, FunctionType)), None)


def _held_by(value: Any) -> list[object]:
    if str(type(value).__module__).startswith("rl_checkpoint."):  # An episode or a pool leads everywhere.
        return []
    held: list[object] = [type(value)]
    if _kind(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    elif _kind(value, MethodType):
        held += [value.__func__, value.__self__]
    elif _kind(value, staticmethod, classmethod):
        held += [value.__func__]
    elif _kind(value, property):
        held += [value.fget]
    for kind in (list, tuple, set, frozenset, dict):
        if _kind(value, kind):
            held += islice(dict.values(value) if kind is dict else kind.__iter__(value), _MAX_ITEMS)
    with suppress(AttributeError):
        held += list(object.__getattribute__(value, "__dict__").values())
    return held


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _imports(code: CodeType, package: str | None) -> set[str]:
    """The names of all that the code imports. Those of a `from` may be no modules."""
    modules = set()
    for inner in _codes(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[at - 2].argval, steps[at - 1].argval
                with suppress(ImportError):
                    module = resolve_name("." * level + step.argval, package)
                    modules |= {module, *(f"{module}.{name}" for name in names or ())}
    return modules
