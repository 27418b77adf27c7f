"""Reads chat messages, and rows that are whole requests to an OpenAI API, as a chat server would."""

import re
import unicodedata
from typing import Any

from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.values import children, nested, present, show, value_at

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_SAMPLING = {*Sampling().to_dict(), "min_p", "logit_bias"}
_FIXED_FIELDS = {"n": 1, "tool_choice": "auto", "parallel_tool_calls": True, "stream": False, "echo": False}
"""Fields that are accepted only with the value that means nothing special."""
_TEMPLATE_START = re.compile(r"\s*+(<s> ?|<bos>)?(<[|\uff5c]\S+?>|\[(INST|gMASK|\|\w+\|)]|<start_of_turn>)")
"""A BOS token or the token that opens a turn: ChatML, Llama, Mistral, Gemma, DeepSeek, GLM and others."""
_TEMPLATE_END = re.compile(
    r"([>|\uff5c]assistant([|\uff5c]>|<\|\w+\|>)?|<start_of_turn>model|\[/INST]|\bassistant:|### Response:)"
    r"\s*(.*\s*<think>\s*)?\Z",
    re.IGNORECASE,
)
"""An assistant's turn that has just been opened, by a token or in words, as in Alpaca's or R1's template."""


def checked_messages(messages: list[Any]) -> Messages:
    """Returns messages of OpenAI's or ShareGPT's form as chat templates take them. Raises for a bad one."""
    if isinstance(messages[0], str) and not messages[0].startswith("{"):
        hint = "--prompt-key KEY.0 takes the first of a list of texts"
        raise InvalidValueError(f"expected messages with a role, or token ids, not {show(messages)}; {hint}")
    return [_message(nested("each message", message, dict)) for message in messages]


def refuse_misreadings(messages: Messages, key: str, *, allows_templated: bool) -> None:
    """Raises for messages that a chat template would render, with no error, as a prompt that nobody meant."""
    for number, message in enumerate(messages):
        role = unicodedata.normalize("NFKC", message["role"]).casefold().strip(" .")
        if role != message["role"] and role in ("system", "user", "assistant", "tool"):
            raise InvalidValueError(f"the role {message['role']!r} must be written {role!r}")
        text = message.get("content", "") if role == "user" and not allows_templated else ""
        if _TEMPLATE_START.match(text) or _TEMPLATE_END.search(text[-200:]):
            raise InvalidValueError(
                "a user's message is already a templated prompt. To send it as it is, leave out --chat or "
                f"name its text: --prompt-key {key}.{number}.content. --template-again templates it twice"
            )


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
    """Parses the call's arguments: OpenAI's API holds them as JSON text, and templates expect an object."""
    call = present(nested("each tool call", given, dict))
    if "function" in call:
        call["function"] = present(nested("a tool call's function", call["function"], dict))
    function = call.get("function", call)
    function["arguments"] = nested("a tool call's arguments", function.get("arguments") or {}, dict)
    return call


def pop_sampling(body: dict[str, Any]) -> dict[str, Any]:
    """Takes the sampling settings out of a completion or chat request, which leaves a plain row's keys."""
    for name, plain in _FIXED_FIELDS.items():
        if (value := body.pop(name, plain)) not in (plain, str(plain).lower()):
            hint = "; --samples sets the number of samples" if name == "n" else ""
            raise InvalidValueError(f"a request's {name} can only be {show(plain)}, not {show(value)}{hint}")
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if name in body:
            body["max_new_tokens"] = body.pop(name)
    sampling = {name: body.pop(name) for name in _SAMPLING & body.keys()}
    match form := nested("response_format", body.pop("response_format", {}), dict):
        case {"type": "json_object"}:
            sampling["structured_outputs"] = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            sampling["structured_outputs"] = {"json": schema}
        case {"type": kind} if kind != "text":
            raise InvalidValueError(f"cannot follow the response_format {show(form)}")
    return sampling


def as_chat_request(body: dict[str, Any]) -> dict[str, Any]:
    """Turns a request to the Responses API, which is what NeMo Gym's rows hold, into one to the Chat API."""
    items = body.pop("input", [])
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: Messages = []
    if instructions := body.pop("instructions", None):
        messages.append({"role": "system", "content": instructions})
    for item in nested("input", items, list):
        match item:
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                messages[-1].setdefault("tool_calls", []).append(call)
            case _:
                raise InvalidValueError(f"input must hold messages, function calls and outputs: {show(item)}")
    body.pop("parallel_tool_calls", None)  # This only limits the calls that a server parses out of an answer.
    body["tools"] = [_chat_tool(tool) for tool in nested("tools", body.pop("tools", []), list)]
    body["response_format"] = value_at(body.pop("text", None), "format")
    body["reasoning_effort"] = value_at(body.pop("reasoning", None), "effort")
    return present(body | {"messages": messages})


def _chat_tool(tool: Any) -> dict[str, Any]:
    if value_at(tool, "type") != "function":
        raise InvalidValueError(f"only a function can be a tool, not {show(tool)}")
    flat = {key: value for key, value in children(tool).items() if key not in ("type", "strict")}
    return {"type": "function", "function": flat.get("function", flat)}
