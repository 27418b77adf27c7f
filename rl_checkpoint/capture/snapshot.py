"""Some calls of a table as of one instant. It holds their numbers, and reads their tokens when asked."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rl_checkpoint.capture.call import CONTEXT, LENGTH, REVISION, SPANS, Extras, Objects, State
from rl_checkpoint.capture.pages import ColumnPool, TokenPool
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Head
from rl_checkpoint.format.prefix import Lineage, Prefix, merged, verified_prefix
from rl_checkpoint.format.receipt import Numbers


class Contents(NamedTuple):
    """What a table holds for each row, and never changes or only adds to."""

    tokens: TokenPool
    heads: list[Head]
    spans: list[list[int]]
    """The start, policy version and loss mask of each run of tokens that share these, in one flat list."""

    def prefix(self, call_id: str, row: int, length: int, state: State) -> Prefix:
        head, (finish_reason, metadata, columns) = self.heads[row], state.extras
        arrays = {}
        for name, column in columns.items():
            count = state.column_rows[name]
            arrays[name] = np.frombuffer(column.read(0, count), column.dtype).reshape(count, *column.shape)
        fields = {
            "call_id": call_id,
            "prompt_ids": np.frombuffer(head.prompt, np.uint32),
            "token_ids": np.frombuffer(self.tokens.read(row, 0, length, 0), np.uint32),
            "logprobs": np.frombuffer(self.tokens.read(row, 0, length, 1), np.float32),
            "columns": arrays,
            "finish_reason": finish_reason,
            "max_new_tokens": head.max_new_tokens,
            "sampling": codec.unpack(head.sampling),
            "metadata": merged([head.metadata, *(metadata.changes() if metadata else ())]),
        }
        return verified_prefix(
            fields, Lineage(self.spans[row][: state.spans], head.metadata, head.first_rows, None)
        )


class Snapshot(NamedTuple):
    """Its rows are pinned until its taker calls `CallTable.unpin`. A call's index here is its *place*."""

    contents: Contents
    call_ids: Objects
    rows: Numbers
    serials: Numbers
    """Unlike its row or its id, a call's serial number is never that of another call."""
    points: Numbers
    overheads: Numbers
    """The size of each call's record without tokens or details."""
    extras: list[Extras]
    column_lengths: Mapping[ColumnPool, Numbers]
    releases: int
    """`CallTable.releases` at that instant."""
    generated: int
    """How many generated tokens the capture had been given, those of other and released calls included."""

    def column_rows(self, extras: Extras) -> Mapping[str, int]:
        return {
            name: int(self.column_lengths[pool][tape]) if pool else 0
            for name, (_, _, pool, tape) in extras.columns.items()
        }

    def prefix(self, place: int) -> Prefix:
        point, extras = self.points[place].tolist(), self.extras[place]
        state = State(point[REVISION], point[SPANS], point[CONTEXT], extras, self.column_rows(extras))
        return self.contents.prefix(self.call_ids[place], int(self.rows[place]), point[LENGTH], state)
