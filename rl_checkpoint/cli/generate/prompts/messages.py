"""Brings chat messages into the form that a chat template takes, as a chat server does."""

from typing import Any

from rl_checkpoint.cli.generate.prompts.prompt import Messages
from rl_checkpoint.cli.generate.prompts.values import nested, present, show
from rl_checkpoint.errors import InvalidValueError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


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
    speaker, value = str(turn.pop("from")), turn.pop("value", None)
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
    function = call
    if "function" in call:
        function = call["function"] = present(nested("a tool call's function", call["function"], dict))
    function["arguments"] = nested("a tool call's arguments", function.get("arguments") or {}, dict)
    return call
