"""What a step's function is bound to: a `partial`'s arguments, a method's object and a closure's variables.

A replay needs this twice. It tells equal steps apart by it. And it must not skip a step that changed an
object which `play` makes anew each time, and then run another step on that object as it was made.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rl_checkpoint.errors import ReplayError
from rl_checkpoint.rollouts import plain_data

Values = dict[str, object]
"""Values by their paths. The path "0.2" is that of the third part of the first root."""

_TEXTS = (str, bytes, PurePath)
_SCALARS = (*_TEXTS, int, float, type(None))
_CONTAINERS = (list, tuple, set, frozenset, deque)
_IGNORED_PACKAGES = ("rl_checkpoint", "asyncio", "_asyncio", "threading", "_thread", "logging")
_MAX_VALUES = 256
"""How many values are looked at. The nearest come first."""
_MAX_HASHES = 64
_HASH_BYTES = 4


def bound_data(function: Callable[..., Any]) -> list[object]:
    """What `partial` has bound. A value that is not plain data stands there as None."""
    if not isinstance(function, partial):
        return []
    keywords = {name: plain_data.digest_if_plain(value) for name, value in function.keywords.items()}
    return [*bound_data(function.func), list(map(plain_data.digest_if_plain, function.args)), keywords]


def values_of(*roots: object) -> Values:
    """The values that these are or hold. A function is none, but what it has bound is."""
    found: Values = {}
    waiting, seen = deque((str(at), root) for at, root in enumerate(roots)), set()
    while waiting and len(found) < _MAX_VALUES:
        path, value = waiting.popleft()
        if isinstance(value, _SCALARS):
            found[path] = value
        elif id(value) not in seen and not _is_ignored(value):
            seen.add(id(value))
            if (parts := variables_of(value)) is None:
                found[path] = value
                parts = _contents(value)
            waiting += ((f"{path}.{at}", part) for at, part in enumerate(parts))
    return found


def variables_of(function: Any) -> list[object] | None:
    """The values that a function has bound itself. It is None for what is no function."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, MethodType | BuiltinMethodType):
        return [function.__self__]
    if not isinstance(function, FunctionType):
        return None
    parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            parts.append(cell.cell_contents)
    return parts


def hashes_of(values: Values) -> bytes:
    """A short hash for each of the first scalars, end to end. They are the same in every process."""
    scalars = ((path, value) for path, value in values.items() if isinstance(value, _SCALARS))
    return b"".join(
        xxhash.xxh32_digest(path.encode() + _bytes(value)) for path, value in islice(scalars, _MAX_HASHES)
    )


def likeness(hashes: bytes, others: bytes) -> int:
    """How many scalars two steps share. Not all are the same in a replay: a client may count its calls."""
    ours, theirs = (
        {some[at : at + _HASH_BYTES] for at in range(0, len(some), _HASH_BYTES)} for some in (hashes, others)
    )
    return len(ours & theirs)


def states_of(values: Values) -> dict[str, int]:
    """For each value that is no scalar, a hash that changes with its length and its first and last parts."""
    states = {}
    for path, value in values.items():
        if not isinstance(value, _SCALARS):
            parts = [*_contents(value), *(value[-8:] if isinstance(value, list) else ())]
            parts += [len(value)] if isinstance(value, (dict, *_CONTAINERS)) else []
            parts += [value.flat[: 2**16].tobytes()] if isinstance(value, np.ndarray) else []
            states[path] = hash(tuple(part if isinstance(part, _SCALARS) else id(part) for part in parts))
    return states


def _bytes(scalar: object) -> bytes:
    text = hex(scalar) if isinstance(scalar, int) else str(scalar)  # `str` refuses a very long integer.
    return text.encode(errors="surrogatepass")


def _is_ignored(value: object) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, type | ModuleType) or package in _IGNORED_PACKAGES


def _is_data(value: object) -> bool:
    """Whether a copy of it is as good as itself. A class says so by defining `==`."""
    return dataclasses.is_dataclass(value) or type(value).__eq__ is not object.__eq__


def _contents(value: Any) -> list[object]:
    if isinstance(value, _CONTAINERS):
        return list(islice(value, _MAX_VALUES))
    with suppress(AttributeError, TypeError):
        held = value if isinstance(value, dict) else object.__getattribute__(value, "__dict__")
        return list(islice(dict.values(held), _MAX_VALUES))
    return []


class _Made(NamedTuple):
    """An object that `play` has made and a skipped step has worked on, or the new part of such a path."""

    step: str
    value: object

    def is_in(self, values: Values) -> bool:
        if isinstance(self.value, str):
            return any(isinstance(value, _TEXTS) and self.value in str(value) for value in values.values())
        return any(value is self.value for value in values.values())


class SkippedSteps:
    """Finds out whether steps that a replay has skipped had worked on something that `play` itself makes.

    Such a value is another one each time that `play` runs. So where there is doubt, the episode is replayed
    twice, and the two replays' values are compared.
    """

    def __init__(
        self, lasting: Iterable[object], copied: Iterable[object], first: "SkippedSteps | None"
    ) -> None:
        """`lasting` are values that were there before `play`, and `copied` are the parts of its task."""
        self._lasting = {id(value): value for value in lasting}
        self._copied = {id(value): value for value in copied}
        self._in_first = first.doubtful if first else None
        self.doubtful: dict[str, Values] = {}
        """The values of each skipped step that may have worked on such a thing."""
        self._made: list[_Made] = []

    @property
    def needs_second_replay(self) -> bool:
        return self._in_first is None and bool(self.doubtful)

    def skip(self, place: str, entry: Mapping[str, Any], values: Values, hashes: bytes) -> None:
        """Notes a recorded step with side effects. `hashes` are those of its function's values now."""
        first = (self._in_first or {}).get(place, {})
        lasting: tuple[str, ...] = ()
        for path, value in values.items():
            if path.startswith(lasting):
                continue
            if id(value) in self._lasting or first.get(path) is value:
                lasting += () if isinstance(value, _SCALARS) else (f"{path}.",)
            elif isinstance(value, _SCALARS):
                if isinstance(value, _TEXTS) and entry["bound"] != hashes:
                    self.doubtful[place] = values
                    old, new = (str(text).split("/") for text in (first.get(path, value), value))
                    self._made += [_Made(entry["name"], part) for part in new if part and part not in old]
            elif path in entry.get("changed", ()) or not (_is_data(value) or id(value) in self._copied):
                self.doubtful[place] = values
                self._made += [_Made(entry["name"], value)] if path in first else []

    def check(self, name: str, values: Values) -> None:
        """Raises if a new step is about to work on such a value."""
        for made in self._made:
            if made.is_in(values):
                what = repr(made.value) if isinstance(made.value, str) else f"a {type(made.value).__name__}"
                raise ReplayError(
                    f"{name} would work on {what} that play has made anew, and which lacks what the recorded "
                    f"step {made.step} did to the old one. Make a sandbox with episode.environment, which "
                    "rebuilds it. Keep a client or settings on the worker"
                )
