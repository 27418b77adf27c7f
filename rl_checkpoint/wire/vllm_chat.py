"""vLLM's chat protocol, for the gateway, which must continue a chat answer from its token ids.

The chat route cannot continue a half-written answer. But vLLM has two more routes. *Render* turns a chat
request into prompt ids and sampling settings, and *derender* turns an answer's ids into a message, with its
reasoning and tool calls parsed. So the gateway renders the chat, continues on the token route, and derenders
the result. This module builds those requests, and makes their replies equal to what the chat route gives.

In this module `chat` is the client's request body, and a token's *name* is its text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import msgspec
import xxhash

from rl_checkpoint.wire import vllm
from rl_checkpoint.wire.streams import BROKEN_CHARACTER, Json, Piece, unfinished_match

PATH = "/v1/chat/completions"
RENDER = f"{PATH}/render"
DERENDER = f"{PATH}/derender"

NO_TEXT = 2**31 - 1
"""An id outside any vocabulary, which vLLM decodes to nothing. It stands in for an empty answer.

Derender refuses an answer without tokens.
"""
_NOWHERE = "\0a stop string that no answer holds\0"
_TOOL_CALL = "chatcmpl-tool-"


class ChatCompletionsStream(vllm.TokenIdStream):
    """A streamed request to the chat route itself.

    A piece has four rows: the token route's two, the events' message deltas, and the server's running count
    of reasoning tokens.
    """

    path = PATH
    SETTINGS = None

    def _rows(self, choice: Json) -> list[Any]:
        return [*super()._rows(choice), [choice["delta"]], []]

    def _has_rows(self, choice: Json) -> bool:
        return bool(choice.get("token_ids") or choice.get("finish_reason"))

    def read(self, event: Json) -> Piece:
        piece = super().read(event)
        if piece.rows and (details := (event.get("usage") or {}).get("completion_tokens_details")):
            piece.rows[3] = [details.get("reasoning_tokens") or 0]
        # The stored reason is the token route's. `finish_reason` below turns it back for the client.
        if piece.fields and piece.fields.get("finish_reason") == "tool_calls":
            piece.fields["finish_reason"] = "stop"
        return piece


def deltas_of(piece: Piece) -> list[Json] | None:
    """Returns the piece's message deltas, or None if it came from the token route, which has none."""
    if len(piece.rows) > 2:
        return piece.rows[2]
    return None if piece.ids or piece.ends else []


def reasoning_tokens_of(piece: Piece) -> int:
    """Returns the server's count of reasoning tokens at the end of a piece from the chat route, or 0."""
    return int(piece.rows[3][-1]) if len(piece.rows) > 3 and piece.rows[3] else 0


def lacks_render(status: int, body: bytes) -> bool:
    """Whether an error from `RENDER` says that there is no such route. An unknown model gets 404 too."""
    return status in (403, 405, 501) or (status == 404 and b"model" not in body)


def derender_request(chat: Json, prompt: Any, ids: list[int], logprobs: list[Json] | None = None) -> Json:
    """Returns the body that asks `DERENDER` for the message of `ids`, and for the names in `logprobs`.

    The request claims that the answer ended at a stop string that it cannot hold. Otherwise some releases
    would trim a stop string or an end token that has already been trimmed.
    """
    choice: Json = {
        "index": 0,
        "token_ids": ids or [NO_TEXT],
        "finish_reason": "stop",
        "stop_reason": _NOWHERE,
    }
    given = {
        "choices": [choice | {"logprobs": logprobs and {"content": logprobs}}],
        "prompt_token_ids": prompt,
    }
    return _shared_fields(chat, prompt) | {"generate_response": given}


def chunk_request(chat: Json, prompt: Any, ids: list[int], state: Json | None, *, is_last: bool) -> Json:
    """Returns the body that asks `DERENDER` for the message delta of further tokens of a stream.

    `state` comes from the reply for the tokens before them.
    """
    choice = {"index": 0, "token_ids": ids, "finish_reason": "length" if is_last else None}
    return _shared_fields(chat, prompt) | {
        "stream": True,
        "generate_chunk": {"choices": [choice]},
        "stream_state": state,
    }


def _shared_fields(chat: Json, prompt: Any) -> Json:
    """Returns the fields that all derender requests share.

    The caller has already removed the tokens to skip, so vLLM must skip none. No model is named, because the
    chat's adapter may have been unloaded.
    """
    plain = chat | {
        "model": None,
        "stop": None,
        "return_tokens_as_token_ids": False,
        "skip_special_tokens": False,
    }
    return {"chat_request": plain, "prompt_token_ids": prompt}


def name_tool_calls(tool_calls: list[Json], call_id: str) -> None:
    """Replaces vLLM's random ids of tool calls by ones that follow from `call_id`.

    Later prompts may hold these ids, so a replayed answer must have the same ones.
    """
    for number, call in enumerate(tool_calls):
        if (given := call.get("id")) and (given.startswith(_TOOL_CALL) or given.isalnum()) and len(given) > 9:
            call["id"] = _TOOL_CALL + xxhash.xxh3_64_hexdigest(call_id.encode(), call.get("index", number))


def finish_reason(reason: str | None, chat: Json, *, has_tool_calls: bool) -> str | None:
    """Returns the finish reason that a chat stream gives. Since vLLM 0.36, a whole reply gives the same."""
    is_named = isinstance(chat.get("tool_choice"), dict)
    return "tool_calls" if has_tool_calls and reason == "stop" and not is_named else reason


def whole_finish_reason(reason: str | None, chat: Json, derendered: Json) -> str | None:
    """Returns the finish reason of a reply that is not streamed. `derendered` is derender's choice."""
    has_tool_calls = bool(derendered["message"].get("tool_calls"))
    if derendered["finish_reason"] == "tool_calls" or isinstance(chat.get("tool_choice"), dict):
        return finish_reason(reason, chat, has_tool_calls=has_tool_calls)
    # Older releases, whose derender never gives that reason, give it even for a tool call that the token
    # limit has cut short.
    is_required = chat.get("tool_choice") == "required"
    counts_as_call = reason == "stop" if is_required else has_tool_calls
    return "tool_calls" if counts_as_call else reason


def as_the_chat_asks(entry: Json, by_id: Json, chat: Json) -> Json:
    """Returns one token's log-probs in the form that the chat request asks for.

    `by_id` is the token route's entry for the token, and `entry` is what derender has made of it.
    """
    width = chat.get("top_logprobs") or 0
    others = entry["top_logprobs"][: width if width >= 0 else None]
    if not chat.get("return_tokens_as_token_ids"):
        return entry | {"top_logprobs": others}
    names = [f"token_id:{other['token_id']}" for other in by_id["top_logprobs"]]
    others = [
        other | {"token": name, "bytes": list(name.encode())}
        for other, name in zip(others, names, strict=False)
    ]
    return entry | {"token": f"token_id:{by_id['token_id']}", "top_logprobs": others}


def reasoning_span(names: Sequence[str], reasoning: str | None) -> range:
    """Returns which tokens make up the reasoning, given each token's text.

    A parser may strip white space off the reasoning, so blank tokens on either side count as part of it.
    """
    names = [name.replace(BROKEN_CHARACTER, "") for name in names]
    reasoning = (reasoning or "").replace(BROKEN_CHARACTER, "")
    ends = list(accumulate(map(len, names)))
    if not reasoning or (start := _start_of(reasoning, names)) < 0:
        return range(0)
    first = bisect_right(ends, start)
    last = bisect_left(ends, start + len(reasoning)) + 1
    while first and not names[first - 1].strip():
        first -= 1
    while last < len(names) and not names[last].strip():
        last += 1
    return range(first, last)


def _start_of(reasoning: str, names: Sequence[str]) -> int:
    """Returns where the reasoning begins in the tokens' text, or -1.

    A short reasoning may also occur inside the tag that opens it, so a match at the start of a token comes
    first.
    """
    text = "".join(names)
    start = 0
    for name in names:
        if text.startswith(reasoning, begin := start + len(name) - len(name.lstrip())):
            return begin
        if text.startswith(reasoning, start):
            return start
        start += len(name)
    return text.find(reasoning)


def without_nulls(node: Any) -> Any:
    """Drops the empty fields of a delta from derender, since the chat route sends only those that are set."""
    if isinstance(node, dict):
        return {name: without_nulls(value) for name, value in node.items() if value not in (None, [])}
    return list(map(without_nulls, node)) if isinstance(node, list) else node


class Grammar(NamedTuple):
    """The grammar of a rendered chat, such as that of its tool calls, and where it begins to constrain.

    A new request starts its grammar over. So an answer can be continued only from a point before the grammar
    began to constrain it. The text before that point is called *free*.
    """

    waits_for_reasoning: bool
    """Whether the grammar applies only after the model's reasoning has ended."""
    triggers: tuple[str, ...] | None
    """Text is free until one of these strings, such as the tag of a tool call. With None, no text is free."""
    excluded: tuple[str, ...] = ()
    """Strings that free text may not hold."""

    @classmethod
    def of(cls, rendered: Json) -> Self | None:
        """Reads the grammar from a reply of `RENDER`, or returns None if the chat has none."""
        if not (outputs := rendered["sampling_params"].get("structured_outputs")):
            return None
        waits = rendered.get("reasoning_ended") is False
        form = msgspec.json.decode(outputs.get("structural_tag") or "{}").get("format") or {}
        if form.get("type") not in ("triggered_tags", "any_text") or form.get("at_least_one"):
            return cls(waits, None)
        return cls(waits, tuple(form.get("triggers") or ()), tuple(form.get("excludes") or ()))

    @property
    def binds_at_once(self) -> bool:
        """Whether the grammar constrains the answer from its first token."""
        return self.triggers is None and not self.waits_for_reasoning

    def leaves_free(self, text: str) -> bool:
        """Whether an answer with this text is certainly still free."""
        if self.triggers is None or text.endswith(BROKEN_CHARACTER):
            return False
        has_trigger = any(trigger in text for trigger in self.triggers)
        return not (has_trigger or unfinished_match(text, self.triggers + self.excluded))

    def free_tokens(self, names: Sequence[str], reasoning: range) -> int:
        """Returns how many of an answer's first tokens are free, given their text and the reasoning."""
        free = reasoning.stop if self.waits_for_reasoning else 0
        if self.triggers is not None:
            text = "".join(names[free:])
            starts = [text.find(trigger) for trigger in self.triggers if trigger in text]
            end = min(starts, default=len(text) - unfinished_match(text, self.triggers + self.excluded))
            free += bisect_right(list(accumulate(map(len, names[free:]))), end)
        # A token with no text is part of a character, and a new grammar would refuse the rest of that
        # character.
        while free and not names[free - 1]:
            free -= 1
        return free
