"""What `generate` needs of an engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from rl_checkpoint import Capture, CheckpointError
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.engines import Sampling

Ended = Callable[[str, CheckpointError | None], None]
"""Takes the id of each call that is finished, or of one that the engine refused, with the reason."""
Progress = Callable[[int], None]
"""Takes the number of tokens generated so far, and is called often."""


class Backend(Protocol):
    """A model that generates tokens, either in this process or on a server."""

    @property
    def fingerprint(self) -> str:
        """Identifies the model, and may load the weights to do so.

        Two backends have the same fingerprint only if one may continue the other's calls.
        """

    @property
    def vocabulary(self) -> str | None:
        """Identifies the tokenizer and its chat template, if `fingerprint` does not and there is one."""

    def check(self, sampling: Sampling) -> None:
        """Raises `InvalidValueError` if the engine cannot sample with these settings."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Returns the prompt's token ids. Raises `InvalidValueError` if the model cannot continue them."""

    def decode(self, prompt_ids: list[int], token_ids: list[int]) -> str | None:
        """Returns the text that a response adds to its prompt, or None if there is no tokenizer."""

    def run(self, capture: Capture, call_ids: Iterator[str], ended: Ended, progress: Progress) -> None:
        """Finishes every call. It takes the next id from `call_ids` only when its batch has room.

        An exception from a callback stops the run and is passed on.
        """
