"""Continues a client's stream from a second stream of the same answer, without repeating anything.

Some answers cannot be continued from their tokens after a break, and are streamed again from the start: a
request that is recorded whole (`WholeRunner`), and a chat whose deltas are rebuilt from its tokens
(`ChatStream`). The client already has the start of the first stream, and must get only the rest.

The two streams have different ids, and split the same text into different events. So events cannot be
compared one by one. Each field that *grows* from event to event, such as a choice's text or a tool call's
arguments, is compared by its concatenation instead.

Two styles of stream are handled. In completions, chats and SGLang's `/generate`, all events have one shape.
In `/v1/responses` and `/v1/messages` the events are *typed*: each has a `type`, such as
`content_block_delta`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from rl_checkpoint.wire.streams import Json

FieldPath = tuple[Any, ...]
"""Names a field across events: the event's `_place`, and then the keys and list indexes that lead to it."""

_CONTENT_FIELDS = {
    *("text", "content", "reasoning", "reasoning_content", "arguments", "delta", "partial_json", "thinking"),
    *("token_ids", "output_ids"),
}
"""Growing fields whose content must be equal in both streams."""
_PER_TOKEN_FIELDS = {
    *("logprobs", "tokens", "token_logprobs", "top_logprobs", "text_offset", "sampling_mask"),
    *("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"),
    *("output_token_sampling_mask", "output_token_sampling_logprobs"),
}
"""Growing fields with an entry for each token. Their values may differ by rounding, and are not compared."""
_SENT_ONCE_FIELDS = {"role", "name", "finish_reason", "prompt_token_ids"}
_ID_FIELDS = {"id", "item_id", "call_id", "request_id"}
_INDEX_FIELDS = ("index", "output_index", "content_index", "summary_index")


class DivergedError(Exception):
    """The second stream has a different answer than the one that the client has been sent a part of."""


class StreamDeduplicator:
    """Removes from the events of a second stream what the client has had from the first.

    Args:
        sent: The events that the client has been sent.
        is_cumulative: Whether each event repeats all the content before it, as SGLang's do by default.
    """

    def __init__(self, sent: Iterable[Json], *, is_cumulative: bool = False) -> None:
        self._is_cumulative = is_cumulative
        self._sent_values: dict[FieldPath, Any] = {}
        """The first value that the client has of each field that does not grow."""
        self._unmatched: defaultdict[FieldPath, list[Any]] = defaultdict(list)
        """What the client has of each growing field, and the second stream has not reached yet."""
        self._sent_places: set[FieldPath] = set()
        self._original_ids: dict[str, str] = {}
        """For each id in the second stream, the id under which the client knows the same thing."""
        self._sequence_number = -1
        for event in sent:
            place = _place(event)
            self._sent_places.add(place)
            self._sequence_number = event.get("sequence_number", self._sequence_number)
            for path, parent, name in _fields(event, place):
                value = parent[name]
                if _grows(event, name, value):
                    if is_cumulative:
                        self._unmatched[path].clear()
                    self._unmatched[path] += value
                elif value is not None:
                    self._sent_values.setdefault(path, value)

    def unsent_part(self, event: Json) -> Json | None:
        """Returns the second stream's next event without what the client has, or None if nothing is left.

        Raises:
            DivergedError: The event contradicts what the client has, or ends the answer before that ends.
        """
        event = deepcopy(event)
        place = _place(event)
        is_typed = "type" in event
        # The event with the usage has an empty list of choices.
        is_new = place not in self._sent_places or event.get("choices") == []
        ended_parts = self._parts_ended_by_type(event, place)
        for path, parent, name in list(_fields(event, place)):
            value = parent.get(name)
            sent_value = self._sent_values.get(path)
            if _grows(event, name, value):
                is_new |= self._trim(path, parent, name)
            elif name in _ID_FIELDS and isinstance(sent_value, str) and isinstance(value, str):
                self._original_ids[value] = sent_value
                if "tool_calls" in path:  # A client would append the id and the type to those that it has.
                    del parent[name]
                    parent.pop("type", None)
            elif is_typed:
                if name in ("name", "type") and sent_value not in (None, value):
                    raise DivergedError
            elif name in _SENT_ONCE_FIELDS and value is not None and not _is_top_of_chat_chunk(event, parent):
                if name == "finish_reason":
                    # It ends one choice, whose path adds "choices" and an index, or else the whole event.
                    ended_parts.append(path[: len(place) + 2] if "choices" in event else place)
                if sent_value is None:
                    is_new = True
                elif not self._is_cumulative and parent.pop(name) != sent_value:
                    raise DivergedError
        if not self._is_cumulative and any(map(self._has_unmatched_content, ended_parts)):
            raise DivergedError
        if not is_new:
            return None
        if "sequence_number" in event:
            self._sequence_number += 1
            event["sequence_number"] = self._sequence_number
        unsent: Json = self._with_original_ids(event)
        return unsent

    def _parts_ended_by_type(self, event: Json, place: FieldPath) -> list[FieldPath]:
        """Returns the paths under which nothing more can come after this typed event."""
        event_type = str(event.get("type"))
        if event_type in ("response.completed", "message_stop"):
            return [()]
        if event_type.endswith((".done", "_stop")):
            return [path for path in self._unmatched if path[1 : len(place)] == place[1:]]
        return []

    def _has_unmatched_content(self, part: FieldPath) -> bool:
        return any(content and path[: len(part)] == part for path, content in self._unmatched.items())

    def _trim(self, path: FieldPath, parent: Json, name: str) -> bool:
        """Removes from a growing field what the client has. Returns whether the field adds anything."""
        value = parent[name]
        unmatched = self._unmatched[path]
        shared = min(len(value), len(unmatched))
        must_be_equal = name in _CONTENT_FIELDS and "logprobs" not in path
        if must_be_equal and list(value[:shared]) != unmatched[:shared]:
            raise DivergedError
        if not self._is_cumulative:
            parent[name] = value[shared:]
            del unmatched[:shared]
        return len(value) > shared

    def _with_original_ids(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._with_original_ids(item) for item in node]
        if not isinstance(node, dict):
            return node
        return {
            name: self._original_ids.get(value, value)
            if name in _ID_FIELDS and isinstance(value, str)
            else self._with_original_ids(value)
            for name, value in node.items()
        }


def _fields(node: Json, path: FieldPath) -> Iterator[tuple[FieldPath, Json, str]]:
    """Yields each leaf field's path, the object that holds it, and its name.

    A choice or a tool call is named by its `index` field, since its position in the list varies by event.
    """
    for name, value in list(node.items()):
        if isinstance(value, dict) and name != "finish_reason":
            yield from _fields(value, (*path, name))
        elif name in ("choices", "tool_calls") and isinstance(value, list):
            for item in value:
                yield from _fields(item, (*path, name, item.get("index")))
        else:
            yield (*path, name), node, name


def _place(event: Json) -> FieldPath:
    """Returns the kind of the event, followed by the indexes of the part of the answer that it is about."""
    delta = event.get("delta")
    delta_type = delta.get("type") if isinstance(delta, dict) else None
    kind = (event.get("type"), delta_type)
    return (kind, *(event.get(name) for name in _INDEX_FIELDS))


def _grows(event: Json, name: str, value: object) -> bool:
    """Whether a client appends this field to its earlier values. Of typed events, only deltas grow."""
    is_delta = str(event.get("type", "delta")).endswith("delta")
    return (
        is_delta and isinstance(value, str | list) and (name in _CONTENT_FIELDS or name in _PER_TOKEN_FIELDS)
    )


def _is_top_of_chat_chunk(event: Json, parent: Json) -> bool:
    """A chat repeats `prompt_token_ids` there with the first chunk of each choice, so it is not sent once."""
    return parent is event and event.get("object") == "chat.completion.chunk"
