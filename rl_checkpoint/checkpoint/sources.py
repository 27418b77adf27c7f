"""Finds the user's source files that a function may run, so that `identity.py` can hash them.

It follows the globals, closures, defaults, attributes and imports that the function refers to. It runs none
of the user's code, and imports nothing. Installed libraries are not followed.
"""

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
"""How many values other than code are searched in all. Those nearest to the function come first."""


class _SourceFile(NamedTuple):
    """A module's name, and the path of its file."""

    module: str
    path: str

    @property
    def is_users(self) -> bool:
        """Whether it is the user's own file, and not a part of Python, an installed library or this one."""
        is_standard = self.path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
        is_installed = not _LIBRARY_FOLDERS.isdisjoint(PurePath(self.path).parts)
        return not (is_standard or is_installed or self.module.partition(".")[0] == "rl_checkpoint")


def source_files(roots: Iterable[object], worker: object = None) -> dict[str, set[str]]:
    """Returns, by module, the files that define the `roots`, and the user's files that they refer to.

    `worker` is an object on which the code will run. Only those of its attributes that the code names are
    followed, since it holds the engine too.
    """
    search = _FileSearch(worker)
    for root in roots:
        while _has_type(root, partial, MethodType):
            search.add([root])
            root = root.func if isinstance(root, partial) else root.__func__  # type: ignore[attr-defined]
        code = root if _has_type(root, FunctionType, type, ModuleType) or not callable(root) else type(root)
        if (file := _file_of(code)) and not file.path.startswith(sysconfig.get_path("stdlib")):
            search.note(file)
        search.add([root])
    return search.run()


def file_to_import(module: str) -> str | None:
    """Returns the path of a module's file, or None. Unlike `find_spec`, it imports no parent package."""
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
    """Returns the text of a source file or a notebook's cell. A file that cannot be read counts as empty."""
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


class _FileSearch:
    """A breadth-first search through the objects that some code refers to, which collects their files."""

    def __init__(self, worker: object) -> None:
        self._worker = worker
        self._found: dict[str, set[str]] = {}
        self._queue: deque[Any] = deque()
        self._seen: dict[int, object] = {id(worker): worker}
        """The values met so far, by id. Each is kept alive, so that no other object can get its id."""
        self._imported: set[str] = set()

    def note(self, file: _SourceFile) -> None:
        self._found.setdefault(file.module, set()).add(file.path)

    def add(self, values: Iterable[object]) -> None:
        for value in values:
            is_wanted = callable(value) or _has_type(value, ModuleType) or len(self._seen) < _MAX_VALUES
            if is_wanted and id(value) not in self._seen and not _has_type(value, str, int, float):
                self._seen[id(value)] = value
                self._queue.append(value)

    def run(self) -> dict[str, set[str]]:
        while self._queue:
            value = self._queue.popleft()
            if not _has_type(value, FunctionType, type, ModuleType):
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
        names = sorted({name for code in _nested_code(function.__code__) for name in code.co_names})
        used = [function.__globals__.get(name) for name in names]
        used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        used += [inspect.getattr_static(self._worker, name, None) for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                used.append(cell.cell_contents)
        # The list grows during the loop, so that `package.module.function` is followed to its end.
        for value in used:
            if _has_type(value, ModuleType) and (file := _file_of(value)) and file.is_users:
                attributes = (vars(value).get(name) for name in names)
                used += [attribute for attribute in attributes if not any(attribute is old for old in used)]
        self.add(used)
        self._follow_imports(function.__code__, function.__globals__.get("__package__"))

    def _follow_imports(self, code: CodeType, package: str | None) -> None:
        """Adds the user's modules that the code imports when it runs, and all that these import in turn."""
        for module in sorted(_imports(code, package) - self._imported):
            self._imported.add(module)
            if (path := file_to_import(module)) and (file := _SourceFile(module, path)).is_users:
                self.note(file)
                with suppress(SyntaxError, ValueError):
                    parent = module if path.endswith("__init__.py") else module.rpartition(".")[0]
                    self._follow_imports(compile(text_of(path), path, "exec"), parent)


def _has_type(value: object, *kinds: type) -> bool:
    """Works like `isinstance`, which would ask a proxy object for its class and so might run its code."""
    return issubclass(type(value), kinds)


def _file_of(value: Any) -> _SourceFile | None:
    if _has_type(value, FunctionType):
        return _SourceFile(value.__globals__.get("__name__", ""), value.__code__.co_filename)
    if _has_type(value, ModuleType):
        path = vars(value).get("__file__")
        return _SourceFile(value.__name__, path) if isinstance(path, str) else None
    if not _has_type(value, type):
        return None
    with suppress(TypeError, OSError):
        return _SourceFile(value.__module__, inspect.getfile(value))
    # The class's module is built in, or was loaded from a path and never entered in `sys.modules`.
    return next(
        (_file_of(method) for method in vars(value).values() if _has_type(method, FunctionType)), None
    )


def _held_by(value: Any) -> list[object]:
    # This library's own objects, such as an episode or a pool, refer to nearly everything in the process.
    """Returns an object's class and the values that it holds, without calling any method of the user's."""
    if str(type(value).__module__).startswith("rl_checkpoint."):
        return []
    held: list[object] = [type(value)]
    if _has_type(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    elif _has_type(value, MethodType):
        held += [value.__func__, value.__self__]
    elif _has_type(value, staticmethod, classmethod):
        held += [value.__func__]
    elif _has_type(value, property):
        held += [value.fget]
    for kind in (list, tuple, set, frozenset, dict):
        if _has_type(value, kind):
            held += islice(dict.values(value) if kind is dict else kind.__iter__(value), _MAX_ITEMS)
    with suppress(AttributeError):
        held += list(object.__getattribute__(value, "__dict__").values())
    return held


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _imports(code: CodeType, package: str | None) -> set[str]:
    """Returns the names of all that the code imports. A name after `from m import` may not be a module."""
    modules = set()
    for inner in _nested_code(code):
        instructions = [
            instruction for instruction in dis.get_instructions(inner) if instruction.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level = instructions[index - 2].argval
                names = instructions[index - 1].argval
                with suppress(ImportError):
                    module = resolve_name("." * level + instruction.argval, package)
                    modules |= {module, *(f"{module}.{name}" for name in names or ())}
    return modules
