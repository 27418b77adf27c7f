"""One episode: user code that runs straight through, and is run again from the top after a restart.

Invariants:

1. A turn or step that is recorded returns with what it gave the first time.
2. A step with side effects starts only when all that came before it is in the sink. So if it is run again,
   it has the same arguments and key. If durable work was dropped instead, the episode does not go on.
3. Waiting for that starts no save. A save that finished turns triggered would favour short answers.
4. A failure of the infrastructure cancels the episode's code, so that no `except` can make a reward of it.
"""

import asyncio
import math
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.capture.capture import partial_prefix
from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.engines.resume import TURNS
from rl_checkpoint.errors import (
    EngineError,
    EpisodeError,
    InfrastructureError,
    InvalidTypeError,
    InvalidValueError,
    ReplayError,
    StepError,
    WeightsError,
)
from rl_checkpoint.rollouts import bound, plain_data, user_code
from rl_checkpoint.rollouts.environment import Call, Environment, Leftovers, class_of
from rl_checkpoint.rollouts.journal import HAS_EFFECTS, RESULT, Entry, Journal, has_ended
from rl_checkpoint.rollouts.processes import Processes
from rl_checkpoint.runtime import checks

Play = Callable[["Episode", Any], Awaitable[Any]]

TURN, WEIGHTS, SAVE, STEP, ENVIRONMENT, CODE = "turn", "weights", "save", "step", "environment", "code"
"""What an episode can wait for."""

_FULL = "context"
_KINDS = {kind.__name__: kind for kind in (StepError, InvalidValueError, InvalidTypeError)}
"""The errors that a replay raises as they were. Any other came from the engine."""


class SpentError(EpisodeError):
    """The episode has failed by a failure that is recorded, so every replay would fail too."""


class DroppedWorkError(EpisodeError):
    """The episode has steps with side effects, and some that had run may have been dropped from its call."""


class _SecondReplayError(Exception):
    """See `SkippedSteps`."""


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


class Assignment(NamedTuple):
    """An episode to play. Its call may be in the capture already, or in `earlier`, or nowhere yet."""

    call_id: str
    sample: int
    task: Any
    earlier: Prefix | None
    sampling: Mapping[str, Any]
    run_id: str
    follows_dropped_work: bool
    play: Play | None = None
    """If it is not the pool's own."""


class Host(NamedTuple):
    """What a worker gives all its episodes."""

    worker: Any
    ask_for_weights: Callable[[], None]
    note_code: Callable[[Any], None]
    leftovers: Leftovers
    processes: Processes


class Wait(NamedTuple):
    """What an episode is waiting for."""

    since: float
    """By the clock of the worker's event loop."""
    kind: str
    name: str = ""


@dataclass(frozen=True)
class _Method:
    """A method of an environment, as the episode's code sees it."""

    episode: "Episode"
    environment: Environment
    name: str

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Awaitable[Any]:
        return self.episode.step(partial(self, **keywords), *arguments)


class _Methods:
    """What `episode.environment` gives: each attribute is a method whose calls are steps."""

    def __init__(self, episode: "Episode", environment: Environment) -> None:
        self.__episode, self.__environment = episode, environment

    def __getattr__(self, name: str) -> _Method:
        kind = self.__environment.kind
        if name.startswith("__") or (isinstance(kind, type) and not callable(getattr(kind, name, None))):
            raise AttributeError(
                f"{self.__environment.name} has no method {name!r}, and only calls are recorded"
            )
        return _Method(self.__episode, self.__environment, name)


def _cancel_again(task: asyncio.Task[Any]) -> None:
    if task.cancelling():  # Otherwise the task has left the `asyncio.timeout` block that cancelled it.
        task.uncancel()
        task.cancel()


def _copy_if_plain(value: Any) -> Any:
    return deepcopy(value) if plain_data.digest_if_plain(value) else value


class Episode:
    """The handle that an episode's code gets. All its turns are one call, whose id is `id`."""

    _journal: Journal
    _skipped: bound.SkippedSteps

    def __init__(self, host: Host, assignment: Assignment) -> None:
        self.id, self.sample = assignment.call_id, assignment.sample
        self.worker = host.worker
        """The `RolloutWorker` that plays it."""
        self._host, self._assignment = host, assignment
        self._capture: Capture = host.worker.capture
        self._is_generating = self._is_over = self._has_gone_on = False
        self._turns, self._finish_reason = 0, "stop"
        self._turn_settings: list[Any] = []
        self._environments: list[Environment] = []
        self._replayed_errors: list[BaseException] = []
        self._busy: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.get_running_loop()
        self._fatal: asyncio.Future[BaseException] = self._loop.create_future()
        self._waits: list[Wait] = []
        self._idle_since = self._loop.time()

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
        output. `options` go to the engine's `generate`. If the engine fails, so does the episode.
        """
        if isinstance(token_ids, str) or not (ids := np.asarray(token_ids).tolist()):
            raise InvalidValueError("a turn needs a list of token ids to follow, and it must not be empty")
        if self._is_generating:
            raise InvalidValueError("an episode has one turn at a time")
        self._is_generating, self._turns = True, self._turns + 1
        play = partial(self._play_turn, ids, max_tokens=max_tokens, sampling=sampling, **options)
        try:
            _, entry = await self._once("generate", [[self._turns, ids]], play, self._note_turn)
        finally:
            self._is_generating = False
        self._finish_reason = entry["finish_reason"]
        new = partial_prefix(self._capture, self.id).token_ids[entry["start"] : entry["end"]].tolist()
        return Turn(new, self._text(ids, new), entry["finish_reason"], entry["start"])

    async def step(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        pure: bool = False,
        timeout: float | None = None,
        process: bool = False,
        **keywords: Any,
    ) -> Any:
        """Calls `function(*arguments, **keywords)` and records the result. All must be plain data.

        A function that is not `async` runs in a thread, or with `process` in a process that a timeout kills.
        One with a parameter `idempotency_key` gets a key that is the same whenever this step is repeated.
        Unless it is `pure`, it first waits for the next timed save. `timeout` covers only the function, and
        ends in a `StepError` as any failure does.
        """
        if not callable(function):
            raise InvalidTypeError(
                f"a step takes a function, and then its arguments, not {checks.shown(function)}"
            )
        seconds, call = checks.seconds("timeout", timeout), partial(function, *arguments, **keywords)
        if isinstance(call.func, _Method):
            if process:
                raise InvalidValueError("a method of an environment cannot run in another process")
            return await self._step_in(call.func, call.args, call.keywords, seconds)
        name, values = user_code.name_of(function), bound.values_of(function, arguments, keywords)
        hashes = bound.hashes_of(bound.values_of(function))
        self._host.note_code(function)
        if not pure:
            self._check_for_dropped_work()
            self._journal.note(HAS_EFFECTS, True)

        def skip(place: str, entry: Entry) -> None:
            if not pure:
                self._skipped.skip(place, entry, values, hashes)

        async def run(place: str, entry: Entry) -> None:
            self._skipped.check(name, values)
            if self._journal.is_begun and not pure:
                self._journal.write()
                with self._waiting(SAVE, name):
                    await self._capture.until_saved(self.id)
            keyed = user_code.with_keyword(call, "idempotency_key", partial(self._key, place))
            before = {} if pure else bound.states_of(values)
            with self._waiting(STEP, name):
                if process:
                    outcome = await self._host.processes.run(keyed, seconds)
                else:
                    outcome = await user_code.within(seconds, user_code.anywhere(keyed))
            if before and (after := bound.states_of(values)) != before:
                entry["changed"] = [path for path in before if before[path] != after[path]]
            self._end_step(place, entry, outcome)

        data = bound.bound_data(function) if self._journal.format > 1 else []
        identity = [arguments, keywords, data] if keywords or data else [arguments]
        _, entry = await self._once(name, identity, run, skip, hashes)
        return plain_data.loaded(entry["result"])

    @asynccontextmanager
    async def environment(
        self, kind: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> AsyncIterator[Any]:
        """Gives a sandbox, `kind(*arguments, **keywords)`, on which each call of a method is a step.

        After a restart it is made again only once a new call needs it. It is then restored from its last
        `snapshot`, if it has that method, and the later calls are run again. `close` is called at the end.
        """
        if not callable(kind):
            raise InvalidTypeError(
                f"environment takes a class, and then its arguments, not {checks.shown(kind)}"
            )
        # A replay may make it much later, when the episode has changed its own lists.
        keywords = {name: _copy_if_plain(value) for name, value in keywords.items()}
        make, is_new = partial(kind, *map(_copy_if_plain, arguments), **keywords), False
        if isinstance(cls := class_of(make), type) and hasattr(cls, "snapshot") != hasattr(cls, "restore"):
            raise InvalidTypeError(f"{cls.__name__} needs both of snapshot and restore, or neither")
        self._host.note_code(kind)
        self._host.note_code(cls)

        async def enter(place: str, entry: Entry) -> None:
            nonlocal is_new
            is_new, entry["result"] = True, None
            self._journal.end(place, entry, is_urgent=False)  # So the first turn's ids are still the prompt.

        place, _ = await self._once(user_code.name_of(kind), [ENVIRONMENT, bound.bound_data(make)], enter)
        environment = Environment(make, place, self._journal, self._host.leftovers)
        self._environments.append(environment)
        if is_new:  # It starts up while the first turn is generated.
            environment.prepare()
        try:
            yield _Methods(self, environment)
            environment.drop_snapshot()
        finally:
            with self._waiting(ENVIRONMENT, f"{environment.name}.close"):
                await asyncio.shield(environment.close())

    async def _once(
        self,
        name: str,
        identity: Sequence[object],
        run: Callable[[str, Entry], Awaitable[None]],
        skip: Callable[[str, Entry], None] = lambda place, entry: None,
        hashes: bytes = b"",
    ) -> tuple[str, Entry]:
        """What turns and steps share. It calls `run` for an entry that has not ended, or else `skip`."""
        task = asyncio.current_task()
        assert task is not None
        if self._is_over:  # So a `finally` block has no side effect that the next replay knows nothing of.
            raise asyncio.CancelledError
        self._busy.add(task)
        try:
            place, entry = await self._journal.claim(name, identity, hashes)
            if not has_ended(entry):
                await self._run_entry(place, entry, run)
                return place, entry
            skip(place, entry)
            try:
                if "cancelled" in entry:
                    await self._journal.until_cancelled(place, entry)
                if "error" in entry:
                    raise _KINDS.get(entry["kind"], EngineError)(entry["error"])
            except (Exception, asyncio.CancelledError) as error:
                self._replayed_errors.append(error)
                raise
            return place, entry
        finally:
            self._busy.discard(task)

    async def _run_entry(
        self, place: str, entry: Entry, run: Callable[[str, Entry], Awaitable[None]]
    ) -> None:
        if not self._has_gone_on and self._skipped.needs_second_replay:
            self._abort(_SecondReplayError())
        self._has_gone_on = True
        self._journal.keep_failures()
        began = self._loop.time()
        try:
            await run(place, entry)
        except (EngineError, InfrastructureError, ReplayError) as error:
            self._abort(error)
        except asyncio.CancelledError:
            self._journal.fail(place, entry | {"cancelled": self._loop.time() - began})
            raise
        except Exception as error:
            entry.pop("result", None)
            self._journal.fail(place, entry | {"error": str(error), "kind": type(error).__name__})
            raise

    async def _step_in(
        self, method: _Method, arguments: Any, keywords: dict[str, Any], seconds: float
    ) -> Any:
        """The environment dies with the job, so its calls need not wait for a save."""
        environment = method.environment
        name = f"{environment.name}.{method.name}"
        copies = _copy_if_plain(arguments), _copy_if_plain(keywords)

        def call_at(place: str) -> Call:
            return Call(method.name, *copies, partial(self._key, place))

        async def run(place: str, entry: Entry) -> None:
            await self._until_prepared(environment)
            with self._waiting(STEP, name):
                outcome = await environment.run(call_at(place), entry, seconds)
            self._end_step(place, entry, outcome)

        identity = [environment.place, arguments, keywords]
        _, entry = await self._once(
            name, identity, run, lambda at, entry: environment.skip(call_at(at), entry)
        )
        return plain_data.loaded(entry["result"])

    async def _until_prepared(self, environment: Environment) -> None:
        """A cancellation that comes meanwhile is put off by as long as this takes.

        The caller's timeout is for its calls. To let a slow start or rebuild use it up would blame the model.
        """
        preparing, began, allowed = environment.prepare(), self._loop.time(), math.inf
        with self._waiting(ENVIRONMENT, environment.name):
            while not preparing.done():
                try:
                    await asyncio.wait([preparing])
                except asyncio.CancelledError:
                    if self._is_over:
                        raise
                    allowed = min(allowed, self._loop.time() - began)
        if math.isfinite(allowed) and (task := asyncio.current_task()):
            self._loop.call_later(allowed, _cancel_again, task)

    def _end_step(self, place: str, entry: Entry, outcome: user_code.Outcome) -> None:
        result, error = outcome
        if isinstance(error, InfrastructureError):
            raise error
        if error is not None:
            raise StepError(f"{entry['name']} raised {type(error).__name__}: {error}") from error
        entry["result"] = plain_data.stored(f"the result of {entry['name']}", result)
        self._journal.end(place, entry)

    def _check_for_dropped_work(self) -> None:
        """Call it for an episode with side effects."""
        if self._assignment.follows_dropped_work:
            self._abort(DroppedWorkError())

    def _key(self, place: str) -> str:
        return plain_data.digest("a key", [self._assignment.run_id, self.id, place])

    async def _play_turn(self, ids: list[int], place: str, entry: Entry, /, **options: Any) -> None:
        """Ids that leave no room for an answer are not added, so a call always fits the model."""
        with self._waiting(TURN):
            limit = await self.worker.engine.context_length() or math.inf
        if "start" not in entry:
            for environment in self._environments:
                with self._waiting(ENVIRONMENT, f"{environment.name}.snapshot"):
                    await environment.take_snapshot()
            prefix = partial_prefix(self._capture, self.id) if self._journal.is_begun else None
            prompt, response = (len(prefix.prompt_ids), len(prefix.token_ids)) if prefix else (0, 0)
            if self._finish_reason == _FULL or prompt + response + len(ids) >= limit:
                if not prompt + response:
                    raise InvalidValueError(
                        f"its prompt of {len(ids):,} tokens fills the context of {limit:,}"
                    )
                entry |= {"start": response, "end": response, "finish_reason": _FULL}
                return self._journal.end(place, entry)
            start = response + len(ids) if prefix else 0
            # The engine writes its whole list of turns for each one. So the entries keep them until the end.
            emptied: dict[str, Any] = {TURNS: []} if self._turn_settings else {}
            self._journal.write({place: entry | {"start": start}} | emptied, ids)
            entry["start"] = start
        began, tokens = self._loop.time(), self.worker.engine.tokens_generated
        try:
            while (reason := await self._generate_once(**options)) == "abort":
                with self._waiting(WEIGHTS):
                    await asyncio.sleep(config.ENGINE_BACKOFF.first)
        except asyncio.CancelledError:
            waited = self._loop.time() - began
            if waited > config.GRACE and self.worker.engine.tokens_generated == tokens:
                self._abort(EngineError(f"a turn timed out, and the engine gave no token for {waited:.1f} s"))
            raise
        finally:
            prefix = partial_prefix(self._capture, self.id, [TURNS])
            if self._journal.format > 1 and prefix.metadata.get(TURNS):
                entry["settings"] = prefix.metadata[TURNS][-1]
                self._note_turn(place, entry)
        is_full = reason == "length" and len(prefix.prompt_ids) + len(prefix.token_ids) >= limit
        entry |= {"end": len(prefix.token_ids), "finish_reason": _FULL if is_full else reason}
        self._journal.end(place, entry)

    def _note_turn(self, place: str, entry: Entry) -> None:
        if "settings" in entry:
            self._turn_settings.append(entry["settings"])

    async def _generate_once(self, **options: Any) -> str:
        """A server with the wrong weights is the pool's to mend or report. The episode never sees it."""
        try:
            with self._waiting(TURN):
                return str(await self.worker.engine.generate(self.id, keep_open=True, **options))
        except WeightsError:
            self._host.ask_for_weights()
            return "abort"
        except Exception as error:
            self._abort(error)

    def _text(self, before: list[int], new: list[int]) -> str | None:
        tokenizer = self.worker.tokenizer
        return tokenizer and text_after(partial(tokenizer.decode, skip_special_tokens=True), before, new)

    @contextmanager
    def _waiting(self, kind: str, name: str = "") -> Iterator[None]:
        self._waits.append(wait := Wait(self._loop.time(), kind, name))
        try:
            yield
        finally:
            self._waits.remove(wait)
            self._idle_since = self._loop.time()

    def _abort(self, error: BaseException) -> NoReturn:
        """Ends the episode with an error that its code cannot catch."""
        if not self._is_over:
            self._fatal.set_result(error)
            self._is_over = True
        raise asyncio.CancelledError

    async def _run(self, play: Play, prefix: Prefix | None, first: "Episode | None") -> BaseException | None:
        """Plays it until it ends or fails, and closes its environments. It returns the error, if any."""
        playing = asyncio.ensure_future(user_code.on_the_loop(partial(self._play, play, prefix, first)))
        try:
            endings: list[asyncio.Future[Any]] = [playing, self._fatal]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await self._end(playing)
            await asyncio.gather(*(asyncio.shield(environment.close()) for environment in self._environments))
        return self._fatal.result() if self._fatal.done() else playing.result()[1]

    async def _play(self, play: Play, prefix: Prefix | None, first: "Episode | None") -> None:
        task, copies = self._assignment.task, dict[int, Any]()
        self._journal = Journal(self._capture, self.id, self._assignment.sampling, task, prefix)
        if HAS_EFFECTS in self._journal.recorded:
            self._check_for_dropped_work()
        if prefix is not None and prefix.finish_reason is not None:
            return
        task = deepcopy(task, copies)
        lasting = (
            [self.worker, *vars(self.worker).values(), *bound.values_of(play).values()] if prefix else []
        )
        self._skipped = bound.SkippedSteps(lasting, list(copies.values()), first._skipped if first else None)
        result = plain_data.stored("an episode's result", await play(self, task))
        if self._is_over:  # It has caught its cancellation.
            return
        self._journal.check_all_replayed()
        await self._end()
        self._journal.keep_failures()
        self._journal.write({TURNS: self._turn_settings} if self._turn_settings else {})
        reason = "length" if self._finish_reason == _FULL else self._finish_reason
        self._capture.append(self.id, [], [], finish_reason=reason, metadata={RESULT: result})

    async def _end(self, *others: asyncio.Future[Any]) -> None:
        """Cancels the turn and the steps that are under way, and lets no other start."""
        self._is_over, tasks = True, {*self._busy, *others}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)


class EpisodeRun:
    """Plays an assignment on a worker. It keeps from `Episode` what is not for the episode's own code."""

    # ruff: noqa: SLF001

    def __init__(self, host: Host, assignment: Assignment) -> None:
        self._host, self._assignment = host, assignment
        self._episode = Episode(host, assignment)

    @property
    def waits(self) -> list[Wait]:
        return self._episode._waits or [Wait(self._episode._idle_since, CODE)]

    async def play(self, play: Play, prefix: Prefix | None) -> Prefix | EpisodeError:
        """Gives the finished call, or the error. `prefix` is what the capture holds of it."""
        capture, call_id = self._host.worker.capture, self._assignment.call_id
        error = await self._episode._run(play, prefix, None)
        if isinstance(error, _SecondReplayError):
            first, self._episode = self._episode, Episode(self._host, self._assignment)
            error = await self._episode._run(play, capture.prefix(call_id), first)
        if error is None or isinstance(error, DroppedWorkError):
            return error or capture.prefix(call_id)
        kind = SpentError if user_code.stems_from(error, self._episode._replayed_errors) else EpisodeError
        # The text has the traceback, since the error itself may not survive a trip between processes.
        message = f"episode {call_id!r} failed: {error}\n\n{''.join(traceback.format_exception(error))}"
        failure = (ReplayError if isinstance(error, ReplayError) else kind)(message)
        failure.__cause__ = error
        return failure
