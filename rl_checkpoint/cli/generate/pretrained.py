"""Loads from a folder or the Hugging Face Hub, and turns prompts into token ids. It needs no torch."""

import json
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from rl_checkpoint.cli.generate.chat import render
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.errors import InvalidValueError


def encode(tokenizer: Any, prompt: Prompt, warn: Callable[[str], None]) -> Sequence[int]:
    content = prompt.content
    if isinstance(content, array):
        return content
    text = content if isinstance(content, str) else render(tokenizer, content, prompt.template, warn)
    # A chat template writes its own special tokens, and text that starts with BOS has been through one.
    is_plain = isinstance(content, str) and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    ids = tokenizer.encode(text, add_special_tokens=is_plain, verbose=False)
    if not ids:
        raise InvalidValueError("the model's tokenizer makes no tokens of this prompt")
    return array("I", ids)


def decode(tokenizer: Any, prompt_ids: list[int], token_ids: list[int]) -> str:
    plain = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text_after(plain, prompt_ids, token_ids)


def words_of(tokenizer: Any) -> bytes:
    """The vocabulary and the chat template, for hashing."""
    return json.dumps([tokenizer.get_vocab(), tokenizer.chat_template], sort_keys=True).encode()


def load(auto_class: str, name: str, **options: Any) -> Any:
    """Tries the local cache first, so that a restart needs no network and gets the same revision."""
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
