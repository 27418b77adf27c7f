"""What `generate` needs of an engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from rl_checkpoint import Capture
from rl_checkpoint.cli.generate.prompts import Prompt
from rl_checkpoint.engines import Sampling


class Backend(Protocol):
    """A model that generates tokens, either in this process or on a server."""

    @property
    def fingerprint(self) -> str:
        """Identifies the model, and may load the weights to do so.

        Two backends have the same fingerprint only if one may continue the other's calls.
        """

    def check(self, sampling: Sampling) -> None:
        """Raises `InvalidValueError` if the engine cannot sample with these settings."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Returns the prompt's token ids. Raises `InvalidValueError` if the model cannot continue them."""

    def decode(self, prompt_ids: list[int], token_ids: list[int]) -> str | None:
        """Returns the text that a response adds to its prompt, or None if there is no tokenizer."""

    def run(self, capture: Capture, call_ids: Iterator[str], progress: Callable[[int, int], None]) -> None:
        """Finishes every call. It takes the next id from `call_ids` only when its batch has room.

        It often calls `progress(calls finished, tokens generated)` with its totals so far. An exception
        from `progress` stops the run and is passed on.
        """
