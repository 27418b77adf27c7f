"""What the gateway stores of a reply beside its ids: the server's own text and fields, as they came.

A call's column `reply` holds its pieces end to end, each a msgpack array. A piece is appended together with
its tokens, so any prefix of a call ends at the end of a piece.
"""

import msgpack
import numpy as np

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.engines.plan import rewind
from rl_checkpoint.wire.streams import Piece

COLUMN = "reply"


def columns_of(piece: Piece) -> dict[str, np.ndarray]:
    return {COLUMN: np.frombuffer(msgpack.packb(piece), np.uint8)}


def pieces_of(prefix: Prefix) -> list[Piece]:
    return pieces_in(prefix.columns[COLUMN].tobytes()) if COLUMN in prefix.columns else []


def pieces_in(column: bytes) -> list[Piece]:
    unpacker = msgpack.Unpacker(max_buffer_size=0, strict_map_key=False)
    unpacker.feed(column)
    return [Piece(*fields) for fields in unpacker]


def first_tokens(pieces: list[Piece], tokens: int) -> list[Piece]:
    """The pieces that lie wholly within the first `tokens` tokens."""
    count = 0
    while tokens > 0 and count < len(pieces) and len(pieces[count].ids) <= tokens:
        tokens -= len(pieces[count].ids)
        count += 1
    return pieces[:count]


def cut_back(capture: Capture, call_id: str, tokens: int) -> None:
    """Keeps at most the first `tokens` of a call, finished or not, with their pieces."""
    prefix = capture.prefix(call_id)
    if tokens < len(prefix.token_ids):
        kept = first_tokens(pieces_of(prefix), tokens)
        nbytes = sum(len(msgpack.packb(piece)) for piece in kept)
        rewind(capture, prefix, sum(len(piece.ids) for piece in kept), rows={COLUMN: nbytes})
