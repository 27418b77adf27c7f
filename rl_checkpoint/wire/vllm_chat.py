"""vLLM's routes that turn a chat into a request for its token route, and that route's answer into a message.

Derender leaves out several steps of vLLM's own chat route, so `choice_of` makes up for them.
"""

import xxhash

from rl_checkpoint.wire.streams import Json, before_stop

PATH = "/v1/chat/completions"
RENDER = f"{PATH}/render"
DERENDER = f"{PATH}/derender"

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_TEXTS = ("content", "reasoning")


def has_media(chat: Json) -> bool:
    contents = [message.get("content") for message in chat["messages"]]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts)


def lacks_render(status: int, body: bytes) -> bool:
    """Whether an error from `RENDER` says that there is no such route. An unknown model gets 404 too."""
    return status in (403, 405, 501) or (status == 404 and b"model" not in body)


def derender_request(
    chat: Json, model: str | None, prompt: list[int], answer: Json, shown: list[int]
) -> Json:
    """Asks for the message of the tokens `shown`. `answer` is their choice, in the token route's form."""
    choice = answer | {"token_ids": shown or prompt[-1:]}  # Derender refuses an answer without tokens.
    given = {"choices": [choice], "prompt_token_ids": prompt}
    return {"model": model, "chat_request": chat, "prompt_token_ids": prompt, "generate_response": given}


def model_of(reply: Json) -> str:
    model: str = reply["model"]
    return model


def choice_of(
    reply: Json, chat: Json, answer: Json, call_id: str, *, is_empty: bool, keeps_stop: bool
) -> Json:
    """The choice that the chat route would give, from derender's reply. `is_empty`: no token is shown."""
    choice: Json = reply["choices"][0]
    message = choice["message"]
    if is_empty:
        message["content"] = ""
    elif not keeps_stop and (name := next(filter(message.get, _TEXTS), None)):
        message[name] = before_stop(message[name], answer["stop_reason"])
    if tool_calls := message.get("tool_calls"):
        if chat.get("parallel_tool_calls") is False:
            del tool_calls[1:]
        # A replay must give the same ids, since later prompts may hold them.
        for number, call in enumerate(tool_calls):
            call["id"] = f"chatcmpl-tool-{xxhash.xxh3_64_hexdigest(call_id.encode(), number)}"
        if not isinstance(chat.get("tool_choice"), dict):
            choice["finish_reason"] = "tool_calls"
    if choice.get("token_ids") is not None:
        choice["token_ids"] = answer["token_ids"]
    if choice.get("logprobs"):
        _mend_logprobs(choice["logprobs"]["content"], answer["logprobs"]["content"], chat)
    return choice | {"routed_experts": answer["routed_experts"]}


def _mend_logprobs(entries: list[Json], by_id: list[Json], chat: Json) -> None:
    for entry, raw in zip(entries, by_id, strict=True):
        if (width := chat.get("top_logprobs") or 0) >= 0:
            del entry["top_logprobs"][width:]
        if chat.get("return_tokens_as_token_ids"):
            for shown, given in zip(
                [entry, *entry["top_logprobs"]], [raw, *raw["top_logprobs"]], strict=False
            ):
                shown["token"] = f"token_id:{given['token_id']}"
            for shown in entry["top_logprobs"]:
                shown["bytes"] = list(shown["token"].encode())


def streamed(choice: Json, index: int) -> tuple[Json, Json]:
    """A whole choice as the two of a stream: one that gives the role, and one with all the rest."""
    rest = dict(choice)
    message = rest.pop("message")
    delta = {name: message[name] for name in _TEXTS if message.get(name)}
    if message.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(message["tool_calls"])]
    opening = {"index": index, "delta": {"role": message["role"], "content": ""}, "finish_reason": None}
    return opening, rest | {"delta": delta}
