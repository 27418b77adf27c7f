"""One episode: user code that runs straight through, and is run again from the top after a restart.

Invariants:

1. A turn or step that is recorded returns at once with what it gave the first time.
2. A step with side effects starts only when all that came before it is in the sink. So if it is run again,
   it has the same arguments and key, unless the weights that led to it were lost.
3. Waiting for that starts no save. A save that finished turns triggered would favour short answers.
"""

import asyncio
import math
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.errors import (
    EngineError,
    EpisodeError,
    InvalidTypeError,
    InvalidValueError,
    ReplayError,
    StepError,
    WeightsError,
)
from rl_checkpoint.rollouts import journal, user_code
from rl_checkpoint.rollouts.journal import Entry, Journal
from rl_checkpoint.runtime import checks

Play = Callable[["Episode", Any], Awaitable[Any]]

_KEY_PARAMETER = "idempotency_key"
_FULL = "context"
_KINDS = {kind.__name__: kind for kind in (StepError, InvalidValueError, InvalidTypeError)}
"""The errors that a replay raises as they were. Any other came from the engine."""


class SpentError(EpisodeError):
    """The episode has failed by a failure that is recorded, so every replay would fail too."""


@dataclass(frozen=True)
class Turn:
    """What the policy generated in one turn."""

    token_ids: list[int]
    """Its end token included."""
    text: str | None
    """Without special tokens. It is None if the worker has no `tokenizer`."""
    finish_reason: str
    """As the engine gives it, or "context" if the model's context is full."""
    start: int
    """The index of its first token in the call's response."""


class Episode:
    """The handle that an episode's code gets. All its turns are one call, whose id is `id`."""

    def __init__(
        self,
        call_id: str,
        sample: int,
        worker: Any,
        sampling: Mapping[str, Any],
        run_id: str,
        ask_for_weights: Callable[[WeightsError], None],
        note_step: Callable[[Callable[..., Any]], None],
    ) -> None:
        self.id, self.sample = call_id, sample
        self.worker = worker
        """The `RolloutWorker` that plays it."""
        self._capture: Capture = worker.capture
        self._sampling, self._run_id = sampling, run_id
        self._ask_for_weights = ask_for_weights
        self._note_step = note_step
        self._is_begun, self._is_generating, self._is_over = False, False, False
        self._journal, self._turns, self._finish_reason = Journal({}), 0, "stop"
        self._unrecorded: dict[str, Any] = {}
        """Failures and cancellations. They are recorded only if the episode goes on after them."""
        self._replayed_errors: list[BaseException] = []
        self._busy: set[asyncio.Task[Any]] = set()

    async def generate(
        self,
        token_ids: Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Turn:
        """Adds tokens that the policy did not generate, and has it generate a turn.

        The first turn's `token_ids` are the prompt. A later turn's are only what is new, such as a tool's
        output. `options` go to the engine's `generate`.
        """
        if isinstance(token_ids, str) or not (ids := np.asarray(token_ids).tolist()):
            raise InvalidValueError("a turn needs a list of token ids to follow, and it must not be empty")
        if self._is_generating:
            raise InvalidValueError("an episode has one turn at a time")
        self._is_generating, self._turns = True, self._turns + 1
        try:
            async with self._entry("generate", [self._turns, ids]) as (place, entry):
                if "end" not in entry:
                    await self._play_turn(
                        place, entry, ids, max_tokens=max_tokens, sampling=sampling, **options
                    )
        finally:
            self._is_generating = False
        self._finish_reason = entry["finish_reason"]
        new = self._capture.prefix(self.id).token_ids[entry["start"] : entry["end"]].tolist()
        return Turn(new, self._text(ids, new), entry["finish_reason"], entry["start"])

    async def step(
        self, function: Callable[..., Any], *arguments: Any, pure: bool = False, timeout: float | None = None
    ) -> Any:
        """Calls `function(*arguments)` and records the result. Both must be plain data.

        A function that is not `async` runs in a thread. One with a parameter `idempotency_key` gets a key
        that is the same whenever this step is repeated. Unless it is `pure`, it first waits for the next
        timed save. `timeout` covers only the function, and ends in a `StepError` as any failure does.
        """
        name, seconds = user_code.name_of(function), checks.seconds("timeout", timeout)
        self._note_step(function)
        async with self._entry(name, arguments) as (place, entry):
            if "result" in entry:
                return entry["result"]
            if self._is_begun and not pure:
                await self._capture.until_saved(self.id)
            call = partial(function, *arguments)
            if user_code.takes(function, _KEY_PARAMETER):
                call = partial(
                    call, **{_KEY_PARAMETER: journal.digest("a key", [self._run_id, self.id, place])}
                )
            try:
                async with asyncio.timeout(None if timeout is None else seconds):
                    result, error = await user_code.anywhere(call)
            except TimeoutError:
                result, error = None, TimeoutError(f"it did not end within {seconds:g} s")
            if error is not None:
                raise StepError(f"{name} raised {type(error).__name__}: {error}") from error
            entry["result"] = journal.stored(f"the result of {name}", result)
            self._record({place: entry})
            return entry["result"]

    @asynccontextmanager
    async def _entry(self, name: str, arguments: object) -> AsyncIterator[tuple[str, Entry]]:
        """What turns and steps share: finding the entry, and noting or replaying a failure."""
        task = asyncio.current_task()
        assert task is not None
        if self._is_over:  # So a `finally` block has no side effect that the next replay knows nothing of.
            raise asyncio.CancelledError
        place, recorded = self._journal.find(name, arguments)
        entry = recorded or {"name": name}
        self._busy.add(task)
        try:
            if recorded is None:
                await self._journal.until_replayed(name)
                self._record_failures()
            elif "cancelled" in recorded:
                await self._journal.until_cancelled(name)
            elif "error" in recorded:
                raise _KINDS.get(recorded["kind"], EngineError)(recorded["error"])
            yield place, entry
        except (Exception, asyncio.CancelledError) as error:
            if "cancelled" in entry or "error" in entry:
                self._replayed_errors.append(error)
            elif isinstance(error, asyncio.CancelledError):
                self._unrecorded[place] = entry | {"cancelled": True}
            elif not isinstance(error, ReplayError):
                self._unrecorded[place] = entry | {"error": str(error), "kind": type(error).__name__}
            raise
        finally:
            self._busy.discard(task)

    async def _play_turn(self, place: str, entry: Entry, ids: list[int], **options: Any) -> None:
        """Ids that leave no room for an answer are not added, so a call always fits the model."""
        engine = self.worker.engine
        limit = await engine.context_length() or math.inf
        prompt, response = self._lengths()
        if "start" not in entry:
            if self._finish_reason == _FULL or prompt + response + len(ids) >= limit:
                if not prompt + response:
                    raise InvalidValueError(
                        f"its prompt of {len(ids):,} tokens fills the context of {limit:,}"
                    )
                entry |= {"start": response, "end": response, "finish_reason": _FULL}
                return self._record({place: entry})
            entry["start"] = response + len(ids) if self._is_begun else 0
            self._record({place: entry}, ids)
        while (reason := await self._generate_once(**options)) == "abort":
            await asyncio.sleep(config.ENGINE_BACKOFF.first)
        prompt, response = self._lengths()
        is_full = reason == "length" and prompt + response >= limit
        entry |= {"end": response, "finish_reason": _FULL if is_full else reason}
        self._record({place: entry})

    async def _generate_once(self, **options: Any) -> str:
        """A server with the wrong weights is the pool's to mend or report. The episode never sees it."""
        try:
            return str(await self.worker.engine.generate(self.id, keep_open=True, **options))
        except WeightsError as error:
            self._ask_for_weights(error)
            return "abort"

    def _lengths(self) -> tuple[int, int]:
        if not self._is_begun:
            return 0, 0
        prefix = self._capture.prefix(self.id)
        return len(prefix.prompt_ids), len(prefix.token_ids)

    def _text(self, before: list[int], new: list[int]) -> str | None:
        tokenizer = self.worker.tokenizer
        return tokenizer and text_after(partial(tokenizer.decode, skip_special_tokens=True), before, new)

    def _record_failures(self) -> None:
        if self._unrecorded:
            self._record(self._unrecorded)
            self._unrecorded = {}

    def _record(self, metadata: dict[str, Any], context: Sequence[int] = ()) -> None:
        """The call begins with whatever comes first. After a step, the first turn's ids are context."""
        if self._is_begun:
            self._capture.append_context(self.id, context, metadata=metadata)
        else:
            metadata = self._first_metadata | metadata
            self._capture.begin(self.id, context, sampling=self._sampling, metadata=metadata)
            self._is_begun = True

    async def _run(self, play: Play, task: Any, prefix: Prefix | None) -> None:
        """Plays it to its end, or raises an `EpisodeError`. `prefix` is what the capture holds of it."""
        playing = asyncio.ensure_future(user_code.on_the_loop(partial(self._play, play, task, prefix)))
        try:
            await asyncio.wait([playing])
        finally:
            await self._end(playing)
        if (error := playing.result()[1]) is not None:
            kind = SpentError if user_code.stems_from(error, self._replayed_errors) else EpisodeError
            # The text has the traceback, since the error itself may not survive a trip between processes.
            message = f"episode {self.id!r} failed: {error}\n\n{''.join(traceback.format_exception(error))}"
            raise (ReplayError if isinstance(error, ReplayError) else kind)(message) from error

    async def _play(self, play: Play, task: Any, prefix: Prefix | None) -> None:
        self._first_metadata = journal.first_metadata(task)
        if prefix is not None:
            self._journal, self._is_begun = Journal(prefix.metadata), True
            if prefix.metadata.get(journal.TASK) not in (None, self._first_metadata[journal.TASK]):
                raise ReplayError("it began with another task: the dataset or its order has changed")
            if prefix.finish_reason is not None:
                return
        result = journal.stored("an episode's result", await play(self, deepcopy(task)))
        if self._is_over:  # It has caught its cancellation.
            return
        self._journal.check_all_replayed()
        await self._end()
        self._record(self._unrecorded)
        reason = "length" if self._finish_reason == _FULL else self._finish_reason
        self._capture.append(self.id, [], [], finish_reason=reason, metadata={journal.RESULT: result})

    async def _end(self, *others: asyncio.Future[Any]) -> None:
        """Cancels the turn and the steps that are under way, and lets no other start."""
        self._is_over, tasks = True, {*self._busy, *others}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)


async def run_episode(episode: Episode, play: Play, task: Any, prefix: Prefix | None) -> None:
    await episode._run(play, task, prefix)  # noqa: SLF001
