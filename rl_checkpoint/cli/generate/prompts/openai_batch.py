"""Turns a request in an OpenAI batch file into a plain row, and the sampling settings that it asks for."""

from typing import Any

from rl_checkpoint.cli.generate.prompts.values import nested, present, show
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError

_SAMPLING = {*Sampling().to_dict(), "min_p", "logit_bias"}
_ONLY = {"n": 1, "tool_choice": "auto", "parallel_tool_calls": True, "stream": False, "echo": False}
"""Fields that are accepted only with the value that means nothing special."""


def is_request(row: dict[str, Any]) -> bool:
    return "custom_id" in row and "body" in row


def unpacked(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    row = dict(request)
    row.pop("method", None)
    if not str(url := row.pop("url", "/completions")).endswith("/completions"):
        raise InvalidValueError(f"a request must be for /v1/chat/completions or /v1/completions, not {url}")
    body = present(nested("body", row.pop("body"), dict))
    for name, plain in _ONLY.items():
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
