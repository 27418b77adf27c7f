"""Checks on the tokens that a server sends. A server's reply is untrusted input."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rl_checkpoint.errors import EngineError, InvalidTypeError
from rl_checkpoint.runtime import checks

# JSON has no -inf, so vLLM sends -9999 in its place, and SGLang sends null.
_FLOOR = -9999
_ROUNDING = 1e-3


@contextmanager
def parsing() -> Iterator[None]:
    """Turns what a reply of the wrong shape raises into an `EngineError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EngineError(f"the server's reply has an unexpected form: {error!r}") from None


def check_tokens(ids: Sequence[Any], logprobs: Sequence[Any]) -> None:
    sound = len(ids) == len(logprobs) and all(type(value) in (int, float) for value in logprobs)
    if not (sound and all(type(token) is int and 0 <= token < 2**32 for token in ids)):
        raise EngineError("the server must give a valid id and a log-prob for each token")
    if not all(value <= _ROUNDING for value in logprobs):
        raise EngineError("the server gives log-probs that are NaN or above 0: does it report logits?")


def top_logprob(value: float | None) -> float:
    return -math.inf if value is None or value <= _FLOOR else float(value)


def check_adapter_name(lora: Any) -> None:
    if lora is not None and not isinstance(lora, str):
        raise InvalidTypeError(f"on a server, lora must be an adapter's name, not {checks.shown(lora)}")
    if lora is not None:
        checks.name("lora", lora)
