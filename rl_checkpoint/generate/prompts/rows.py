"""Finds the prompt in a row, and keeps count of whatever in the rows goes unused."""

import itertools
import json
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.chat import Messages, batch_request, checked_messages
from rl_checkpoint.generate.prompts.values import nested, present, show, whole

CONTENT_KEYS = ("prompt", "messages", "prompt_ids", "conversations")
_TEMPLATE_KEYS = ("tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message")
SETTING_KEYS = ("max_new_tokens", "system", "chat_template_kwargs", *_TEMPLATE_KEYS)
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_MOST_KEYS = 100


@dataclass(frozen=True, slots=True)
class Prompt:
    """What one row of the file asks for."""

    where: str
    """The row's file and line, for error messages."""
    id: str | int
    content: "str | Messages | array[int]"
    """Plain text, chat messages or token ids."""
    max_new_tokens: int | None = None
    template: dict[str, Any] = field(default_factory=dict)
    """What the chat template gets beside the messages, such as `tools`."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Sampling` that the row sets for itself."""
    carried: dict[str, Any] = field(default_factory=dict)
    """Fields to copy into the output. They are no part of `digest`."""

    def digest(self) -> str:
        """A hash of what the row means, which the file's format does not affect. Stores hold it."""
        content = self.content.tolist() if isinstance(self.content, array) else self.content
        meaning: list[Any] = [self.id, content, self.max_new_tokens]
        if self.template or self.sampling:
            meaning += [self.template, self.sampling]
        return xxhash.xxh3_64_hexdigest(json.dumps(meaning, sort_keys=True).encode())

    def call_ids(self, samples: int) -> list[str]:
        return [f"{self.id}/{number}" for number in range(samples)]


@dataclass(frozen=True)
class ReadOptions:
    """What the flags say about reading a prompts file."""

    prompt_keys: Sequence[str] = ()
    id_key: str | None = None
    carry: Mapping[str, str] = field(default_factory=dict)
    """For each name in the output, the key that it is copied from."""
    chat: bool = False
    quotes: bool = True
    """Whether double quotes may enclose a CSV cell."""
    final_message: str | None = None
    """What becomes of an assistant's message at the end: "continue", "drop", or None to answer it."""
    encoding: str | None = None


class RowReader:
    """Turns the rows of one file into prompts."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._ignored: dict[str, None] = {}
        self._never_carried = set(options.carry.values())
        self._never_joined = set(options.prompt_keys[1:])
        self._has_messages_as_text = False
        self._answered: str | None = None
        self._row: dict[str, Any] = {}
        self._given: dict[str, Any] = {}
        self._used: set[str] = set()

    def prompt(self, row: Any, where: str, index: int) -> Prompt:
        if not isinstance(row, dict):
            raise InvalidValueError(f'expected an object such as {{"prompt": "..."}}, not {show(row)}')
        self._never_carried -= {key for key in self._never_carried if key in row}
        self._never_joined -= row.keys()
        self._given = row
        self._row = present(row)
        self._used = set()
        sampling: dict[str, Any] = {}
        if not self._options.prompt_keys and {"custom_id", "body"} <= self._row.keys():
            self._row, sampling = batch_request(self._row)
            self._used.add("custom_id")
        content = self._content()
        template: dict[str, Any] = {}
        if isinstance(content, list):
            template = self._template()
            content = self._conversation(content, template, where)
        prompt = Prompt(where, self._id(index), content, self._limit(), template, sampling, self._carried())
        if len(self._ignored) < _MOST_KEYS:
            self._ignored |= dict.fromkeys(key for key in self._row if key not in self._used)
        _check_text([prompt.id, None if isinstance(content, array) else content, template, sampling])
        return prompt

    def warnings(self, path: object) -> list[str]:
        """What the user should know once every row is read. Raises if no row had a key that a flag names."""
        if self._never_carried:
            raise InvalidValueError(f"no row of {path} has the key {min(self._never_carried)!r} of --carry")
        if self._never_joined:
            raise InvalidValueError(
                f"no row of {path} has the key {min(self._never_joined)!r} of --prompt-key"
            )
        found = []
        if self._has_messages_as_text:
            found.append(
                f"a prompt in {path} looks like a list of messages, but is text and is sent as it is"
            )
        if self._ignored:
            found.append(f"ignoring these keys in {path}: {', '.join(sorted(self._ignored))}")
        if self._answered:
            found.append(
                f"the last message at {self._answered} is the assistant's, so the model writes another after "
                "it. --continue-final-message continues it, and --drop-final-message generates in its place"
            )
        return found

    def _take(self, key: str) -> Any:
        """The value, or None. A key with dots may lead into nested objects."""
        self._used.add(key)
        if key in self._row or "." not in key:
            return self._row.get(key)
        value: Any = self._given
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def _content(self) -> "str | Messages | array[int]":
        keys = self._options.prompt_keys or [self._usual_key()]
        values = [self._take(key) for key in keys]
        key = keys[0]
        value = values[0]
        if value is None:
            raise InvalidValueError(self._why_missing(key))
        if len(keys) > 1:
            if not all(isinstance(part, str | None) for part in values):
                raise InvalidValueError(f"only text can be joined, and {', '.join(keys)} hold {show(values)}")
            self._never_joined -= {key for key, part in zip(keys, values, strict=True) if part}
            value = "\n\n".join(filter(None, values))
        if value in ("", []):
            raise InvalidValueError(f"{key} is empty")
        if isinstance(value, str) and key not in CONTENT_KEYS[1:]:
            self._has_messages_as_text |= bool(MESSAGES_AS_TEXT.match(value))
            return [{"role": "user", "content": value}] if self._options.chat else value
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            # `datasets` turns a sequence of objects into an object of lists.
            value = [dict(zip(value, turn, strict=True)) for turn in itertools.zip_longest(*value.values())]
        if not isinstance(value, str | list):
            raise InvalidValueError(f"{key} must be a string or a list, not {show(value)}")
        if not (items := nested(key, value, list)):
            raise InvalidValueError(f"{key} is empty")
        if key == "prompt_ids" or isinstance(items[0], int):
            return array("I", (whole(token, 0, 2**32, f"{key} must hold token ids") for token in items))
        return checked_messages(items)

    def _usual_key(self) -> str:
        given = [key for key in CONTENT_KEYS if key in self._row]
        if len(given) > 1 and given[-1] == "conversations":
            given.pop()
        if not given and (empty := [key for key in CONTENT_KEYS if key in self._given]):
            raise InvalidValueError(self._why_missing(empty[0]))
        if len(given) != 1:
            raise InvalidValueError(
                f"needs exactly one of {', '.join(CONTENT_KEYS)}, or --prompt-key to choose a key; "
                f"it has {self._keys()}"
            )
        return given[0]

    def _why_missing(self, key: str) -> str:
        return f"{key} is empty" if key in self._given else f"has no {key!r}; its keys are {self._keys()}"

    def _keys(self) -> str:
        return show(list(self._row), 400)

    def _id(self, index: int) -> str | int:
        key = self._options.id_key
        name = self._take(key or "id")
        if name is None and key:
            raise InvalidValueError(f"{self._why_missing(key)} (--id-key names it)")
        if name is None or (isinstance(name, str) and name):
            return index if name is None else name
        return whole(
            name, -(2**63), 2**64, f"{key or 'id'} must be a string that is not empty, or an integer"
        )

    def _limit(self) -> int | None:
        limit = self._take("max_new_tokens")
        rule = "max_new_tokens must be an integer of at least 1"
        return None if limit is None else whole(limit, 1, 2**32, rule)

    def _template(self) -> dict[str, Any]:
        options = dict(nested("chat_template_kwargs", self._take("chat_template_kwargs") or {}, dict))
        options |= present({key: self._take(key) for key in _TEMPLATE_KEYS})
        for key in ("tools", "documents"):
            if items := nested(key, options.pop(key, None) or [], list):
                options[key] = [
                    nested(key, item, dict) if str(item).startswith("{") else item for item in items
                ]
        return options

    def _conversation(self, messages: Messages, template: dict[str, Any], where: str) -> Messages:
        if messages[0]["role"] != "system" and (system := self._take("system")):
            messages = [*checked_messages([{"role": "system", "content": system}]), *messages]
        if messages[-1]["role"] != "assistant" or template.get("continue_final_message"):
            return messages
        if self._options.final_message == "continue":
            template["continue_final_message"] = True
        elif self._options.final_message == "drop":
            if not (messages := messages[:-1]):
                raise InvalidValueError("--drop-final-message leaves no message")
        else:
            self._answered = self._answered or where
        return messages

    def _carried(self) -> dict[str, Any]:
        carried = {name: self._take(key) for name, key in self._options.carry.items()}
        self._never_carried -= {self._options.carry[name] for name in present(carried)}
        if not carried:
            return carried
        # The output is JSON, so a date or an infinity becomes its text, and NaN becomes null.
        text = json.dumps(carried, default=_as_text)
        return dict(json.loads(text, parse_constant=lambda name: None if name == "NaN" else name))


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        raise InvalidValueError("--carry cannot copy bytes into the output, which is JSON")
    return str(value)


def _check_text(values: list[Any]) -> None:
    try:
        json.dumps(values, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidValueError("holds a \\u escape that is only half of a character") from None
    except TypeError as error:
        raise InvalidValueError(f"holds a value that a prompt cannot: {error}") from None
