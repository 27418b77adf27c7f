"""Writes the Parquet form of `rl-checkpoint export`. Arrays are stored bit for bit."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rl_checkpoint.cli.inspect import values
from rl_checkpoint.cli.inspect.values import dumps, jsonable
from rl_checkpoint.read.prefixes import StoredCall
from rl_checkpoint.runtime import versions

versions.check("pyarrow")

_GROUP_BYTES = 32 << 20
_ROW_BYTES = 2_000  # Roughly what Python's objects for one row take, beside its arrays.

# A call's columns are its extra arrays, such as expert routes. Their names and types may differ from call to
# call, while a file has one schema. So each is stored as bytes, with its type and shape.
_COLUMN = pa.struct(
    {"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()}
)
_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        **dict.fromkeys(("call_id", "status", "reason", "problem", "finish_reason"), pa.string()),
        "max_new_tokens": pa.int64(),
        "prompt_ids": pa.list_(pa.uint32()),
        "token_ids": pa.list_(pa.uint32()),
        "logprobs": pa.list_(pa.float32()),
        "loss_mask": pa.list_(pa.bool_()),
        "policy_versions": pa.list_(pa.int64()),
        **dict.fromkeys(values.MAPS, pa.string()),
        "columns": pa.list_(_COLUMN),
    }
)


def write(file: BinaryIO, step: int, calls: Iterable[StoredCall]) -> None:
    """Writes a row for each call. Rows are written in groups, so memory does not grow with the calls."""
    rows: list[dict[str, Any]] = []
    held_bytes = 0
    with pq.ParquetWriter(file, _SCHEMA) as writer:
        for call in calls:
            contents, size = _contents(call)
            rows.append({"step": step} | values.summary_fields(call) | contents)
            held_bytes += _ROW_BYTES + size + len(call.call_id)
            if held_bytes >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
                rows = []
                held_bytes = 0
        if rows:
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))


def _contents(call: StoredCall) -> tuple[dict[str, Any], int]:
    """Returns the call's arrays, maps and columns as Parquet fields, and their size in bytes."""
    if call.prefix is None:
        return {}, 0
    arrays = {name: getattr(call.prefix, name) for name in values.ARRAYS}
    maps = {name: dumps(jsonable(getattr(call.prefix, name))) for name in values.MAPS}
    columns = [
        {"name": jsonable(name), "dtype": rows.dtype.name, "shape": list(rows.shape), "data": rows.tobytes()}
        for name, rows in call.prefix.columns.items()
    ]
    size = sum(array.nbytes for array in (*arrays.values(), *call.prefix.columns.values()))
    return {**arrays, **maps, "columns": columns}, size + sum(map(len, maps.values()))
