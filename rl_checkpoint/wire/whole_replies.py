"""Reads and patches replies that the gateway records whole, as bytes, because it cannot continue them.

The gateway needs little from such a reply: whether it has ended or was aborted, and how many tokens it has.
These functions find that in the formats of completions, chats, SGLang, OpenAI's responses and Anthropic's
messages.

A *frame* is the bytes of one server-sent event, with the blank line that ends it, or else a whole body.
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
    """Returns the JSON data of a server-sent event, or None if the frame has none."""
    return json_object(found[1]) if (found := _DATA.search(frame)) else None


def with_event(frame: bytes, event: Json) -> bytes:
    """Returns the frame with `event` in place of its data."""
    return _DATA.sub(lambda _: b"data: " + encoded(event), frame, count=1)


def error_in(event: Json) -> bool:
    """Whether an event reports an error, in any of the formats."""
    return is_error(event) or event.get("type") == "response.failed"


def has_tokens(event: Json) -> bool:
    """Whether the event shows that the model has run. A server sends others as soon as it has the request."""
    return bool(event.get("choices") or event.get("meta_info")) or str(event.get("type")).endswith("delta")


def may_be_last(event: Json) -> bool:
    """Whether a client could take the event for the end of its answer."""
    endings: list[Any] = [*(event.get("choices") or ()), event.get("meta_info") or {}]
    has_ended = any(isinstance(ending, dict) and ending.get("finish_reason") for ending in endings)
    return has_ended or event.get("choices") == [] or event.get("type") in _LAST_TYPES


def was_aborted(frames: Iterable[bytes]) -> bool:
    """Whether a body, or one of a stream's events, says that the server has aborted the request."""
    for frame in frames:
        # Parsing every frame would be slow, so those without any telling word are skipped.
        if b'"abort"' in frame or b'"cancelled"' in frame or _is_of_messages(frame):
            # SGLang answers a batch with a list, which is wrapped to look like a reply with choices.
            body = b'{"choices":%b}' % frame if frame[:1] == b"[" else frame
            value = event_of(frame) or json_object(body)
            if value and _says_aborted(value):
                return True
    return False


def _is_of_messages(frame: bytes) -> bool:
    """Whether a frame may be in the format of `/v1/messages`, where only a missing reason shows an abort."""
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
    """Returns the server's own count of generated tokens, from the last frame that has one, or else 0."""
    for frame in reversed(frames):
        if counts := _COUNT.findall(frame):
            return sum(map(int, counts))
    return 0


def with_fields(body: bytes, fields: bytes) -> bytes:
    """Adds the fields of the JSON object `fields` to the object `body`, or to the last of a list.

    The bytes are spliced, so that the rest of the body stays exactly as the server sent it.
    """
    end = re.search(rb"(?<=[^{\s])\s*\}\s*\]?\s*$", body[-64:])
    if not (end and body.lstrip()[:1] in (b"{", b"[")):
        return body
    at = len(body) - len(end[0])
    return b"%b,%b%b" % (body[:at], fields[1:-1], body[at:])


def with_last_fields(frames: list[bytes], fields: bytes) -> list[bytes]:
    """Adds fields to a stream's last event, not counting one that has only the token counts."""
    for at in reversed(range(len(frames))):
        if (found := _DATA.search(frames[at])) and b'"choices":[]' not in found[1]:
            marked = frames[at].replace(found[1], with_fields(found[1], fields))
            return [*frames[:at], marked, *frames[at + 1 :]]
    return frames


def with_labels(frame: bytes, labels: Json) -> bytes:
    """Puts a new request's labels, such as `metadata`, into a stored frame of `/v1/responses`.

    A response repeats the labels of its request, so a replayed one must repeat those of the request that it
    now answers.
    """
    event = event_of(frame)
    value = event or json_object(frame) or {}
    response = value.get("response") if event else value
    if not response or all(response.get(name, label) == label for name, label in labels.items()):
        return frame
    response |= {name: label for name, label in labels.items() if name in response}
    return with_event(frame, value) if event else encoded(value)


def empty_chunk(frames: list[bytes]) -> Json | None:
    """Returns a chunk that adds nothing to the answer, or None unless the frames begin a chat's stream."""
    event = next(filter(None, map(event_of, frames)), {})
    if event.get("object") != "chat.completion.chunk":
        return None
    choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
    return {name: event.get(name) for name in ("id", "object", "created", "model")} | {"choices": [choice]}
