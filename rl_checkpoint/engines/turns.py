"""A token limit and sampling settings that hold for one turn of a call.

They are kept in the call's metadata. So a restored turn goes on under the settings that it began with, and a
trainer can tell which settings drew which tokens.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.engines.sampling import RECORDING, Sampling
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks

TURNS = "engine_turns"
"""The metadata entry that lists the turns with settings of their own, each with the fields of `Turn`."""


class Turn(NamedTuple):
    """A turn that begins at index `start` of the response. Its `sampling` overrides keys of the call's."""

    start: int
    max_tokens: int | None = None
    sampling: Mapping[str, Any] | None = None

    def sampling_of(self, prefix: Prefix) -> Sampling:
        return Sampling.from_dict({**(prefix.sampling or {}), **(self.sampling or {})})


def current_turn(prefix: Prefix) -> Turn:
    context = np.flatnonzero(~prefix.loss_mask)
    start = int(context[-1]) + 1 if len(context) else 0
    return next((Turn(**one) for one in prefix.metadata.get(TURNS, ()) if one["start"] == start), Turn(start))


def _with_turn(prefix: Prefix, max_tokens: int | None, sampling: Mapping[str, Any] | None) -> dict[str, Any]:
    """The metadata that gives the current turn these settings, or {} if nothing would change.

    An argument that is None keeps what the turn has.
    """
    old = new = current_turn(prefix)
    if max_tokens is not None:
        new = new._replace(max_tokens=checks.whole_number("max_tokens", max_tokens))
    if sampling is not None:
        if not isinstance(sampling, Mapping):
            raise InvalidTypeError(f"a turn's sampling must be a dict, not {checks.shown(sampling)}")
        before, after = old.sampling_of(prefix), new._replace(sampling=sampling).sampling_of(prefix)
        if fixed := [name for name in RECORDING if getattr(before, name) != getattr(after, name)]:
            raise InvalidValueError(f"{fixed[0]} holds for the whole call, so a turn cannot change it")
        if before != after and len(prefix.token_ids) > old.start:
            raise InvalidValueError("its turn has tokens that were drawn with other sampling settings")
        new = new._replace(sampling={name: after.to_dict().get(name) for name in sampling})
    if new == old or prefix.finish_reason is not None:
        return {}
    earlier = [one for one in prefix.metadata.get(TURNS, ()) if one["start"] < new.start]
    return {TURNS: [*earlier, new._asdict()]}


@contextmanager
def turn_settings(
    capture: Capture, call_id: str, max_tokens: int | None, sampling: Mapping[str, Any] | None
) -> Iterator[None]:
    """Gives the call's current turn these settings. An argument that is None keeps what the turn has.

    If the block refuses the call before it has a new token, the turn gets its old settings back.
    """
    if max_tokens is None and sampling is None:
        yield
        return
    prefix = capture.prefix(call_id)
    try:
        metadata = _with_turn(prefix, max_tokens, sampling)
    except (InvalidValueError, InvalidTypeError) as error:
        raise type(error)(f"call {call_id!r}: {error}") from None
    if metadata:
        capture.update(call_id, metadata=metadata)
    try:
        yield
    except CheckpointError:
        with suppress(InvalidValueError):  # It may have been released.
            if metadata and np.array_equal(capture.prefix(call_id).token_ids, prefix.token_ids):
                capture.update(call_id, metadata={TURNS: prefix.metadata.get(TURNS, [])})
        raise
