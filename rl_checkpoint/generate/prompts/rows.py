"""Turns the rows of a prompts file, whatever its format, into the prompts of a `generate` run."""

import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts import chat
from rl_checkpoint.generate.prompts.values import children, nested, numbers_in, present, show, value_at, whole

CONTENT_KEYS = ("prompt", "messages", "prompt_ids", "conversations")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_TEMPLATE_KEYS = ("tools", "documents", "reasoning_effort", *_SWITCHES)
SETTING_KEYS = ("max_new_tokens", "system", "chat_template_kwargs", *_TEMPLATE_KEYS)
_GYM_KEY = "responses_create_params"
"""Where a row of NeMo Gym holds its request."""
_GYM_PROMPT_KEYS = {_GYM_KEY, f"{_GYM_KEY}.input"}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*(["'])(role|content|from|value)\1\s*:.*]\s*\Z""", re.DOTALL)
_MOST_KEYS_NAMED = 100


@dataclass(frozen=True, slots=True)
class Prompt:
    """What one row of the file asks for."""

    where: str
    """The row's file and line, for error messages."""
    id: str | int
    content: "str | chat.Messages | array[int]"
    """Plain text, chat messages or token ids."""
    max_new_tokens: int | None = None
    template: dict[str, Any] = field(default_factory=dict)
    """What the chat template gets beside the messages, such as `tools`."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Sampling` that the row sets for itself."""
    carried: dict[str, Any] = field(default_factory=dict)
    """Fields to copy into the output. They are no part of `digest`."""

    def digest(self) -> str:
        """Returns a hash of what the row means. Stores hold it, so it must never change for a prompt."""
        content = self.content.tolist() if isinstance(self.content, array) else self.content
        meaning: list[Any] = [self.id, content, self.max_new_tokens]
        if self.template or self.sampling:
            meaning += [self.template, self.sampling]
        return xxhash.xxh3_64_hexdigest(json.dumps(meaning, sort_keys=True).encode())

    def call_ids(self, samples: int) -> list[str]:
        """Returns the id of the call that generates each of the prompt's samples."""
        return [f"{self.id}/{number}" for number in range(samples)]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the flags of `generate` say about reading a prompts file."""

    prompt_keys: Sequence[str] = ()
    id_key: str | None = None
    rows_key: str | None = None
    carry: Mapping[str, str] = field(default_factory=dict)
    """For each name in the output, the key that it is copied from."""
    chat: bool = False
    template_again: bool = False
    final_message: str | None = None
    """What becomes of an assistant's message at the end: "continue", "drop", or None to answer it."""
    header: bool = True
    quotes: bool = True
    encoding: str | None = None
    older_rules: bool = False
    """True for a store that an earlier release began. Its rows must keep the meaning that they had then."""


class RowReader:
    """Turns the rows of one file into prompts, and keeps track of the keys that go unused."""

    def __init__(self, options: ReadOptions, warn: Callable[[str], None], *, is_csv: bool) -> None:
        self._options = options
        self._warn = warn
        self._parses_text = is_csv or not options.older_rules
        """Whether text may stand for messages, or for true and false."""
        self._ignored: set[str] = set()
        self._never_found = dict.fromkeys(options.prompt_keys[1:], "--prompt-key")
        self._never_found |= dict.fromkeys(options.carry.values(), "--carry")
        self._has_warned_of_answer = False
        # The rest describes the row that is being read.
        self._row: dict[str, Any] = {}
        self._prompt_key = ""
        self._used: set[str] = set()

    def prompt(self, row: Any, where: str, index: int) -> Prompt:
        """Returns the row's prompt, whose id is `index` unless the row has one. Raises for a bad row."""
        if not isinstance(row, dict):
            raise InvalidValueError(f'expected an object such as {{"prompt": "..."}}, not {show(row)}')
        self._row = dict.fromkeys(row) | present(row)  # NaN becomes None.
        self._used = set()
        keys, sampling = self._unpack_request()
        self._prompt_key = keys[0]
        content = self._content(keys)
        template: dict[str, Any] = {}
        if isinstance(content, list):
            try:
                chat.refuse_misreadings(content, keys[0], allows_templated=self._options.template_again)
            except InvalidValueError as error:
                if not self._options.older_rules:
                    raise
                self._warn(f"this run goes on as it began, but a new --store would be refused: {error}")
            template = self._template()
            content = self._conversation(content, template, where)
        limit = self._number("max_new_tokens", self._setting("max_new_tokens"), int)
        if limit is not None:
            limit = whole(limit, 1, 2**32, "max_new_tokens must be an integer of at least 1")
        prompt = Prompt(where, self._id(index), content, limit, template, sampling, self._carried(row))
        if len(self._ignored) < _MOST_KEYS_NAMED:
            self._ignored.update(self._unused(self._row, ""))
        try:
            texts = [prompt.id, None if isinstance(content, array) else content, template, sampling]
            json.dumps(texts, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InvalidValueError("holds a \\u escape that is only half of a character") from None
        except TypeError as error:
            raise InvalidValueError(f"holds a value that a prompt cannot: {error}") from None
        return prompt

    def finish(self, path: object) -> None:
        """Warns of the keys that went unused. Raises if no row had a key that a flag names."""
        for key, flag in self._never_found.items():
            raise InvalidValueError(f"no row of {path} has the key {key!r} of {flag}")
        if self._ignored:
            names = sorted(self._ignored)[:_MOST_KEYS_NAMED]
            self._warn(f"ignoring these keys in {path}: {', '.join(names)}")

    def _take(self, key: str) -> Any:
        """Returns the value at a key or path, or None, and notes that it is used."""
        self._used.add(key)
        if (value := value_at(self._row, key)) is not None or key in self._row:
            self._never_found.pop(key, None)
        return value

    def _setting(self, key: str) -> Any:
        """Returns a setting such as `tools`, which may stand beside a nested prompt or at the row's top."""
        parent = self._prompt_key.rpartition(".")[0]
        beside = self._take(f"{parent}.{key}") if parent and not self._options.older_rules else None
        return self._take(key) if beside is None else beside

    def _unused(self, value: Any, prefix: str) -> Iterator[str]:
        """Yields the path of each value that nothing took, such as `turns.1` if only `turns.0` was."""
        for key, item in present(children(value)).items():
            if (path := prefix + key) not in self._used:
                is_partly_used = any(used.startswith(f"{path}.") for used in self._used)
                yield from self._unused(item, f"{path}.") if is_partly_used else [path]

    def _unpack_request(self) -> tuple[Sequence[str], dict[str, Any]]:
        """Lifts an API request's fields into the row. Returns the prompt's keys, and sampling settings."""
        row = self._row
        keys = self._options.prompt_keys
        if not keys and {"custom_id", "body"} <= present(row).keys():
            if not str(url := self._take("url") or "/completions").endswith("/completions"):
                raise InvalidValueError(f"a request must be for /v1/completions or a chat, not {url}")
            self._used |= {"method", "body"}
            body = present(nested("body", row["body"], dict)) | {"id": self._take("custom_id")}
        elif row.get(_GYM_KEY) and {*keys} <= _GYM_PROMPT_KEYS and not self._options.older_rules:
            body = chat.as_chat_request(present(nested(_GYM_KEY, self._take(_GYM_KEY), dict)))
            keys = ["messages"]
        else:
            return keys or [self._usual_key()], {}
        sampling = chat.pop_sampling(body)
        row |= body
        for name, value in sampling.items():
            sampling[name] = self._number(name, value, type(getattr(Sampling, name)))
        return keys or [self._usual_key()], present(sampling)

    def _number(self, name: str, value: Any, kind: type) -> Any:
        """Reads text as a number if `kind` is int or float. Leaves all else for the caller to check."""
        if not isinstance(value, str) or kind not in (int, float):
            return int(value) if kind is int and type(value) is float and value % 1 == 0 else value
        if value.strip().lower() in ("", "nan", "null"):
            return None
        numbers = [number for number in numbers_in(value) if isinstance(number, int | kind)]
        if len(numbers) > 1 and not self._options.older_rules:
            raise InvalidValueError(f"{name} {value} is ambiguous: write {min(numbers)} or {max(numbers)}")
        return numbers[0] if numbers else value

    def _content(self, keys: Sequence[str]) -> "str | chat.Messages | array[int]":
        key = keys[0]
        value, *others = map(self._take, keys)
        if value is None:
            cause = f"{key} is empty" if key in self._row else f"has no {key!r}; {self._hint()}"
            raise InvalidValueError(cause)
        if others:
            if not all(isinstance(part, str | None) for part in (value, *others)):
                raise InvalidValueError(f"only text can be joined, and {', '.join(keys)} are not all text")
            value = "\n\n".join(filter(None, (value, *others)))
        if isinstance(value, str) and self._parses_text and (found := _MESSAGES_AS_TEXT.match(value)):
            if found[1] == "'":
                raise InvalidValueError("the messages are in Python's notation: write them with json.dumps")
            with suppress(InvalidValueError):  # Text that only begins like messages is text.
                value = nested(key, value, list)
        if isinstance(value, str) and value and key not in CONTENT_KEYS[1:]:
            return [{"role": "user", "content": value}] if self._options.chat else value
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            # `datasets` turns a sequence of objects into an object of lists.
            value = [dict(zip(value, turn, strict=True)) for turn in itertools.zip_longest(*value.values())]
        if not isinstance(value, str | list):
            raise InvalidValueError(f"{key} must be a string or a list, not {show(value)}")
        if not (items := nested(key, value or [], list)):
            raise InvalidValueError(f"{key} is empty")
        if key == "prompt_ids" or isinstance(items[0], int):
            tokens = (self._number(key, token, int) if isinstance(token, str) else token for token in items)
            return array("I", (whole(token, 0, 2**32, f"{key} must hold token ids") for token in tokens))
        return chat.checked_messages(items)

    def _usual_key(self) -> str:
        given = [key for key in CONTENT_KEYS if self._row.get(key) is not None]
        if len(given) > 1 and given[-1] == "conversations":
            given.pop()  # Some data sets hold the same chat in both forms.
        given = given or [key for key in CONTENT_KEYS if key in self._row][:1]
        if len(given) != 1:
            raise InvalidValueError(f"needs exactly one of {', '.join(CONTENT_KEYS)}; {self._hint()}")
        return given[0]

    def _hint(self) -> str:
        return f"--prompt-key chooses a key, and --rows-key a list of rows; it has {show([*self._row], 400)}"

    def _id(self, index: int) -> str | int:
        key = self._options.id_key
        name = self._take(key or "id")
        if name is None and key:
            raise InvalidValueError(f"has no {key!r} for --id-key; it has {show([*self._row], 400)}")
        if name is None or (isinstance(name, str) and name):
            return index if name is None else name
        return whole(name, -(2**63), 2**64, f"{key or 'id'} must be an integer or a string that is not empty")

    def _template(self) -> dict[str, Any]:
        options = dict(nested("chat_template_kwargs", self._setting("chat_template_kwargs") or {}, dict))
        options |= present({key: self._setting(key) for key in _TEMPLATE_KEYS})
        for key in _SWITCHES:  # As text, "false" would count as true.
            if self._parses_text and isinstance(options.get(key), str):
                if (text := options[key].strip().lower()) not in ("true", "false", "1", "0"):
                    raise InvalidValueError(f"{key} must be true or false, not {show(options[key])}")
                options[key] = json.loads(text)
        for key in ("tools", "documents"):
            if items := nested(key, options.pop(key, None) or [], list):
                options[key] = [nested(key, x, dict) if str(x).startswith("{") else x for x in items]
        return options

    def _conversation(self, messages: chat.Messages, template: dict[str, Any], where: str) -> chat.Messages:
        if messages[0]["role"] != "system" and (system := self._setting("system")):
            messages = [*chat.checked_messages([{"role": "system", "content": system}]), *messages]
        if messages[-1]["role"] == "assistant" and not template.get("continue_final_message"):
            if self._options.final_message == "continue":
                template["continue_final_message"] = True
            elif self._options.final_message == "drop":
                if not (messages := messages[:-1]):
                    raise InvalidValueError("--drop-final-message leaves no message")
            elif not self._has_warned_of_answer:
                self._has_warned_of_answer = True
                self._warn(
                    f"the last message at {where} is the assistant's, so the model writes another after it. "
                    "--continue-final-message continues it, and --drop-final-message generates in its place"
                )
        return messages

    def _carried(self, row: dict[str, Any]) -> dict[str, Any]:
        # A key of the row itself wins over a request's field of the same name.
        carried = {name: row.get(key, self._take(key)) for name, key in self._options.carry.items()}
        # The output is JSON, so a date or an infinity becomes its text, and NaN becomes null.
        text = json.dumps(carried, default=_as_text)
        return dict(json.loads(text, parse_constant=lambda name: None if name == "NaN" else name))


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        raise InvalidValueError("--carry cannot copy bytes into the output, which is JSON")
    return str(value)
