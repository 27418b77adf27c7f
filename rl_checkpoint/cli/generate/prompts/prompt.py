"""One prompt, whatever kind of file and row it came from."""

import json
from array import array
from dataclasses import dataclass, field
from typing import Any

import xxhash

Messages = list[dict[str, Any]]
OUTPUT_KEYS = ("id", "sample", "token_ids", "logprobs", "text", "finish_reason")
"""Every line of the output has these, so a carried field needs another name."""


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
