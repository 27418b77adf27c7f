"""Checked copies of what an engine hands over. Nothing here touches a call, so a refusal changes none."""

import sys
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import MAX_ROW_DIMENSIONS, is_column_dtype
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import objects
from rl_checkpoint.format.prefix import Chains, Prefix, lineage_of, merged
from rl_checkpoint.format.receipt import NO_LIMIT, numbers
from rl_checkpoint.format.records import Head, Heads
from rl_checkpoint.runtime import checks

MAX_TOKEN_ID = 2**32 - 1
MAX_MAP_BYTES = 64 * 2**20
MAX_NESTING = 100
_SCALARS = frozenset({int, float, bool, type(None)})
_STRINGS, _CONTAINERS = (str, bytes, bytearray, memoryview), (dict, list, tuple)

if sys.byteorder != "little":
    raise ImportError("rl_checkpoint stores raw little-endian arrays, and needs a little-endian machine")

Columns = dict[str, NDArray[Any]]


class Addition(NamedTuple):
    """All that one method call brings to one call."""

    ids: bytes = b""
    logprobs: bytes = b""
    generated: bool = True
    version: int | None = None
    columns: Columns | None = None
    metadata: bytes | None = None
    finish_reason: str | None = None


def _array(what: str, values: Any) -> NDArray[Any]:
    try:
        if hasattr(values, "detach"):  # A torch tensor, on any device.
            values = values.detach().cpu()
            is_narrow = values.is_floating_point() and values.element_size() < 4
            if is_narrow and str(values.dtype) != "torch.float16":
                values = values.float()  # NumPy has no bfloat16 or float8; float32 holds them exactly.
            values = values.numpy()
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"{what} cannot be read as an array: {error}") from None


def _vector(what: str, values: Any, code: str, kinds: str, noun: str) -> NDArray[Any]:
    if isinstance(values, list | tuple):
        try:
            return np.frombuffer(array(code, values), code)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            at = next(at for at, value in enumerate(values) if not _fits(code, value))
            raise _bad_entry(f"{what} must be {noun}, in one dimension", at, values[at]) from None
    found = _array(what, values)
    if found.ndim != 1:
        raise InvalidValueError(f"{what} must have one dimension, not shape {found.shape}")
    if len(found) and found.dtype.kind not in kinds:
        raise InvalidTypeError(f"{what} must be {noun}, not of dtype {found.dtype}")
    return found


def _bad_entry(rule: str, at: int, value: object) -> Exception:
    kind = InvalidValueError if isinstance(value, int | np.integer) else InvalidTypeError
    error = kind(f"{rule}; entry {at} is {checks.shown(value)}")
    vars(error)["entry"] = at  # So that a step can name the call.
    return error


def _fits(code: str, value: Any) -> bool:
    try:
        array(code, [value])
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
    return True


def token_ids(values: Any, what: str = "token ids") -> NDArray[np.uint32]:
    noun = "integers from 0 to 2**32 - 1"
    found = _vector(what, values, "I", "iu", noun)
    may_not_fit = found.dtype != np.uint32 and len(found)
    if may_not_fit and not 0 <= int(found.min()) <= int(found.max()) <= MAX_TOKEN_ID:
        at = next(at for at, value in enumerate(found.tolist()) if not 0 <= value <= MAX_TOKEN_ID)
        raise _bad_entry(f"{what} must be {noun}", at, int(found[at]))
    return found.astype(np.uint32, copy=False)


def tokens(ids: Any, logprobs: Any) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    checked_ids = token_ids(ids)
    found = _vector("log-probs", logprobs, "f", "fiu", "numbers")
    if len(checked_ids) != len(found):
        raise InvalidValueError(
            f"token ids and log-probs differ in length: {len(checked_ids)} and {len(found)}"
        )
    if found.dtype != np.float32:
        with np.errstate(over="ignore"):
            found = found.astype(np.float32)
    return checked_ids, found


def version(value: object) -> int | None:
    return None if value is None else checks.whole_number("the policy version", value)


def token_limit(value: object) -> int:
    return NO_LIMIT if value is None else checks.whole_number("max_new_tokens", value)


def finish_reason(value: object) -> str | None:
    return None if value is None else checks.name("the finish reason", value)


def one_each(count: int, ids: NDArray[Any], names: Iterable[str], rows: Columns) -> None:
    """Check that a step has a token, and a row of each named column, for each of its calls."""
    lengths = {"token ids": len(ids)} | {f"rows of {name!r}": len(rows.get(name, ())) for name in names}
    for what, length in lengths.items():
        if length != count:
            raise InvalidValueError(f"call ids and {what} differ in length: {count} and {length}")


def columns(values: object) -> Columns | None:
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise InvalidTypeError(f"columns must map names to arrays, not be {checks.shown(values)}")
    checked = {
        checks.name("a column's name", name): _rows(f"column {checks.shown(name)}", rows)
        for name, rows in values.items()
    }
    # An empty list has no type of its own, and must not pass for an empty column of float64.
    return {
        name: rows
        for name, rows in checked.items()
        if len(rows) or not isinstance(values[name], list | tuple)
    }


def row_counts(values: object) -> dict[str, int]:
    """The `rows` argument of a rewind."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise InvalidTypeError(
            f"rows must map column names to numbers of rows, not be {checks.shown(values)}"
        )
    return {
        checks.name("a column's name", name): checks.whole_number("rows", count)
        for name, count in values.items()
    }


def _rows(what: str, values: object) -> NDArray[Any]:
    rows = _array(what, values)
    dtype = rows.dtype.newbyteorder("<") if rows.dtype.byteorder == ">" else rows.dtype
    if not is_column_dtype(dtype.str):
        raise InvalidTypeError(f"{what} must hold numbers or booleans, not dtype {rows.dtype}")
    if not 1 <= rows.ndim <= MAX_ROW_DIMENSIONS + 1:
        raise InvalidValueError(f"{what} must be an array of rows, not of shape {rows.shape}")
    return np.ascontiguousarray(rows, dtype)


def packed_map(what: str, values: object) -> bytes:
    """`sampling` or `metadata` as msgpack, proven to read back."""
    if values is None:
        return codec.EMPTY_MAP
    if not isinstance(values, Mapping):
        raise InvalidTypeError(f"{what} must be a dict, not {checks.shown(values)}")
    plain = dict(values)
    check_size(what, _Measure(what).of(plain, 1)[0])  # Packing shared values could take far too long.
    try:
        packed = codec.pack(plain, default=_plain)
        check_size(what, len(packed))
        codec.require(codec.unpack(packed).keys() == values.keys(), "a key does not read back as it was")
    except InvalidValueError:
        raise
    except codec.MALFORMED as error:
        raise InvalidTypeError(f"{what} cannot be stored: {error}") from None
    return packed


def call_of(prefix: Prefix) -> Calls:
    """A prefix as a call table takes it. Anyone may have changed its fields, so they are checked."""
    prompt, sampling = token_ids(prefix.prompt_ids, "prompt ids"), packed_map("sampling", prefix.sampling)
    spans, first_metadata, first_rows, _ = lineage_of(prefix)
    ids, logprobs = tokens(prefix.token_ids, prefix.logprobs)
    if (len(ids) <= spans[-3]) if spans else len(ids):
        raise InvalidValueError("the prefix's tokens do not match its loss mask and versions")
    now, first = codec.unpack(packed_map("metadata", prefix.metadata)), merged([first_metadata])
    if first.keys() - now.keys():  # Later records can replace an entry, but not remove it.
        first_metadata = codec.pack({key: value for key, value in first.items() if key in now})
    new = {
        key: one for key, one in now.items() if key not in first or codec.pack(one) != codec.pack(first[key])
    }
    head = Head(prompt.tobytes(), token_limit(prefix.max_new_tokens), sampling, first_metadata, first_rows)
    reason, rows = finish_reason(prefix.finish_reason), columns(prefix.columns)
    return Calls(
        [checks.name("a call id", prefix.call_id)],
        Heads.of(head),
        objects([tuple(spans)]),
        {0: reason} if reason else {},
        {0: [codec.pack(new)]} if new else {},
        {0: {name: values.copy() for name, values in rows.items()}} if rows else {},
        ids.copy(),
        logprobs.copy(),
        numbers([0, len(ids)]),
        Chains({}, numbers([0, 0]), numbers(), numbers()),
    )


def check_size(what: str, size: int) -> None:
    if size > MAX_MAP_BYTES:
        raise InvalidValueError(f"{what} cannot be stored: it takes over {MAX_MAP_BYTES:,} bytes")


def _plain(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32):
        return value.item()
    raise TypeError(f"msgpack cannot hold {checks.shown(value)}, of type {type(value).__name__}")


class _Measure:
    """Bounds a value's packed size from below, and checks its nesting. A shared container is visited once."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._seen: dict[int, tuple[int, int]] = {}

    def of(self, container: Any, depth: int) -> tuple[int, int]:
        """Its size in bytes, and its levels of nesting."""
        size, levels = self._seen.get(id(container), (0, 1))
        if depth + levels - 1 > MAX_NESTING:
            raise InvalidValueError(f"{self._what} cannot be stored: it is nested over {MAX_NESTING} deep")
        if not size:
            items = [*container, *container.values()] if isinstance(container, dict) else container
            check_size(self._what, len(items))
            types = list(map(type, items))
            size = 1 + len(items) + 8 * types.count(float)
            for item, kind in () if _SCALARS.issuperset(types) else zip(items, types, strict=True):
                if kind in _SCALARS:
                    continue
                if isinstance(item, _STRINGS):
                    size += len(item)
                elif isinstance(item, _CONTAINERS):
                    inner_size, inner_levels = self.of(item, depth + 1)
                    size, levels = size + inner_size - 1, max(levels, inner_levels + 1)
            self._seen[id(container)] = size, levels
        return size, levels
