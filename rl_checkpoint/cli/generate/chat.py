"""Puts messages through a model's chat template, and notices what the template leaves out."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import TemplateError

from rl_checkpoint.cli.generate.prompts.prompt import Messages
from rl_checkpoint.errors import InvalidValueError

_NOT_THE_TEMPLATES = {"role", "content", "add_generation_prompt", "continue_final_message", "chat_template"}


def render(
    tokenizer: Any, messages: Messages, options: Mapping[str, Any], warn: Callable[[str], None]
) -> str:
    if not tokenizer.chat_template:
        raise InvalidValueError("the model has no chat template, so give it plain text or token ids")
    text = _apply(tokenizer, messages, options)
    # Looking for a message's own text would not do: templates trim it, and it may stand elsewhere too.
    marks = {at: f"rlcheckpoint{at}mark" for at, message in enumerate(messages) if message.get("content")}
    marked = [
        message | {"content": message["content"] + marks[at]} if at in marks else message
        for at, message in enumerate(messages)
    ]
    shown = _apply(tokenizer, marked, options)
    for at, mark in marks.items():
        if mark not in shown:
            role = messages[at]["role"]
            raise InvalidValueError(
                f"the model's chat template leaves out message {at + 1}, of role {role!r}"
            )
    source = str(options.get("chat_template") or tokenizer.chat_template)
    given = {key for message in messages for key in message if message[key]} | options.keys()
    for key in sorted(given - _NOT_THE_TEMPLATES):
        if not re.search(rf"\b{re.escape(key)}\b", source):
            warn(f"the model's chat template has no use for {key!r}, so the model does not see it")
    return text


def _apply(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    whole = [message if "content" in message else message | {"content": ""} for message in messages]
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return str(tokenizer.apply_chat_template(whole, tokenize=False, **options))
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise InvalidValueError(f"the model's chat template refuses these messages: {error}") from None
