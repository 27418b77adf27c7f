"""What a step's function is bound to: a `partial`'s arguments, a method's object and a closure's variables.

A replay needs this twice. It tells equal steps apart by it. And it must not skip a step that changed an
object which `play` makes anew each time, and then run another step on that object as it was made.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError, ReplayError
from rl_checkpoint.rollouts import plain_data

_TEXTS = (str, bytes, PurePath)
_SCALARS = (*_TEXTS, int, float, type(None))
_CONTAINERS = (list, tuple, set, frozenset, deque)
_IGNORED_PACKAGES = ("rl_checkpoint", "asyncio", "_asyncio", "threading", "_thread")
_MAX_VALUES = 256
"""How many values are looked at. The nearest come first."""


def bound_data(function: Callable[..., Any]) -> list[object]:
    """What `partial` has bound. A value that is not plain data stands there as None."""
    if not isinstance(function, partial):
        return []
    keywords = {name: _digest(value) for name, value in function.keywords.items()}
    return [*bound_data(function.func), list(map(_digest, function.args)), keywords]


def _digest(value: object) -> str | None:
    with suppress(InvalidTypeError, InvalidValueError):
        return plain_data.digest("a bound value", str(value) if isinstance(value, PurePath) else value)
    return None


def values_of(*roots: object) -> list[object]:
    """The values that these are or hold. Of an object that is not data, only its scalars are followed."""
    found: list[object] = []
    waiting, seen = deque(roots), set()
    while waiting and len(found) < _MAX_VALUES:
        value = waiting.popleft()
        if isinstance(value, _SCALARS):
            found.append(value)
        elif id(value) not in seen and not _is_ignored(value):
            seen.add(id(value))
            if (parts := _parts_of_function(value)) is None:
                found.append(value)
                parts = [part for part in _contents(value) if _is_data(value) or isinstance(part, _SCALARS)]
            waiting += parts
    return found


def variables_of(function: Callable[..., Any]) -> list[object]:
    """The values that a function has bound itself, without what they hold."""
    return _parts_of_function(function) or []


def digest_of(values: Iterable[object]) -> str:
    """It is the same in every process, as long as the scalars among the values are."""
    shown = [str(value) if isinstance(value, PurePath) else value for value in values]
    return plain_data.digest("values", [value for value in shown if isinstance(value, _SCALARS)])[:16]


def _state(value: object) -> str:
    """It changes with a container's length, and with its first and last items."""
    last = value[-8:] if isinstance(value, list) else []
    return digest_of([len(value) if isinstance(value, (dict, *_CONTAINERS)) else 0, *values_of(value, last)])


def states_of(values: Iterable[object]) -> list[str]:
    return [_state(value) for value in values if not isinstance(value, _SCALARS)]


def _is_ignored(value: object) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, type | ModuleType) or package in _IGNORED_PACKAGES


def _is_data(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields")
    return (
        is_record
        or isinstance(value, (dict, SimpleNamespace, *_CONTAINERS))
        or hasattr(type(value), "tolist")
    )


def _parts_of_function(value: Any) -> list[object] | None:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if not isinstance(value, FunctionType):
        return None
    parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            parts.append(cell.cell_contents)
    return parts


def _contents(value: Any) -> list[object]:
    if isinstance(value, _CONTAINERS):
        return list(islice(value, _MAX_VALUES))
    with suppress(AttributeError, TypeError):
        held = value if isinstance(value, dict) else object.__getattribute__(value, "__dict__")
        return list(islice(dict.values(held), _MAX_VALUES))
    return []


class _Touched(NamedTuple):
    """A value that a skipped step has worked on."""

    step: str
    value: object
    counts_by_identity: bool
    """Whether a new object in its place has lost something, though it looks the same."""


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
        self._first = first
        self._touched: dict[tuple[str, int], _Touched] = {}
        self._made: list[_Touched] = []

    @property
    def needs_second_replay(self) -> bool:
        return self._first is None and bool(self._touched)

    def skip(self, place: str, entry: dict[str, Any], values: list[object]) -> None:
        """Notes a recorded step with side effects."""
        has_other_scalars = entry.get("bound") != digest_of(values)
        changed = iter(entry.get("changed", ()))
        for index, value in enumerate(values):
            if isinstance(value, _SCALARS):
                by_identity, is_doubtful = False, has_other_scalars and isinstance(value, _TEXTS)
            else:
                is_data = _is_data(value) or id(value) in self._copied
                by_identity = is_doubtful = next(changed, False) or not is_data
            if is_doubtful and id(value) not in self._lasting:
                self._compare((place, index), _Touched(entry["name"], value, by_identity))

    def _compare(self, key: tuple[str, int], touched: _Touched) -> None:
        self._touched[key] = touched
        if first := self._first and self._first._touched.get(key):  # noqa: SLF001
            is_same = (
                touched.value is first.value if touched.counts_by_identity else touched.value == first.value
            )
            if not is_same:
                self._made.append(touched)

    def check(self, name: str, values: list[object]) -> None:
        """Raises if a new step is about to work on such a value."""
        for step, made, by_identity in self._made:
            if any(value is made if by_identity else _mentions(value, made) for value in values):
                what = f"a {type(made).__name__}" if by_identity else repr(str(made))
                raise ReplayError(
                    f"{name} would work on {what} that play has made anew, and which lacks what the recorded "
                    f"step {step} did to the old one. Make it with episode.environment, which rebuilds it"
                )


def _mentions(value: object, text: object) -> bool:
    """A path inside a folder mentions that folder."""
    return isinstance(value, _TEXTS) and str(text) in str(value)
