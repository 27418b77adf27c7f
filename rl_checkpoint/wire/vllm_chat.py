"""vLLM's chat route, and the routes that turn a chat into token ids and an answer's ids into a message."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import xxhash

from rl_checkpoint.wire import vllm
from rl_checkpoint.wire.streams import BROKEN_CHARACTER, Json, Piece

PATH = "/v1/chat/completions"
RENDER = f"{PATH}/render"
DERENDER = f"{PATH}/derender"

NO_TEXT = 2**31 - 1
"""An id outside any vocabulary, which vLLM decodes to nothing. Derender refuses an answer without tokens."""
_NOWHERE = "\0a stop string that no answer holds\0"
_TOOL_CALL = "chatcmpl-tool-"


class Chat(vllm.Tokens):
    """The chat route itself. A piece has the token route's lists, the deltas, and the reasoning's length."""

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
        if piece.fields and piece.fields.get("finish_reason") == "tool_calls":
            piece.fields["finish_reason"] = "stop"
        return piece


def deltas_of(piece: Piece) -> list[Json] | None:
    """None for tokens that came from the token route."""
    return piece.rows[2] if len(piece.rows) > 2 else None if piece.ids or piece.ends else []


def reasoning_tokens_of(piece: Piece) -> int:
    """The server's running count at the end of a piece from the chat route."""
    return int(piece.rows[3][-1]) if len(piece.rows) > 3 and piece.rows[3] else 0


def lacks_render(status: int, body: bytes) -> bool:
    """Whether an error from `RENDER` says that there is no such route. An unknown model gets 404 too."""
    return status in (403, 405, 501) or (status == 404 and b"model" not in body)


def derender_request(chat: Json, prompt: Any, ids: list[int], logprobs: list[Json] | None = None) -> Json:
    """Asks for the message of these tokens, and for the names of those in `logprobs`.

    The ending keeps a release that would trim a stop string or an end token from doing so again.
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
    return _about(chat, prompt) | {"generate_response": given}


def chunk_request(chat: Json, prompt: Any, ids: list[int], state: Json | None, *, is_last: bool) -> Json:
    """Asks for the delta of further tokens. `state` is from the reply for the tokens before them."""
    choice = {"index": 0, "token_ids": ids, "finish_reason": "length" if is_last else None}
    return _about(chat, prompt) | {
        "stream": True,
        "generate_chunk": {"choices": [choice]},
        "stream_state": state,
    }


def _about(chat: Json, prompt: Any) -> Json:
    """The caller has left out the tokens that are skipped. An adapter may be gone, so none is named."""
    plain = chat | {
        "model": None,
        "stop": None,
        "return_tokens_as_token_ids": False,
        "skip_special_tokens": False,
    }
    return {"chat_request": plain, "prompt_token_ids": prompt}


def name_tool_calls(tool_calls: list[Json], call_id: str) -> None:
    """Replaces random ids. A replay must give the same, since later prompts may hold them."""
    for number, call in enumerate(tool_calls):
        if (given := call.get("id")) and (given.startswith(_TOOL_CALL) or given.isalnum()) and len(given) > 9:
            call["id"] = _TOOL_CALL + xxhash.xxh3_64_hexdigest(call_id.encode(), call.get("index", number))


def finish_reason(reason: str | None, chat: Json, *, has_tool_calls: bool) -> str | None:
    """That of a stream. Releases since 0.36 give the same in a whole reply."""
    is_named = isinstance(chat.get("tool_choice"), dict)
    return "tool_calls" if has_tool_calls and reason == "stop" and not is_named else reason


def whole_finish_reason(reason: str | None, chat: Json, derendered: Json) -> str | None:
    has_tool_calls = bool(derendered["message"].get("tool_calls"))
    if derendered["finish_reason"] == "tool_calls" or isinstance(chat.get("tool_choice"), dict):
        return finish_reason(reason, chat, has_tool_calls=has_tool_calls)
    # Older releases, whose derender never gives that reason, give it even for a call that the limit has cut.
    is_required = chat.get("tool_choice") == "required"
    return "tool_calls" if (reason == "stop" if is_required else has_tool_calls) else reason


def as_the_chat_asks(entry: Json, by_id: Json, chat: Json) -> Json:
    """A token's log-probs as the chat route gives them. `entry` is what derender has made of `by_id`."""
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
    """The tokens of the reasoning, given each token's text. A parser may strip white space off it."""
    names = [name.replace(BROKEN_CHARACTER, "") for name in names]
    reasoning = (reasoning or "").replace(BROKEN_CHARACTER, "")
    ends = list(accumulate(map(len, names)))
    if not reasoning or (start := _start_of(reasoning, names)) < 0:
        return range(0)
    first, last = bisect_right(ends, start), bisect_left(ends, start + len(reasoning)) + 1
    while first and not names[first - 1].strip():
        first -= 1
    while last < len(names) and not names[last].strip():
        last += 1
    return range(first, last)


def _start_of(reasoning: str, names: Sequence[str]) -> int:
    """A short reasoning may occur inside the tag that opens it too, so it must begin with a token."""
    text, start = "".join(names), 0
    for name in names:
        if text.startswith(reasoning, begin := start + len(name) - len(name.lstrip())):
            return begin
        if text.startswith(reasoning, start):
            return start
        start += len(name)
    return text.find(reasoning)


def without_nulls(node: Any) -> Any:
    """A delta from derender, in the form of the chat route's, which has only the fields that were set."""
    if isinstance(node, dict):
        return {name: without_nulls(value) for name, value in node.items() if value not in (None, [])}
    return list(map(without_nulls, node)) if isinstance(node, list) else node
