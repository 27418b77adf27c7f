"""Reads the rows of a Parquet file, an Arrow file or a saved Hugging Face dataset, a batch at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from uuid import UUID

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.values import JSON, MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, Rows, Warn
from rl_checkpoint.runtime import versions

_BATCH_ROWS = 256


def pyarrow() -> Any:
    """Imports pyarrow, which is optional, and checks its version."""
    import pyarrow.parquet

    versions.check("pyarrow")
    return pyarrow


def file_batches(file: BinaryIO, start: bytes) -> Iterator[Any]:
    """Yields the record batches of a Parquet file, Arrow file or Arrow stream that begins with `start`."""
    if start.startswith(b"PAR1"):
        if not file.seekable():
            raise InvalidValueError("Parquet cannot be read from a pipe")
        table = pyarrow().parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(_BATCH_ROWS, use_threads=False)
    elif start.startswith(b"ARROW1"):
        reader = pyarrow().ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow().ipc.open_stream(file)


def dataset_batches(folder: Path) -> Iterator[Any]:
    """Yields the record batches that `save_to_disk` wrote. `datasets` would map them all into memory."""
    if (listing := folder / "dataset_dict.json").is_file():
        splits = json.loads(listing.read_bytes())["splits"]
        if len(splits) != 1:
            raise InvalidValueError(f"name one of its splits: {', '.join(str(folder / s) for s in splits)}")
        folder /= splits[0]
    if not (folder / "state.json").is_file():
        raise InvalidValueError("it is a folder, and not one that `save_to_disk` wrote: name a file in it")
    for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with (folder / shard["filename"]).open("rb") as file:
            yield from pyarrow().ipc.open_stream(file)


def arrow_rows(batches: Iterable[Any], warn: Warn) -> Rows:
    """Yields each row with its place in the file, and with its values as JSON would have them."""
    arrow = pyarrow()
    number = 0

    def plain(value: Any, kind: Any, name: str) -> Any:
        if value is None:
            return None
        if getattr(kind, "extension_name", None) == "arrow.json":
            return JSON.decode(value)
        if arrow.types.is_map(kind):
            return {key: plain(item, kind.item_type, name) for key, item in value}
        if arrow.types.is_struct(kind):
            if name in ("arguments", "chat_template_kwargs") and None in value.values():
                warn(f"a null in {name} counts as absent, since a table has one for each key a row lacks")
            kept = [field for field in kind if value[field.name] is not None]
            return {field.name: plain(value[field.name], field.type, field.name) for field in kept}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [plain(item, kind.value_type, name) for item in value]
        if isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS:
            raise BadRowError(f"row {number}: {TOO_LONG}")
        return str(value) if isinstance(value, UUID) else value

    try:
        for batch in batches:
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield f"row {number}", {name: plain(row[name], kinds[name], name) for name in kinds}
    except OverflowError as error:
        raise InvalidValueError(f"a value after row {number} is too large for Python: {error}") from None
    except (arrow.ArrowException, json.JSONDecodeError, KeyError) as error:
        raise InvalidValueError(f"the table is damaged or cut short: {error}") from None
