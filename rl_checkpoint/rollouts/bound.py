"""Inspects the values that a step's function carries with it, which this file calls its *bound* values.

They are the arguments of a `partial`, the object of a method, and the defaults and closure variables of a
function. When `episode.py` replays an episode after a restart, it needs them for two things:

1. To tell apart steps that have the same name and arguments, such as `a.run("ls")` and `b.run("ls")`.
2. To detect a replay that would give a wrong result. Suppose that `play` creates an object, and a step
   changes it. The replay creates the object again but skips the step, so a later step would get the object
   without the change.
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
"""Values by their paths. The path "0.2" names the third item that the first root value holds."""

_TEXTS = (str, bytes, PurePath)
_SCALARS = (*_TEXTS, int, float, type(None))
_CONTAINERS = (list, tuple, set, frozenset, deque)
_IGNORED_PACKAGES = ("rl_checkpoint", "asyncio", "_asyncio", "threading", "_thread", "logging")
_MAX_VALUES = 256
"""How many values are inspected. The search is breadth-first, so the least nested values come first."""
_MAX_HASHES = 64
_HASH_BYTES = 4


def bound_data(function: Callable[..., Any]) -> list[object]:
    """Returns a digest of each argument that a `partial` has bound, or None if it is not plain data."""
    if not isinstance(function, partial):
        return []
    keywords = {name: plain_data.digest_if_plain(value) for name, value in function.keywords.items()}
    return [*bound_data(function.func), list(map(plain_data.digest_if_plain, function.args)), keywords]


def values_of(*roots: object) -> Values:
    """Returns the roots and the values nested in them. A function is replaced by its bound values."""
    found: Values = {}
    waiting = deque((str(index), root) for index, root in enumerate(roots))
    seen = set()
    while waiting and len(found) < _MAX_VALUES:
        path, value = waiting.popleft()
        if isinstance(value, _SCALARS):
            found[path] = value
        elif id(value) not in seen and not _is_ignored(value):
            seen.add(id(value))
            if (parts := variables_of(value)) is None:
                found[path] = value
                parts = _contents(value)
            waiting += ((f"{path}.{index}", part) for index, part in enumerate(parts))
    return found


def variables_of(function: Any) -> list[object] | None:
    """Returns the values that a function has bound directly, or None if the argument is not a function."""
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
    """Returns the short hashes of the first scalars, concatenated. They are the same in every process."""
    scalars = ((path, value) for path, value in values.items() if isinstance(value, _SCALARS))
    return b"".join(
        xxhash.xxh32_digest(path.encode() + _bytes(value)) for path, value in islice(scalars, _MAX_HASHES)
    )


def shared_hashes(hashes: bytes, others: bytes) -> int:
    """Counts the hashes that two results of `hashes_of` have in common.

    A replay looks for the best match and not for an equal one, because some bound values differ between runs.
    For example, a client may count its calls.
    """
    return len(_split_hashes(hashes) & _split_hashes(others))


def _split_hashes(hashes: bytes) -> set[bytes]:
    return {hashes[start : start + _HASH_BYTES] for start in range(0, len(hashes), _HASH_BYTES)}


def states_of(values: Values) -> dict[str, int]:
    """Returns a cheap hash of each non-scalar value, by path, to detect whether a step has mutated it.

    The hash covers the value's length and its first and last items.
    """
    states = {}
    for path, value in values.items():
        if not isinstance(value, _SCALARS):
            parts = [*_contents(value), *(value[-8:] if isinstance(value, list) else ())]
            if isinstance(value, (dict, *_CONTAINERS)):
                parts.append(len(value))
            if isinstance(value, np.ndarray):
                parts.append(value.flat[: 2**16].tobytes())
            states[path] = hash(tuple(part if isinstance(part, _SCALARS) else id(part) for part in parts))
    return states


def _bytes(scalar: object) -> bytes:
    text = hex(scalar) if isinstance(scalar, int) else str(scalar)  # `str` refuses a very long integer.
    return text.encode(errors="surrogatepass")


def _is_ignored(value: object) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, type | ModuleType) or package in _IGNORED_PACKAGES


def _is_data(value: object) -> bool:
    """Whether a copy of the value is as good as the original. A class shows this by defining `==`."""
    return dataclasses.is_dataclass(value) or type(value).__eq__ is not object.__eq__


def _contents(value: Any) -> list[object]:
    """Returns the first items of a container, or the first attributes of any other object."""
    if isinstance(value, _CONTAINERS):
        return list(islice(value, _MAX_VALUES))
    with suppress(AttributeError, TypeError):
        held = value if isinstance(value, dict) else object.__getattribute__(value, "__dict__")
        return list(islice(dict.values(held), _MAX_VALUES))
    return []


class _RecreatedValue(NamedTuple):
    """A value that `play` creates anew on each run, and that the skipped step `step` had worked on.

    `value` is an object, or the component of a file path that differs between runs, as the name of a
    temporary directory does.
    """

    step: str
    value: object

    def is_in(self, values: Values) -> bool:
        if isinstance(self.value, str):
            return any(isinstance(value, _TEXTS) and self.value in str(value) for value in values.values())
        return any(value is self.value for value in values.values())


class SkippedSteps:
    """Detects that a replay has skipped a step which worked on an object or path that `play` itself creates.

    Such a value differs each time that `play` runs, whereas a global or an attribute of the worker stays the
    same. One replay cannot tell the two apart. So if a skipped step has a suspect value, the episode is
    replayed a second time, and the values of the two replays are compared.
    """

    def __init__(
        self, lasting: Iterable[object], copied: Iterable[object], first_replay: "SkippedSteps | None"
    ) -> None:
        """Starts with no skipped steps.

        Args:
            lasting: Values that existed before `play` ran, such as the worker's attributes.
            copied: The objects of the episode's own copy of its task.
            first_replay: What the first replay found, if this is the second.
        """
        self._lasting = {id(value): value for value in lasting}
        self._copied = {id(value): value for value in copied}
        self._first_suspects = first_replay.suspects if first_replay else None
        self.suspects: dict[str, Values] = {}
        """The values of each skipped step that may have worked on something that `play` creates, by entry id.
        """
        self._recreated: list[_RecreatedValue] = []

    @property
    def needs_second_replay(self) -> bool:
        return self._first_suspects is None and bool(self.suspects)

    def skip(self, entry_id: str, entry: Mapping[str, Any], values: Values, hashes: bytes) -> None:
        """Notes that the replay has skipped a recorded step with side effects.

        `values` are the step's bound values and arguments in this replay, and `hashes` is `hashes_of` its
        bound values.
        """
        first_values = (self._first_suspects or {}).get(entry_id, {})
        lasting_paths: tuple[str, ...] = ()
        for path, value in values.items():
            if path.startswith(lasting_paths):  # What a lasting object holds is lasting too.
                continue
            if id(value) in self._lasting or first_values.get(path) is value:
                if not isinstance(value, _SCALARS):
                    lasting_paths += (f"{path}.",)
            elif isinstance(value, _SCALARS):
                # A text that has changed since the step was recorded may be a temporary path.
                if isinstance(value, _TEXTS) and entry["bound"] != hashes:
                    self.suspects[entry_id] = values
                    old = str(first_values.get(path, value)).split("/")
                    new = str(value).split("/")
                    self._recreated += [
                        _RecreatedValue(entry["name"], part) for part in new if part and part not in old
                    ]
            elif path in entry.get("changed", ()) or not (_is_data(value) or id(value) in self._copied):
                self.suspects[entry_id] = values
                if path in first_values:  # The first replay had another object here.
                    self._recreated.append(_RecreatedValue(entry["name"], value))

    def check(self, name: str, values: Values) -> None:
        """Raises `ReplayError` if the new step `name` would get a value without a skipped step's work."""
        for recreated in self._recreated:
            if recreated.is_in(values):
                step, value = recreated
                what = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
                raise ReplayError(
                    f"{name} would work on {what} that play has made anew, and which lacks what the recorded "
                    f"step {step} did to the old one. Make a sandbox with episode.environment, which "
                    "rebuilds it. Keep a client or settings on the worker"
                )
