"""What `generate` needs of an engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from rl_checkpoint import Capture
from rl_checkpoint.cli.generate.prompts import Prompt
from rl_checkpoint.engines import Sampling


class Backend(Protocol):
    """A model, wherever it runs."""

    @property
    def fingerprint(self) -> str:
        """Equal for two backends only if one may continue the other's calls. It may load the weights."""

    def check(self, sampling: Sampling) -> None:
        """Raises `InvalidValueError` if the engine cannot sample so."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """The prompt's token ids. Raises `InvalidValueError` if the model cannot continue them."""

    def decode(self, token_ids: list[int]) -> str | None:
        """A response's text, or None without a tokenizer."""

    def run(self, capture: Capture, call_ids: Iterator[str], progress: Callable[[int, int], None]) -> None:
        """Finishes every call, drawing an id only when it has room for it.

        It often calls `progress(calls finished, tokens generated)` with its totals, and lets that raise.
        """
