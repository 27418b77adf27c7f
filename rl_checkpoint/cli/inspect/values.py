"""Converts stored values to strict JSON, and to text that is safe to print, for the inspecting commands.

Metadata may hold anything that msgpack can, such as bytes, NaN or keys that are not strings. JSON has no
form for those, so they are written with a tag that starts with "$", from which a reader can get them back.
"""

import base64
import json
import math
import re
from datetime import UTC, datetime
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.read.prefixes import StoredCall

_TEXT_TAG = "$text:"
_SURROGATE = re.compile("[\ud800-\udfff]")


def escaped(text: str) -> str:
    """Escapes backslashes and unprintable characters, so that stored text cannot control the terminal."""
    return "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)


def date(seconds: float) -> str:
    """Returns a Unix time as a date and time in UTC, or as the bare number if it is out of range."""
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, ValueError):
        return str(seconds)


def dumps(value: Any) -> str:
    """Returns strict JSON in ASCII, which therefore holds no control character."""
    return json.dumps(value, allow_nan=False)


def jsonable(value: Any) -> Any:
    """Returns a stored value in a form that JSON can hold without loss, with tags where it needs them."""
    match value:
        case str() if value.startswith(_TEXT_TAG) or _SURROGATE.search(value):
            return _TEXT_TAG + _base64(value.encode("utf-8", "surrogatepass"))
        case float() if not math.isfinite(value):
            return {"$float": json.dumps(value)}
        case bytes():
            return {"$bytes": _base64(value)}
        case msgpack.ExtType():
            return {"$ext": [value.code, _base64(value.data)]}
        case msgpack.Timestamp():
            return {"$ext": [-1, _base64(value.to_bytes())]}
        case list():
            return [jsonable(item) for item in value]
        case dict() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {jsonable(key): jsonable(item) for key, item in value.items()}
        case dict():
            return {"$map": [[jsonable(key), jsonable(item)] for key, item in value.items()]}
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _nested_lists(values: NDArray[Any]) -> Any:
    """Returns an array as lists. A number that is not finite becomes a string, and a complex one a pair."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
            values = values.astype(object)
        values[~finite] = [json.dumps(value) for value in values[~finite]]
    return values.tolist()


ARRAYS = ("prompt_ids", "token_ids", "logprobs", "loss_mask", "policy_versions")
MAPS = ("sampling", "metadata")


def summary_fields(call: StoredCall) -> dict[str, Any]:
    """Returns the call's id, status and other single values."""
    return {
        "call_id": jsonable(call.call_id),
        "status": call.status,
        "reason": call.reason,
        "problem": jsonable(call.problem),
        "finish_reason": call.prefix and jsonable(call.prefix.finish_reason),
        "max_new_tokens": call.prefix and call.prefix.max_new_tokens,
    }


def content_fields(call: StoredCall) -> dict[str, Any]:
    """Returns the call's arrays, maps and columns. They are all None if nothing of it can be read."""
    if call.prefix is None:
        return dict.fromkeys((*ARRAYS, *MAPS, "columns"))
    return {
        **{name: _nested_lists(getattr(call.prefix, name)) for name in ARRAYS},
        **{name: jsonable(getattr(call.prefix, name)) for name in MAPS},
        "columns": {
            jsonable(name): {
                "dtype": rows.dtype.name,
                "shape": list(rows.shape),
                "values": _nested_lists(rows),
            }
            for name, rows in call.prefix.columns.items()
        },
    }
