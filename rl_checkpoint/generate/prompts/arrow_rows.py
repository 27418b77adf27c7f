"""The rows of a Parquet file, an Arrow file or a saved Hugging Face dataset, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from uuid import UUID

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS, parse_json, too_long
from rl_checkpoint.runtime import versions

_BATCH_ROWS = 256
_NULL_IS_A_VALUE = ("arguments", "chat_template_kwargs")


def pyarrow() -> Any:
    import pyarrow.parquet

    versions.check("pyarrow")
    return pyarrow


def parquet_batches(file: BinaryIO) -> Iterator[Any]:
    if not file.seekable():
        raise InvalidValueError("Parquet cannot be read from a pipe")
    table = pyarrow().parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    yield from table.iter_batches(_BATCH_ROWS, use_threads=False)


def stream_batches(file: BinaryIO) -> Iterator[Any]:
    yield from pyarrow().ipc.open_stream(file)


def feather_batches(file: BinaryIO) -> Iterator[Any]:
    reader = pyarrow().ipc.open_file(file)
    yield from map(reader.get_batch, range(reader.num_record_batches))


def dataset_batches(folder: Path) -> Iterator[Any]:
    """Reads what `save_to_disk` wrote. `datasets` itself would map all of it into memory."""
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        if len(splits) != 1:
            raise InvalidValueError(f"name one of its splits: {', '.join(str(folder / s) for s in splits)}")
        folder /= splits[0]
    if not (folder / "state.json").is_file():
        raise InvalidValueError("it is a folder, and not one that `save_to_disk` wrote: name a file in it")
    for shard in _listed(folder / "state.json", "_data_files"):
        with (folder / shard["filename"]).open("rb") as file:
            yield from stream_batches(file)


def _listed(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (ValueError, LookupError, TypeError):
        raise InvalidValueError(f"its {path.name} is damaged") from None


def arrow_rows(batches: Iterable[Any], warn: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    arrow = pyarrow()
    number = 0

    def plain(value: Any, kind: Any, name: str) -> Any:
        """The value as JSON would have it."""
        if value is None:
            return None
        if getattr(kind, "extension_name", None) == "arrow.json":
            return parse_json(value)
        if arrow.types.is_map(kind):
            return {key: plain(item, kind.item_type, name) for key, item in value}
        if arrow.types.is_struct(kind):
            if name in _NULL_IS_A_VALUE and None in value.values():
                warn(
                    f"a null in {name} counts as absent, since a table has one for each key that a row lacks"
                )
            kept = [field for field in kind if value[field.name] is not None]
            return {field.name: plain(value[field.name], field.type, field.name) for field in kept}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [plain(item, kind.value_type, name) for item in value]
        if isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS:
            raise too_long(f"row {number}")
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
    except arrow.ArrowException as error:
        raise InvalidValueError(f"the table is damaged or cut short: {error}") from None
