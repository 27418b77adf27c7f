"""Lets a stream go on from a second telling of the same answer, without saying anything twice.

Two tellings have other ids, and put the same text into other chunks. So each field that grows, such as a
choice's text or a tool call's arguments, is compared by what it adds up to.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from rl_checkpoint.wire.streams import Json

Path = tuple[Any, ...]

_COMPARED = {
    *("text", "content", "reasoning", "reasoning_content", "arguments", "delta", "partial_json", "thinking"),
    *("token_ids", "output_ids"),
}
_COUNTED = {
    *("logprobs", "tokens", "token_logprobs", "top_logprobs", "text_offset", "sampling_mask"),
    *("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"),
    *("output_token_sampling_mask", "output_token_sampling_logprobs"),
}
"""These have an entry for each token, whose numbers may differ by rounding."""
_ONCE = {"role", "name", "finish_reason", "prompt_token_ids"}
_IDS = {"id", "item_id", "call_id", "request_id"}
_PLACES = ("index", "output_index", "content_index", "summary_index")


class DivergedError(Exception):
    """The second telling is of another answer than the client has been sent a part of."""


def _fields(node: Json, path: Path) -> Iterator[tuple[Path, Json, str]]:
    """Each field's path, the object that has it, and its name. A path names a list's item by its index."""
    for name, value in list(node.items()):
        if isinstance(value, dict) and name != "finish_reason":
            yield from _fields(value, (*path, name))
        elif name in ("choices", "tool_calls") and isinstance(value, list):
            for item in value:
                yield from _fields(item, (*path, name, item.get("index")))
        else:
            yield (*path, name), node, name


def _place(event: Json) -> Path:
    """The kind of event, and then the part of the answer that it is about."""
    kind = event.get("type"), event["delta"].get("type") if isinstance(event.get("delta"), dict) else None
    return (kind, *(event.get(name) for name in _PLACES))


def _grows(event: Json, name: str, value: object) -> bool:
    """The Responses and Messages routes give each event a type, and only their deltas add anything."""
    is_delta = str(event.get("type", "delta")).endswith("delta")
    return is_delta and isinstance(value, str | list) and (name in _COMPARED or name in _COUNTED)


def _opens_each(event: Json, node: Json) -> bool:
    """A chat repeats the prompt's ids beside the first chunk of each choice."""
    return node is event and event.get("object") == "chat.completion.chunk"


class Overlap:
    """`sent` are the events that the client has. With `is_cumulative`, an event holds all before it too."""

    def __init__(self, sent: Iterable[Json], *, is_cumulative: bool = False) -> None:
        self._is_cumulative = is_cumulative
        self._values: dict[Path, Any] = {}
        self._ahead: defaultdict[Path, list[Any]] = defaultdict(list)
        """What the client has of each growing field, and the second telling has not reached."""
        self._places: set[Path] = set()
        self._ids: dict[str, str] = {}
        self._number = -1
        for event in sent:
            self._places.add(place := _place(event))
            self._number = event.get("sequence_number", self._number)
            for path, node, name in _fields(event, place):
                if _grows(event, name, value := node[name]):
                    if is_cumulative:
                        self._ahead[path].clear()
                    self._ahead[path] += value
                elif value is not None:
                    self._values.setdefault(path, value)

    def rest_of(self, event: Json) -> Json | None:
        """The event without what the client has. None if that leaves nothing."""
        event = deepcopy(event)
        place = _place(event)
        is_new = place not in self._places or event.get("choices") == []
        ended: list[Path] = [()] if event.get("type") in ("response.completed", "message_stop") else []
        for path, node, name in list(_fields(event, place)):
            value, told = node.get(name), self._values.get(path)
            if _grows(event, name, value):
                is_new |= self._trim(path, node, name)
            elif name in _IDS and isinstance(told, str) and isinstance(value, str):
                self._ids[value] = told
                if "tool_calls" in path:  # A client would append these to the ones that it has.
                    del node[name]
                    node.pop("type", None)
            elif name in ("name", "type") and "type" in event and told not in (None, value):
                raise DivergedError
            elif name in _ONCE and value is not None and "type" not in event and not _opens_each(event, node):
                ended += [path[: len(place) + 2 * ("choices" in event)]] if name == "finish_reason" else []
                is_new |= told is None
                if told is not None and not self._is_cumulative and node.pop(name) != told:
                    raise DivergedError
        if str(event.get("type")).endswith((".done", "_stop")):
            ended += [path for path in self._ahead if path[1 : len(place)] == place[1:]]
        if not self._is_cumulative and any(
            rest and path[: len(scope)] == scope for scope in ended for path, rest in self._ahead.items()
        ):
            raise DivergedError
        if not is_new:
            return None
        if "sequence_number" in event:
            event["sequence_number"] = self._number = self._number + 1
        renamed: Json = self._with_first_ids(event)
        return renamed

    def _trim(self, path: Path, node: Json, name: str) -> bool:
        """Returns whether the field adds anything."""
        value, ahead = node[name], self._ahead[path]
        shared = min(len(value), len(ahead))
        is_compared = name in _COMPARED and "logprobs" not in path
        if is_compared and list(value[:shared]) != ahead[:shared]:
            raise DivergedError
        if not self._is_cumulative:
            node[name] = value[shared:]
            del ahead[:shared]
        return len(value) > shared

    def _with_first_ids(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._with_first_ids(item) for item in node]
        if not isinstance(node, dict):
            return node
        return {
            name: self._ids.get(value, value)
            if name in _IDS and isinstance(value, str)
            else self._with_first_ids(value)
            for name, value in node.items()
        }
