"""A finished sample: how a store holds it, and its line in the output."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.cli.generate.prompts.prompt import OUTPUT_KEYS, Prompt
from rl_checkpoint.engines.model_facts import DECODING_CONTEXT

Decode = Callable[[list[int], list[int]], str | None]


def call_id_of(prompt: Prompt, number: int) -> str:
    return f"{prompt.id}/{number}"


def prompt_id_of(call_id: str) -> str:
    return call_id.rpartition("/")[0]


class Sample(NamedTuple):
    """Its fields, in this order, are part of the stored format."""

    call_id: str
    prompt_digest: str
    prompt_end: list[int]
    """The prompt's last tokens, which decide how the response's first are decoded."""
    token_ids: bytes
    logprobs: bytes
    finish_reason: str

    @classmethod
    def of(cls, prefix: Prefix, prompt: Prompt) -> Self:
        return cls(
            prefix.call_id,
            prompt.digest(),
            prefix.prompt_ids[-DECODING_CONTEXT:].tolist(),
            prefix.token_ids.astype("<u4").tobytes(),
            prefix.logprobs.astype("<f4").tobytes(),
            str(prefix.finish_reason),
        )

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // 4

    def row(self, prompt: Prompt, decode: Decode) -> dict[str, Any]:
        token_ids = np.frombuffer(self.token_ids, "<u4").tolist()
        logprobs = np.frombuffer(self.logprobs, "<f4").tolist()
        number, text = int(self.call_id.rpartition("/")[2]), decode(self.prompt_end, token_ids)
        values = (prompt.id, number, token_ids, logprobs, text, self.finish_reason)
        return dict(zip(OUTPUT_KEYS, values, strict=True)) | prompt.carried
