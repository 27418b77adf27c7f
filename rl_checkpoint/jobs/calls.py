"""Finds a stored call by its id and inputs, or else begins it.

A job that restarts asks for the same call ids again. The `generate` command, the pool and the trainers'
adapters use this to continue those calls where they would otherwise begin them.

After a restore, a stored call is in one of two places. The checkpoint's own calls are live in a capture.
Those that began after the save are in `Checkpoint.later`, and are resumed when the job asks for them again.

Invariant: whether a stored call is used depends on what it was asked, never on what it answered. Keeping
only finished calls, or only unfinished ones, would bias the lengths of the answers.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.checkpoint.results import LazyPrefixes
from rl_checkpoint.errors import CheckpointError, InvalidValueError

log = logging.getLogger("rl_checkpoint")


def read_later(later: Mapping[str, Prefix], call_ids: Iterable[str]) -> dict[str, Prefix]:
    """Reads those of `call_ids` that are in `later`, for example to send them to a worker.

    `Checkpoint.later` reads from the store on demand, and saves keep its calls only for some versions. A
    call that can no longer be read is left out with a warning, so that it starts again from its prompt.
    """
    call_ids = list(call_ids)
    if isinstance(later, LazyPrefixes):
        # One read of them all is faster. If it fails, reading them one by one finds those at fault.
        with suppress(CheckpointError):
            return dict(later.only(call_ids).items())
    prefixes = {}
    for call_id in call_ids:
        try:
            if call_id in later:
                prefixes[call_id] = later[call_id]
        except CheckpointError as error:
            log.warning("call %r starts again from its prompt: %s", call_id, error)
    return prefixes


class CallFinder:
    """Finds stored calls among the live calls of `capture`, and then in `later`."""

    def __init__(self, capture: Capture, later: Mapping[str, Prefix] | None = None) -> None:
        self._capture = capture
        self._later = later or {}
        self._unclaimed = set(self._later)
        """The ids in `later` that nobody has asked for. Each is resumed once, so a release is for good."""
        self.replaced = 0
        """How many stored calls were dropped because they had other inputs."""

    def find(self, call_id: str, matches: Callable[[Prefix], bool] = lambda _: True) -> Prefix | None:
        """Returns the stored call, which is then live in the capture, or None if the id is free to begin.

        `matches` says whether a stored call has the inputs that the job asks for now. One that has other
        inputs is released.
        """
        unclaimed = self._unclaimed & {call_id}
        self._unclaimed -= unclaimed
        try:
            prefix = self._capture.prefix(call_id)
        except InvalidValueError:  # The call is not live in the capture.
            if not (found := read_later(self._later, unclaimed)):
                return None
            prefix = found[call_id]
            self._capture.resume(prefix)
        if matches(prefix):
            return prefix
        self._capture.release(call_id)
        self.replaced += 1
        return None

    def find_or_begin(
        self,
        call_id: str,
        prompt_ids: Sequence[int],
        *,
        max_new_tokens: int | None,
        sampling: Mapping[str, Any],
        metadata: Mapping[str, Any] | None = None,
    ) -> Prefix | None:
        """Returns the stored call if it has these inputs. Otherwise it begins the call, and returns None.

        The stored metadata may have more entries than `metadata`, since engines add their own.
        """

        def has_same_inputs(stored: Prefix) -> bool:
            return (
                stored.prompt_ids.tolist() == list(prompt_ids)
                and stored.max_new_tokens == max_new_tokens
                and stored.sampling == sampling
                and (metadata or {}).items() <= stored.metadata.items()
            )

        stored = self.find(call_id, has_same_inputs)
        if stored is None:
            self._capture.begin(
                call_id, prompt_ids, max_new_tokens=max_new_tokens, sampling=sampling, metadata=metadata
            )
        return stored
