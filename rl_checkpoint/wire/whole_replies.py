"""The little that we read of a reply that is recorded whole, on any route: its events, end and length.

A *frame* is the bytes of one server-sent event, with the blank line that ends it.
"""

import re
from collections.abc import Iterable
from typing import Any

from rl_checkpoint.wire.client import encoded, is_error, json_object
from rl_checkpoint.wire.streams import Json

_DATA = re.compile(rb"^data: ?(\{.*\})\r?$", re.MULTILINE)
_LAST_TYPES = ("response.completed", "response.incomplete", "message_stop")
_COUNT = re.compile(rb'(?<!\\)"(?:completion|output)_tokens": ?(\d{1,7})\b')


def event_of(frame: bytes) -> Json | None:
    return json_object(found[1]) if (found := _DATA.search(frame)) else None


def with_event(frame: bytes, event: Json) -> bytes:
    return _DATA.sub(lambda _: b"data: " + encoded(event), frame, count=1)


def error_in(event: Json) -> bool:
    return is_error(event) or event.get("type") == "response.failed"


def has_tokens(event: Json) -> bool:
    """Whether the model has run for the event. A server sends others as soon as it has the request."""
    return bool(event.get("choices") or event.get("meta_info")) or str(event.get("type")).endswith("delta")


def may_be_last(event: Json) -> bool:
    """Whether a client could take the event for the end of its answer."""
    endings: list[Any] = [*(event.get("choices") or ()), event.get("meta_info") or {}]
    has_ended = any(isinstance(ending, dict) and ending.get("finish_reason") for ending in endings)
    return has_ended or event.get("choices") == [] or event.get("type") in _LAST_TYPES


def was_aborted(frames: Iterable[bytes]) -> bool:
    """Whether a body, or one of a stream's events, says that the server has aborted the request."""
    for frame in frames:
        if any(word in frame for word in (b'"abort"', b'"cancelled"')) or _is_of_messages(frame):
            value = event_of(frame) or json_object(b'{"choices":%b}' % frame if frame[:1] == b"[" else frame)
            if value and _says_aborted(value):
                return True
    return False


def _is_of_messages(frame: bytes) -> bool:
    return b'"message"' in frame or b'"message_delta"' in frame


def _says_aborted(value: Json) -> bool:
    if value.get("type") in ("message", "message_delta"):
        return not (value.get("delta") or value).get("stop_reason")
    endings = [ending for ending in (value, *(value.get("choices") or ())) if isinstance(ending, dict)]
    reasons = [(ending.get("meta_info") or ending).get("finish_reason") for ending in endings]
    kinds = [reason.get("type") if isinstance(reason, dict) else reason for reason in reasons]
    return "abort" in kinds or "cancelled" in _statuses(value)


def _statuses(value: Json) -> list[Any]:
    return [part.get("status") for part in (value, value.get("response")) if isinstance(part, dict)]


def token_count(frames: list[bytes]) -> int:
    """The server's own count, or 0 if the reply has none."""
    return next((sum(map(int, found)) for found in map(_COUNT.findall, reversed(frames)) if found), 0)


def with_fields(body: bytes, fields: bytes) -> bytes:
    """Adds the fields of one JSON object to another, or to the last of a list."""
    end = re.search(rb"(?<=[^{\s])\s*\}\s*\]?\s*$", body[-64:])
    if not (end and body.lstrip()[:1] in (b"{", b"[")):
        return body
    at = len(body) - len(end[0])
    return b"%b,%b%b" % (body[:at], fields[1:-1], body[at:])


def with_last_fields(frames: list[bytes], fields: bytes) -> list[bytes]:
    """Adds fields to the last event that ends an answer."""
    for at in reversed(range(len(frames))):
        if (found := _DATA.search(frames[at])) and b'"choices":[]' not in found[1]:
            marked = frames[at].replace(found[1], with_fields(found[1], fields))
            return [*frames[:at], marked, *frames[at + 1 :]]
    return frames


def with_labels(frame: bytes, labels: Json) -> bytes:
    """A response repeats its request's labels, such as `metadata`. A replay must repeat the new ones."""
    value = (event := event_of(frame)) or json_object(frame) or {}
    response = value.get("response") if event else value
    if not response or all(response.get(name, label) == label for name, label in labels.items()):
        return frame
    response |= {name: label for name, label in labels.items() if name in response}
    return with_event(frame, value) if event else encoded(value)


def empty_chunk(frames: list[bytes]) -> Json | None:
    """A chunk that adds nothing, if these begin a chat's stream."""
    event = next(filter(None, map(event_of, frames)), {})
    if event.get("object") != "chat.completion.chunk":
        return None
    choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
    return {name: event.get(name) for name in ("id", "object", "created", "model")} | {"choices": [choice]}
