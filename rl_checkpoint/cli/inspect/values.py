"""Stored values as strict JSON, and as text that a terminal only prints. docs/inspecting.md has the rule."""

import base64
import json
import math
import re
from datetime import UTC, datetime
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.read.windows import StoredCall

_TEXT = "$text:"
_SURROGATE = re.compile("[\ud800-\udfff]")


def inert(text: str) -> str:
    """With an escape for each character that is not printable, so that different texts look different."""
    return "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)


def date(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, ValueError):
        return str(seconds)


def dumps(value: Any) -> str:
    """In ASCII, so it holds no control character."""
    return json.dumps(value, allow_nan=False)


def plain(value: Any) -> Any:
    """Anything that msgpack holds, as a value that JSON holds and that gives it back."""
    match value:
        case str() if value.startswith(_TEXT) or _SURROGATE.search(value):
            return _TEXT + _base64(value.encode("utf-8", "surrogatepass"))
        case float() if not math.isfinite(value):
            return {"$float": json.dumps(value)}
        case bytes():
            return {"$bytes": _base64(value)}
        case msgpack.ExtType():
            return {"$ext": [value.code, _base64(value.data)]}
        case msgpack.Timestamp():
            return {"$ext": [-1, _base64(value.to_bytes())]}
        case list():
            return [plain(item) for item in value]
        case dict() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {plain(key): plain(item) for key, item in value.items()}
        case dict():
            return {"$map": [[plain(key), plain(item)] for key, item in value.items()]}
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def listed(values: NDArray[Any]) -> Any:
    """Nested lists. A number that is not finite is a string, and a complex one a pair."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
            values = values.astype(object)
        values[~finite] = [json.dumps(value) for value in values[~finite]]
    return values.tolist()


ARRAYS = ("prompt_ids", "token_ids", "logprobs", "loss_mask", "policy_versions")
MAPS = ("sampling", "metadata")


def facts(call: StoredCall) -> dict[str, Any]:
    """All of a call but its arrays and maps."""
    return {
        "call_id": plain(call.call_id),
        "status": call.status,
        "reason": call.reason,
        "problem": plain(call.problem),
        "finish_reason": call.prefix and plain(call.prefix.finish_reason),
        "max_new_tokens": call.prefix and call.prefix.max_new_tokens,
    }


def contents(call: StoredCall) -> dict[str, Any]:
    """The rest of it. All is null where nothing of the call can be read."""
    if call.prefix is None:
        return dict.fromkeys((*ARRAYS, *MAPS, "columns"))
    return {
        **{name: listed(getattr(call.prefix, name)) for name in ARRAYS},
        **{name: plain(getattr(call.prefix, name)) for name in MAPS},
        "columns": {
            plain(name): {"dtype": rows.dtype.name, "shape": list(rows.shape), "values": listed(rows)}
            for name, rows in call.prefix.columns.items()
        },
    }
