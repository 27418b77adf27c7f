"""Loads Hugging Face models and tokenizers, and converts between prompts, token ids and text.

transformers and jinja2 are imported on first use, since a run on token ids alone needs neither. Only loading
a model's weights needs torch.
"""

import json
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.chat import Messages
from rl_checkpoint.generate.prompts.rows import Prompt

_STANDARD_KEYS = {"role", "content", "add_generation_prompt", "continue_final_message", "chat_template"}
"""Keys of messages and template options that take effect even if the template's source never names them."""


def load(auto_class: str, name: str, **options: Any) -> Any:
    """Calls `from_pretrained` of a class of transformers, such as "AutoTokenizer", with `options`.

    The local cache is tried first, so that a restart needs no network and gets the same revision. Every
    failure is raised as InvalidValueError.
    """
    import transformers

    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise InvalidValueError(f"cannot load the model {name}: no such folder")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    from_pretrained = getattr(transformers, auto_class).from_pretrained
    options["trust_remote_code"] = False
    try:
        try:
            return from_pretrained(name, local_files_only=True, **options)
        except OSError:
            return from_pretrained(name, **options)
    except Exception as error:  # Each file format's reader has errors of its own.
        raise InvalidValueError(f"cannot load the model {name}: {error}") from None


def vocabulary_bytes(tokenizer: Any) -> bytes:
    """Returns the vocabulary and the chat template, for hashing."""
    return json.dumps([tokenizer.get_vocab(), tokenizer.chat_template], sort_keys=True).encode()


def decode(tokenizer: Any, prompt_ids: list[int], token_ids: list[int]) -> str:
    """Returns the text that a response adds to its prompt."""
    plain = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text_after(plain, prompt_ids, token_ids)


def encode(tokenizer: Any, prompt: Prompt, warn: Callable[[str], None]) -> Sequence[int]:
    """Returns the prompt's token ids. `tokenizer` may be None if the row gave them.

    Raises InvalidValueError if the chat template refuses the messages, or leaves one out.
    """
    content = prompt.content
    if isinstance(content, array):
        return content
    text = content if isinstance(content, str) else _render(tokenizer, content, prompt.template, warn)
    # A chat template writes its own special tokens, and text that starts with BOS has been through one.
    is_plain = isinstance(content, str) and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    ids = tokenizer.encode(text, add_special_tokens=is_plain, verbose=False)
    if not ids:
        raise InvalidValueError("the model's tokenizer makes no tokens of this prompt")
    return array("I", ids)


def _render(
    tokenizer: Any, messages: Messages, options: Mapping[str, Any], warn: Callable[[str], None]
) -> str:
    """Applies the chat template. Raises if it drops a message, and warns if it ignores a key."""
    if not tokenizer.chat_template:
        raise InvalidValueError("the model has no chat template, so give it plain text or token ids")
    text = _apply_template(tokenizer, messages, options)
    # To find a dropped message, add a unique mark to each and render again. Looking for the message's own
    # text would not do: templates trim it, and another message may have the same text.
    marks = {at: f"rlcheckpoint{at}mark" for at, message in enumerate(messages) if message.get("content")}
    marked = [
        message | {"content": message["content"] + marks[at]} if at in marks else message
        for at, message in enumerate(messages)
    ]
    marked_text = _apply_template(tokenizer, marked, options)
    for at, mark in marks.items():
        if mark not in marked_text:
            role = messages[at]["role"]
            raise InvalidValueError(
                f"the model's chat template leaves out message {at + 1}, of role {role!r}"
            )
    source = str(options.get("chat_template") or tokenizer.chat_template)
    given = {key for message in messages for key in message if message[key]} | options.keys()
    for key in sorted(given - _STANDARD_KEYS):
        if not re.search(rf"\b{re.escape(key)}\b", source):
            warn(f"the model's chat template has no use for {key!r}, so the model does not see it")
    return text


def _apply_template(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    from jinja2 import TemplateError

    messages = [message if "content" in message else message | {"content": ""} for message in messages]
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise InvalidValueError(f"the model's chat template refuses these messages: {error}") from None
