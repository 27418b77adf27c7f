"""Checks and converts the arguments of `Capture`'s methods.

Each function returns its argument in the form that the call table takes, or raises `InvalidTypeError` or
`InvalidValueError`. Nothing here touches a call, so a refused argument never leaves a call half changed.
"""

import sys
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.arrays import numbers, objects
from rl_checkpoint.format.batch import MAX_ROW_DIMENSIONS, is_column_dtype
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import Prefix, StoredChains, internals_of, merge_maps
from rl_checkpoint.format.receipt import NO_LIMIT
from rl_checkpoint.format.records import CallHead, CallHeads
from rl_checkpoint.runtime import checks

MAX_TOKEN_ID = 2**32 - 1
MAX_MAP_BYTES = 64 * 2**20
MAX_NESTING = 100
_SCALARS = frozenset({int, float, bool, type(None)})
_STRINGS = (str, bytes, bytearray, memoryview)
_CONTAINERS = (dict, list, tuple)

if sys.byteorder != "little":
    raise ImportError("rl_checkpoint stores raw little-endian arrays, and needs a little-endian machine")

Columns = dict[str, NDArray[Any]]


class Addition(NamedTuple):
    """The checked arguments of one `append`, `append_context`, `finish` or `update`."""

    ids: bytes = b""
    logprobs: bytes = b""
    generated: bool = True
    version: int | None = None
    columns: Columns | None = None
    metadata: bytes | None = None
    finish_reason: str | None = None


def _as_array(what: str, values: Any) -> NDArray[Any]:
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


def _as_vector(what: str, values: Any, typecode: str, kinds: str, expected: str) -> NDArray[Any]:
    """Converts values to a one-dimensional array.

    A list or tuple must fit the `array` module's `typecode`, and anything else must have a dtype of one of
    NumPy's `kinds`. `expected` describes the allowed values in an error message.
    """
    if isinstance(values, list | tuple):
        try:
            return np.frombuffer(array(typecode, values), typecode)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            at = next(at for at, value in enumerate(values) if not _fits_typecode(typecode, value))
            raise _bad_entry(f"{what} must be {expected}, in one dimension", at, values[at]) from None
    found = _as_array(what, values)
    if found.ndim != 1:
        raise InvalidValueError(f"{what} must have one dimension, not shape {found.shape}")
    if len(found) and found.dtype.kind not in kinds:
        raise InvalidTypeError(f"{what} must be {expected}, not of dtype {found.dtype}")
    return found


def _bad_entry(rule: str, at: int, value: object) -> Exception:
    kind = InvalidValueError if isinstance(value, int | np.integer) else InvalidTypeError
    error = kind(f"{rule}; entry {at} is {checks.shown(value)}")
    # `append_step` reads this index, to name the call that the bad value was meant for.
    vars(error)["entry"] = at
    return error


def _fits_typecode(typecode: str, value: Any) -> bool:
    try:
        array(typecode, [value])
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
    return True


def token_ids(values: Any, what: str = "token ids") -> NDArray[np.uint32]:
    """Checks token ids, and returns them as uint32. The result may share memory with the argument."""
    expected = "integers from 0 to 2**32 - 1"
    found = _as_vector(what, values, "I", "iu", expected)
    may_not_fit = found.dtype != np.uint32 and len(found)
    if may_not_fit and not 0 <= int(found.min()) <= int(found.max()) <= MAX_TOKEN_ID:
        at = next(at for at, value in enumerate(found.tolist()) if not 0 <= value <= MAX_TOKEN_ID)
        raise _bad_entry(f"{what} must be {expected}", at, int(found[at]))
    return found.astype(np.uint32, copy=False)


def tokens(ids: Any, logprobs: Any) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """Checks token ids and their log-probs, and returns them as uint32 and float32."""
    checked_ids = token_ids(ids)
    found = _as_vector("log-probs", logprobs, "f", "fiu", "numbers")
    if len(checked_ids) != len(found):
        raise InvalidValueError(
            f"token ids and log-probs differ in length: {len(checked_ids)} and {len(found)}"
        )
    if found.dtype != np.float32:
        with np.errstate(over="ignore"):
            found = found.astype(np.float32)
    return checked_ids, found


def version(value: object) -> int | None:
    """Checks a policy version, which may be None."""
    return None if value is None else checks.whole_number("the policy version", value)


def token_limit(value: object) -> int:
    """Checks `max_new_tokens`, and returns `NO_LIMIT` for None."""
    return NO_LIMIT if value is None else checks.whole_number("max_new_tokens", value)


def finish_reason(value: object) -> str | None:
    """Checks a finish reason, which may be None."""
    return None if value is None else checks.name("the finish reason", value)


def check_step_lengths(count: int, ids: NDArray[Any], names: Iterable[str], rows: Columns) -> None:
    """Checks that a step has one token, and one row of each named column, for each of its `count` calls."""
    lengths = {"token ids": len(ids)} | {f"rows of {name!r}": len(rows.get(name, ())) for name in names}
    for what, length in lengths.items():
        if length != count:
            raise InvalidValueError(f"call ids and {what} differ in length: {count} and {length}")


def columns(values: object) -> Columns | None:
    """Checks a `columns` argument, and returns contiguous little-endian arrays by name."""
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise InvalidTypeError(f"columns must map names to arrays, not be {checks.shown(values)}")
    checked = {
        checks.name("a column's name", name): _column_rows(f"column {checks.shown(name)}", rows)
        for name, rows in values.items()
    }
    # An empty list has no type of its own, and must not pass for an empty column of float64.
    return {
        name: rows
        for name, rows in checked.items()
        if len(rows) or not isinstance(values[name], list | tuple)
    }


def row_counts(values: object) -> dict[str, int]:
    """Checks the `rows` argument of a rewind."""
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


def _column_rows(what: str, values: object) -> NDArray[Any]:
    rows = _as_array(what, values)
    dtype = rows.dtype.newbyteorder("<") if rows.dtype.byteorder == ">" else rows.dtype
    if not is_column_dtype(dtype.str):
        raise InvalidTypeError(f"{what} must hold numbers or booleans, not dtype {rows.dtype}")
    if not 1 <= rows.ndim <= MAX_ROW_DIMENSIONS + 1:
        raise InvalidValueError(f"{what} must be an array of rows, not of shape {rows.shape}")
    return np.ascontiguousarray(rows, dtype)


def packed_map(what: str, values: object) -> bytes:
    """Encodes `sampling` or `metadata` as msgpack, and checks that a restore will be able to decode it."""
    if values is None:
        return codec.EMPTY_MAP
    if not isinstance(values, Mapping):
        raise InvalidTypeError(f"{what} must be a dict, not {checks.shown(values)}")
    plain = dict(values)
    # The size is estimated first, since a value with many shared parts could take far too long to pack.
    least_size, _ = _SizeEstimator(what).of(plain, 1)
    check_size(what, least_size)
    try:
        packed = codec.pack(plain, default=_to_plain_scalar)
        check_size(what, len(packed))
        codec.require(codec.unpack(packed).keys() == values.keys(), "a key does not read back as it was")
    except InvalidValueError:
        raise
    except codec.MALFORMED as error:
        raise InvalidTypeError(f"{what} cannot be stored: {error}") from None
    return packed


def calls_from_prefix(prefix: Prefix) -> VerifiedCalls:
    """Converts a prefix to the form that a call table takes. A user may have changed it, so it is checked."""
    prompt = token_ids(prefix.prompt_ids, "prompt ids")
    sampling = packed_map("sampling", prefix.sampling)
    spans, first_metadata, first_rows, _ = internals_of(prefix)
    ids, logprobs = tokens(prefix.token_ids, prefix.logprobs)
    # The last span must begin within the tokens, and there can be no tokens without a span.
    spans_fit = len(ids) > spans[-3] if spans else not len(ids)
    if not spans_fit:
        raise InvalidValueError("the prefix's tokens do not match its loss mask and versions")
    now = codec.unpack(packed_map("metadata", prefix.metadata))
    first = merge_maps([first_metadata])
    if first.keys() - now.keys():  # Later records can replace an entry, but not remove it.
        first_metadata = codec.pack({key: value for key, value in first.items() if key in now})
    new = {
        key: value
        for key, value in now.items()
        if key not in first or codec.pack(value) != codec.pack(first[key])
    }
    head = CallHead(
        prompt.tobytes(), token_limit(prefix.max_new_tokens), sampling, first_metadata, first_rows
    )
    reason = finish_reason(prefix.finish_reason)
    rows = columns(prefix.columns)
    return VerifiedCalls(
        [checks.name("a call id", prefix.call_id)],
        CallHeads.of(head),
        objects([tuple(spans)]),
        {0: reason} if reason else {},
        {0: [codec.pack(new)]} if new else {},
        {0: {name: values.copy() for name, values in rows.items()}} if rows else {},
        ids.copy(),
        logprobs.copy(),
        numbers([0, len(ids)]),
        StoredChains({}, numbers([0, 0]), numbers(), numbers()),
    )


def check_size(what: str, size: int) -> None:
    """Raises `InvalidValueError` if a call's packed `sampling` or `metadata` is over the limit."""
    if size > MAX_MAP_BYTES:
        raise InvalidValueError(f"{what} cannot be stored: it takes over {MAX_MAP_BYTES:,} bytes")


def _to_plain_scalar(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32):
        return value.item()
    raise TypeError(f"msgpack cannot hold {checks.shown(value)}, of type {type(value).__name__}")


class _SizeEstimator:
    """Finds a lower bound on a value's packed size, and checks its nesting. It visits each container once."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._seen: dict[int, tuple[int, int]] = {}

    def of(self, container: Any, depth: int) -> tuple[int, int]:
        """Returns a container's least size in bytes, and its levels of nesting."""
        size, levels = self._seen.get(id(container), (0, 1))
        if depth + levels - 1 > MAX_NESTING:
            raise InvalidValueError(f"{self._what} cannot be stored: it is nested over {MAX_NESTING} deep")
        if not size:
            items = [*container, *container.values()] if isinstance(container, dict) else container
            check_size(self._what, len(items))
            types = list(map(type, items))
            size = 1 + len(items) + 8 * types.count(float)
            if not _SCALARS.issuperset(types):  # A long list of plain numbers needs no Python loop.
                for item, kind in zip(items, types, strict=True):
                    if kind in _SCALARS:
                        continue
                    if isinstance(item, _STRINGS):
                        size += len(item)
                    elif isinstance(item, _CONTAINERS):
                        inner_size, inner_levels = self.of(item, depth + 1)
                        size += inner_size - 1
                        levels = max(levels, inner_levels + 1)
            self._seen[id(container)] = size, levels
        return size, levels
