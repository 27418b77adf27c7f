"""An event in a store's history: a start, a save, a recovery or a catch-up. docs/format.md has the layout."""

from typing import Any

from rl_checkpoint.format import codec
from rl_checkpoint.format.codec import require, typed

EVENT = codec.Kind("history event", b"RLCH")
START, SAVE, RECOVERY, CATCH_UP = KINDS = ("start", "save", "recovery", "catch_up")

Event = dict[str, Any]


def to_parts(event: Event) -> tuple[codec.Bytes, ...]:
    return codec.seal(EVENT, event).parts


def from_bytes(data: codec.Bytes) -> Event:
    frame = codec.unseal(EVENT, data)
    with codec.decoding(EVENT):
        event = typed(codec.unpack(frame.header), dict)
        require(event["event"] in KINDS and type(event["time"]) is float, "an unknown event")
        return event
