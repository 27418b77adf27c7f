"""Turns a call's saved tokens into a request for an engine, or finds that its turn has already ended.

Every engine builds a `TurnRequest` here, for a new call and for a restored one alike.

A *turn* is the run of generated tokens since the prompt or the last context token, such as a tool's output.
`max_new_tokens` counts the whole call. `min_tokens`, stop strings and the presence and frequency penalties
concern the current turn. A turn may have a token limit and sampling settings of its own, which are kept in
the call's metadata. So a restored turn goes on under the settings that it began with, and a trainer can tell
which settings drew which tokens.

Invariant: whether a token ends its turn depends only on the tokens up to it, and the same code decides that
for newly sampled and for restored tokens. So a call ends at the same token wherever it was checkpointed.
"""

from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.capture.capture import partial_prefix
from rl_checkpoint.engines.columns import check_rows
from rl_checkpoint.engines.model_facts import ModelFacts, text_after
from rl_checkpoint.engines.sampling import RECORDING, Sampling
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks

TURN_END = "engine_turn_end"
"""The metadata key for `[response length, reason]`, set when the tokens do not show why a turn ended."""
TURNS = "engine_turns"
"""The metadata key that lists the turns with settings of their own, as dicts of `TurnSettings`."""
LORA = "engine_lora"
"""The metadata key that names the LoRA adapter of a call's newest tokens."""
OLD_LOGPROBS = "engine_logprobs"
"""The metadata key in which release 0.1.0 named the stage of a call's log-probs. It is only read."""

_CHARACTER_BYTES = 4


def read_call(capture: Capture, call_id: str) -> Prefix:
    """Returns the call as it is now, with only the metadata that engines read."""
    return partial_prefix(capture, call_id, (TURNS, TURN_END, LORA, OLD_LOGPROBS))


class TurnSettings(NamedTuple):
    """The settings of the turn that begins at index `start` of the response."""

    start: int
    max_tokens: int | None = None
    sampling: Mapping[str, Any] | None = None

    def sampling_of(self, prefix: Prefix) -> Sampling:
        """Returns the call's sampling settings, with this turn's keys in place of the call's."""
        return Sampling.from_dict({**(prefix.sampling or {}), **(self.sampling or {})})


def current_turn(prefix: Prefix) -> TurnSettings:
    """Returns the settings of the call's last turn, which are empty unless it was given its own."""
    context = np.flatnonzero(~prefix.loss_mask)
    start = int(context[-1]) + 1 if len(context) else 0
    stored = (TurnSettings(**turn) for turn in prefix.metadata.get(TURNS, ()) if turn["start"] == start)
    return next(stored, TurnSettings(start))


def _with_turn(prefix: Prefix, max_tokens: int | None, sampling: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the metadata that gives the current turn these settings, or {} if nothing would change.

    An argument that is None keeps what the turn has.
    """
    old = new = current_turn(prefix)
    if max_tokens is not None:
        new = new._replace(max_tokens=checks.whole_number("max_tokens", max_tokens))
    if sampling is not None:
        if not isinstance(sampling, Mapping):
            raise InvalidTypeError(f"a turn's sampling must be a dict, not {checks.shown(sampling)}")
        before = old.sampling_of(prefix)
        after = new._replace(sampling=sampling).sampling_of(prefix)
        if fixed := [name for name in RECORDING if getattr(before, name) != getattr(after, name)]:
            raise InvalidValueError(f"{fixed[0]} holds for the whole call, so a turn cannot change it")
        if before != after and len(prefix.token_ids) > old.start:
            raise InvalidValueError("its turn has tokens that were drawn with other sampling settings")
        new = new._replace(sampling={name: after.to_dict().get(name) for name in sampling})
    if new == old or prefix.finish_reason is not None:
        return {}
    earlier = [turn for turn in prefix.metadata.get(TURNS, ()) if turn["start"] < new.start]
    return {TURNS: [*earlier, new._asdict()]}


@contextmanager
def turn_settings(
    capture: Capture, call_id: str, max_tokens: int | None, sampling: Mapping[str, Any] | None
) -> Iterator[None]:
    """Stores these settings for the call's current turn. An argument that is None keeps what the turn has.

    If the `with` block refuses the call before it has a new token, the turn gets its old settings back.
    Raises `InvalidValueError` if `sampling` would change in mid-turn, or would change what the call records.
    """
    if max_tokens is None and sampling is None:
        yield
        return
    prefix = read_call(capture, call_id)
    try:
        metadata = _with_turn(prefix, max_tokens, sampling)
    except (InvalidValueError, InvalidTypeError) as error:
        raise type(error)(f"call {call_id!r}: {error}") from None
    if metadata:
        capture.update(call_id, metadata=metadata)
    try:
        yield
    except CheckpointError:
        with suppress(InvalidValueError):  # The call may have been released.
            if metadata and np.array_equal(read_call(capture, call_id).token_ids, prefix.token_ids):
                capture.update(call_id, metadata={TURNS: prefix.metadata.get(TURNS, [])})
        raise


class TurnRequest:
    """The generation that remains to be done in a call's current turn.

    If `finish_reason` is set, the turn is over, and nothing must be sent to the engine. Otherwise the engine
    continues `ids`, and passes each new token to `advance` until that returns a finish reason. The
    constructor raises `InvalidValueError` or `InvalidTypeError` if the call's tokens or settings do not suit
    the model.
    """

    def __init__(self, prefix: Prefix, model: ModelFacts) -> None:
        self.call_id = prefix.call_id
        self.ids = array(
            "q", np.concatenate([prefix.prompt_ids, prefix.token_ids]).astype(np.int64).tobytes()
        )
        """The prompt and the whole response, as token ids: encoding their text again could give other ids."""
        self.prompt_length = len(prefix.prompt_ids)
        turn = current_turn(prefix)
        self.turn_start = self.prompt_length + turn.start
        """Where in `ids` the current turn begins."""
        self._model = model
        limits = [
            model.context_length,
            None if prefix.remaining is None else len(self.ids) + prefix.remaining,
            None if turn.max_tokens is None else self.turn_start + turn.max_tokens,
        ]
        self._max_length = min((limit for limit in limits if limit is not None), default=None)
        try:
            self.sampling = turn.sampling_of(prefix)
            self._check(prefix)
        except (InvalidValueError, InvalidTypeError) as error:
            raise type(error)(f"call {self.call_id!r}: {error}") from None
        eos = frozenset() if self.sampling.ignore_eos else model.eos_token_ids
        self.end_token_ids: frozenset[int] = eos | frozenset(self.sampling.stop_token_ids)
        """The tokens that end the turn."""
        length, reason = prefix.metadata.get(TURN_END) or (None, None)
        is_recorded_end = length == self.position and self.in_mid_turn
        recorded = prefix.finish_reason or (reason if is_recorded_end else None)
        self.finish_reason: str | None = recorded or self._earlier_stop() or self._ending()

    @property
    def position(self) -> int:
        """The next token's index in the response. The sampling noise depends on it."""
        return len(self.ids) - self.prompt_length

    @property
    def in_mid_turn(self) -> bool:
        """Whether the current turn has any tokens yet."""
        return len(self.ids) > self.turn_start

    @property
    def max_tokens(self) -> int | None:
        """How many more tokens the limits of the call, the turn and the context allow. None is no limit."""
        return None if self._max_length is None else max(0, self._max_length - len(self.ids))

    @property
    def min_tokens(self) -> int:
        """How many more tokens must come before one may end the turn. Never above `max_tokens`."""
        owed = max(0, self.sampling.min_tokens - (len(self.ids) - self.turn_start))
        return owed if self.max_tokens is None else min(owed, self.max_tokens)

    def advance(self, token_id: int) -> str | None:
        """Adds the next token. Returns "stop" or "length" if that token ends the turn."""
        self.ids.append(token_id)
        self.finish_reason = self._ending()
        return self.finish_reason

    def _check(self, prefix: Prefix) -> None:
        if not self.ids:
            raise InvalidValueError("the prompt is empty, so there is nothing to continue")
        if self.sampling.stop and self._model.decode is None:
            raise InvalidValueError("stop strings need a tokenizer")
        check_rows(prefix, self.sampling)
        self._model.check_ids(self.ids)
        self._model.check_sampling(self.sampling)
        self._model.check_no_media(np.concatenate([prefix.prompt_ids, prefix.token_ids[~prefix.loss_mask]]))

    def _ending(self) -> str | None:
        """Returns the finish reason if the last token ends the turn."""
        end = len(self.ids)
        if end > self.turn_start and (self.ids[-1] in self.end_token_ids or self._completes_stop(end)):
            return "stop"
        return "length" if self.max_tokens == 0 else None

    def _earlier_stop(self) -> str | None:
        """Returns "stop" if a stop string ends before the last token.

        An engine that delivers several tokens at once may have been recorded past a stop string.
        """
        if not self.sampling.stop or not self._count_stops(self.turn_start, len(self.ids)):
            return None
        return "stop" if any(map(self._completes_stop, range(self.turn_start + 1, len(self.ids)))) else None

    def _completes_stop(self, end: int) -> bool:
        """Whether `ids[end - 1]` completes a stop string. It decodes only tokens that a match can span."""
        if not self.sampling.stop or end - self.turn_start <= self.sampling.min_tokens:
            return False
        # Each token decodes to at least one byte, which bounds how many tokens a match can span. The extra
        # tokens let decoding start at a character boundary, which some decoders need.
        reach = max(len(stop.encode()) for stop in self.sampling.stop) + _CHARACTER_BYTES
        first = max(self.turn_start, end - reach)
        starts = range(first, first + _CHARACTER_BYTES) if first > self.turn_start else ()
        start = next((at for at in starts if not self._text(at, end).startswith("\ufffd")), first)
        found = self._count_stops(start, end)
        return found > 0 and found > self._count_stops(start, end - 1)

    def _count_stops(self, start: int, end: int) -> int:
        """Counts the stop strings in `ids[start:end]`, overlapping matches included."""
        text = self._text(start, end)
        present = [stop for stop in self.sampling.stop if stop in text]
        return sum(text.startswith(stop, at) for stop in present for at in range(len(text)))

    def _text(self, start: int, end: int) -> str:
        assert self._model.decode is not None
        before = self.ids[:start] if start == self.turn_start else ()
        return text_after(self._model.decode, before, self.ids[start:end])


def check_version(prefix: Prefix, policy_version: int) -> None:
    """Raises if the call has tokens from a newer policy version than the engine's."""
    newest = int(prefix.policy_versions.max(initial=0))
    if newest > policy_version:
        raise InvalidValueError(
            f"call {prefix.call_id!r} has tokens of policy version {newest}, "
            f"but the engine is at {policy_version}"
        )
