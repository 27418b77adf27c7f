"""Reads chat messages and the requests of an OpenAI batch file, as a chat server would."""

from typing import Any

from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.values import nested, present, show

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_SAMPLING = {*Sampling().to_dict(), "min_p", "logit_bias"}
_FIXED_FIELDS = {"n": 1, "tool_choice": "auto", "parallel_tool_calls": True, "stream": False, "echo": False}
"""Fields that are accepted only with the value that means nothing special."""


def checked_messages(messages: list[Any]) -> Messages:
    if isinstance(messages[0], str) and not messages[0].startswith("{"):
        raise InvalidValueError(f"a list must hold messages with a role, or token ids, not {show(messages)}")
    return [_message(nested("each message", message, dict)) for message in messages]


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = present(given)
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise InvalidValueError(f"each message must be an object with a role, not {show(given)}")
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_tool_call, nested("tool_calls", message["tool_calls"], list)))
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        message["content"] = "\n".join(map(_text_of, content))
    elif not isinstance(content, str):
        raise InvalidValueError(f"the content of each message must be text: {show(given)}")
    return message


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = str(turn.pop("from"))
    value = turn.pop("value", None)
    if speaker == "function_call":
        calls = nested("a function_call", value, list if str(value).lstrip().startswith("[") else dict)
        functions = calls if isinstance(calls, list) else [calls]
        tool_calls = [{"type": "function", "function": function} for function in functions]
        return turn | {"role": "assistant", "tool_calls": tool_calls}
    return turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        part = part.get("text")
    if not isinstance(part, str):
        raise InvalidValueError(f"a message has a part that is not text: {show(part)}")
    return part


def _tool_call(given: Any) -> dict[str, Any]:
    """OpenAI's API holds the arguments as JSON text, and templates expect an object."""
    call = present(nested("each tool call", given, dict))
    if "function" in call:
        call["function"] = present(nested("a tool call's function", call["function"], dict))
    function = call.get("function", call)
    function["arguments"] = nested("a tool call's arguments", function.get("arguments") or {}, dict)
    return call


def batch_request(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Turns a request of a batch file into a plain row, and the sampling settings that it asks for."""
    row = dict(request)
    row.pop("method", None)
    if not str(url := row.pop("url", "/completions")).endswith("/completions"):
        raise InvalidValueError(f"a request must be for /v1/chat/completions or /v1/completions, not {url}")
    body = present(nested("body", row.pop("body"), dict))
    for name, plain in _FIXED_FIELDS.items():
        if (value := body.pop(name, plain)) != plain:
            hint = "; --samples sets the number of samples" if name == "n" else ""
            raise InvalidValueError(f"body.{name} can only be {show(plain)}, not {show(value)}{hint}")
    limits = [body.pop(name) for name in ("max_completion_tokens", "max_tokens") if name in body]
    if limits:
        body["max_new_tokens"] = limits[0]
    sampling = {name: body.pop(name) for name in _SAMPLING & body.keys()}
    if grammar := _grammar(nested("response_format", body.pop("response_format", {}), dict)):
        sampling["structured_outputs"] = grammar
    return row | body | {"id": row["custom_id"]}, sampling


def _grammar(form: dict[str, Any]) -> dict[str, Any] | None:
    match form:
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json": schema}
    if form.get("type", "text") != "text":
        raise InvalidValueError(f"cannot follow the response_format {show(form)}")
    return None
