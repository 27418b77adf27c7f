"""What the gateway stores of a reply beside its ids: the server's own text and fields, as they came.

A call's column `reply` holds its pieces end to end, each a msgpack array. A piece is appended together with
its tokens, so any prefix of a call ends at the end of a piece.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from rl_checkpoint import Prefix

COLUMN = "reply"


class Piece(NamedTuple):
    """Some tokens that arrived together."""

    ids: list[int]
    text: str | None
    """None where the server gives no text."""
    rows: list[list[Any]]
    """The route's lists that have an entry for each token, such as log-probs. They are empty if not given."""
    fields: dict[str, Any] | None = None
    """The reply's other fields, in a call's first and last pieces. The last has `finish_reason`."""
    version: int = 0
    label: str | None = None
    """The server's own name for the weights, if it is known."""

    @property
    def ends(self) -> bool:
        return bool(self.fields and self.fields.get("finish_reason"))

    def columns(self) -> dict[str, np.ndarray]:
        return {COLUMN: np.frombuffer(msgpack.packb(self), np.uint8)}


def joined(pieces: Sequence[Piece]) -> Piece:
    """One piece for all. Later fields override earlier ones."""
    if len(pieces) == 1:
        return pieces[0]
    texts = [piece.text for piece in pieces if piece.text is not None]
    rows = zip(*(piece.rows for piece in pieces if piece.rows), strict=True)
    return Piece(
        [token for piece in pieces for token in piece.ids],
        "".join(texts) if texts else None,
        [[entry for part in parts for entry in part] for parts in rows],
        {name: value for piece in pieces if piece.fields for name, value in piece.fields.items()},
    )


def pieces_of(prefix: Prefix) -> list[Piece]:
    if COLUMN not in prefix.columns:
        return []
    unpacker = msgpack.Unpacker(max_buffer_size=0, strict_map_key=False)
    unpacker.feed(prefix.columns[COLUMN].tobytes())
    return [Piece(*fields) for fields in unpacker]


def first_tokens(pieces: list[Piece], tokens: int) -> tuple[list[Piece], int]:
    """The pieces that hold the first `tokens` tokens, and the number of their bytes in the column."""
    count = 0
    while tokens > 0:
        tokens -= len(pieces[count].ids)
        count += 1
    return pieces[:count], sum(len(msgpack.packb(piece)) for piece in pieces[:count])
