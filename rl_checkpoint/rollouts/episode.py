"""`Episode`: the handle through which a user's `play` function generates turns and calls tools.

All turns of an episode are one *call* in the worker's capture. A *step* is a recorded call of a user's
function, such as a tool. Turns and steps each get an entry in the episode's journal (`journal.py`). After a
restart, `play` is *replayed*: it runs again from the top, and the journal answers the turns and steps that
had ended. `EpisodeRun` is how a worker plays an episode.

Invariants:

1. A recorded turn or step returns what it returned the first time.
2. A step with side effects starts only when everything before it is durable. So if it has to run again, it
   has the same arguments and idempotency key. If a restart has dropped durable work, the episode starts over
   instead.
3. A step that waits for durability never triggers a save. Saves triggered by finished turns would keep short
   answers more often than long ones, and so bias training.
4. A failure of the infrastructure cancels `play`, so that no `except` clause can turn it into a reward.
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
from rl_checkpoint.rollouts.environment import Environment, EnvironmentTracker, MethodCall, class_of
from rl_checkpoint.rollouts.journal import HAS_EFFECTS, RESULT, Journal, JournalEntry, has_ended
from rl_checkpoint.rollouts.user_code import StepProcesses
from rl_checkpoint.runtime import checks

Play = Callable[["Episode", Any], Awaitable[Any]]

# What an episode can be waiting for. These names appear in the pool's `longest_wait` metrics.
TURN = "turn"
WEIGHTS = "weights"
SAVE = "save"
STEP = "step"
ENVIRONMENT = "environment"
CODE = "code"

_CONTEXT_FULL = "context"
_REPLAYED_ERRORS = {kind.__name__: kind for kind in (StepError, InvalidValueError, InvalidTypeError)}
"""The recorded errors that a replay raises with their own type. Any other becomes an `EngineError`."""


class RecordedFailureError(EpisodeError):
    """The episode has failed because of an error that is in its journal, so every replay would fail too."""


class DroppedWorkError(EpisodeError):
    """The episode has steps with side effects, and a restart may have dropped the record of some that ran."""


class _SecondReplayError(Exception):
    """Ends a first replay so that a second can be compared with it. `bound.SkippedSteps` explains why."""


@dataclass(frozen=True)
class Turn:
    """What the policy generated in one turn of an episode.

    Attributes:
        token_ids: The generated tokens, the end token included.
        text: Their text without special tokens, or None if the worker has no `tokenizer`.
        finish_reason: The engine's reason, such as "stop" or "length", or "context" if the model's context is
            full.
        start: The index of the turn's first token in the response of the episode's call.
    """

    token_ids: list[int]
    text: str | None
    finish_reason: str
    start: int


class EpisodeAssignment(NamedTuple):
    """An episode that the pool asks a worker to play."""

    call_id: str
    sample: int
    task: Any
    earlier: Prefix | None
    """The stored call to resume. It is None if the call is new, or is already in the worker's capture."""
    sampling: Mapping[str, Any]
    run_id: str
    """The run's random id, which keeps the idempotency keys of different runs apart."""
    follows_dropped_work: bool
    """Whether a restart has dropped work that this episode may have done."""
    play: Play | None = None
    """The function to play, if it is not the pool's own. An evaluation may have another."""


class WorkerServices(NamedTuple):
    """What a worker provides to all its episodes."""

    worker: Any
    ask_for_weights: Callable[[], None]
    """Tells the pool that the worker's server has the wrong weights."""
    note_code: Callable[[Any], None]
    """Reports a function or class that an episode uses, so that its source joins the job's identity."""
    environments: EnvironmentTracker
    processes: StepProcesses


class OngoingWait(NamedTuple):
    """Something that an episode is waiting for now, which the pool reports when episodes hang."""

    since: float
    """When the wait began, by the clock of the worker's event loop."""
    kind: str
    name: str = ""
    """The name of the step or environment, if the wait is for one."""


@dataclass(frozen=True)
class _EnvironmentMethod:
    """A method of an environment as `play` sees it. Calling it runs a step."""

    episode: "Episode"
    environment: Environment
    name: str

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Awaitable[Any]:
        return self.episode.step(partial(self, **keywords), *arguments)


class _EnvironmentProxy:
    """The object that `episode.environment` yields. Each attribute is a method whose calls are steps."""

    def __init__(self, episode: "Episode", environment: Environment) -> None:
        self.__episode = episode
        self.__environment = environment

    def __getattr__(self, name: str) -> _EnvironmentMethod:
        kind = self.__environment.kind
        if name.startswith("__") or (isinstance(kind, type) and not callable(getattr(kind, name, None))):
            raise AttributeError(
                f"{self.__environment.name} has no method {name!r}, and only calls are recorded"
            )
        return _EnvironmentMethod(self.__episode, self.__environment, name)


def _cancel_again(task: asyncio.Task[Any]) -> None:
    """Delivers a cancellation that `Episode._until_prepared` has put off."""
    if task.cancelling():  # Otherwise the task has left the `asyncio.timeout` block that cancelled it.
        task.uncancel()
        task.cancel()


def _copy_if_plain(value: Any) -> Any:
    return deepcopy(value) if plain_data.digest_if_plain(value) else value


class Episode:
    """The handle that `play(episode, task)` gets, to generate turns and to call tools.

    After a restart or a worker's death, `play` runs again from the top. Turns and steps that had ended return
    at once with their recorded results, and an interrupted turn continues from its last durable token. So
    `play` must depend only on its task and on what these methods return. Put randomness, clocks and I/O into
    steps.

    The pool creates episodes. A failure of the engine or of a sandbox is not raised in `play`: it cancels
    `play`, and `RolloutPool.take` raises an `EpisodeError`.

    Attributes:
        id: The id of the call that holds all the episode's turns.
        sample: The episode's index in its group.
        worker: The `RolloutWorker` that plays it, for its tokenizer or a client that it holds.
    """

    _journal: Journal
    _skipped: bound.SkippedSteps

    def __init__(self, services: WorkerServices, assignment: EpisodeAssignment) -> None:
        self.id = assignment.call_id
        self.sample = assignment.sample
        self.worker = services.worker
        self._services = services
        self._assignment = assignment
        self._capture: Capture = services.worker.capture
        self._is_generating = False
        self._is_over = False
        self._has_run_new_entry = False
        """Whether the replay is over, so that a turn or step has really run."""
        self._turns = 0
        self._finish_reason = "stop"
        self._turn_settings: list[Any] = []
        """Each turn's own limit and sampling settings, which are written as one list at the episode's end."""
        self._environments: list[Environment] = []
        self._replayed_errors: list[BaseException] = []
        self._busy: set[asyncio.Task[Any]] = set()
        """The tasks that are inside a turn or a step."""
        self._loop = asyncio.get_running_loop()
        self._fatal: asyncio.Future[BaseException] = self._loop.create_future()
        """Gets the error that ends the episode whatever `play` catches."""
        self._waits: list[OngoingWait] = []
        self._idle_since = self._loop.time()

    async def generate(
        self,
        token_ids: Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Turn:
        """Appends tokens that the policy did not generate, and has the policy generate a turn after them.

        Args:
            token_ids: At least one token id. For the first turn, they are the prompt. For a later turn, they
                are only what is new, such as a tool's output, and get a loss mask of 0.
            max_tokens: The most tokens to generate in this turn. By default only the context limits it.
            sampling: Settings that override keys of the pool's `sampling` for this turn.
            **options: Further keywords of the engine's `generate`, such as `priority`.

        Returns:
            The turn. If `token_ids` leave no room for an answer, they are not appended, and this turn and all
            later ones are empty, with the finish reason "context".

        Raises:
            ValueError: `token_ids` is empty or a string, another turn of this episode is under way, or the
                first turn's prompt fills the context.
            ReplayError: A replay has taken another path than the recorded one. Catching it does not help.
            TimeoutError: This is the replay of a turn that was cancelled, and nothing has cancelled it again.
        """
        if isinstance(token_ids, str) or not (ids := np.asarray(token_ids).tolist()):
            raise InvalidValueError("a turn needs a list of token ids to follow, and it must not be empty")
        if self._is_generating:
            raise InvalidValueError("an episode has one turn at a time")
        self._is_generating = True
        self._turns += 1
        play = partial(self._play_turn, ids, max_tokens=max_tokens, sampling=sampling, **options)
        try:
            _, entry = await self._run_or_replay("generate", [[self._turns, ids]], play, self._note_turn)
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
        """Calls a function, such as a tool, and records its result so that a replay need not call it again.

        The step runs again only if a kill or a failure came before its result was durable. If the function
        has a parameter `idempotency_key`, it gets a key that is the same on such a repeat.

        Args:
            function: The function to call. One that is not `async` runs in a thread of its own. Bind any
                argument that is not plain data with `functools.partial`.
            *arguments: Its positional arguments. They must be plain data: None, booleans, numbers, strings,
                bytes, and lists and dicts of those.
            pure: Whether the function has no side effects. Any other step first waits until all that came
                before it is durable, which takes up to one streaming interval.
            timeout: The most seconds that the function may take, not counting that wait. None is no limit. A
                thread cannot be stopped, and runs on after the timeout.
            process: Whether to run the function on the main thread of another process, which a timeout kills.
            **keywords: Its keyword arguments, which must be plain data too.

        Returns:
            A copy of the function's result, which must be plain data. Tuples, arrays and tensors become
            lists.

        Raises:
            StepError: The function has raised an error or timed out. If it raises `InfrastructureError`, the
                whole episode fails instead.
            TypeError: `function` is not callable, or an argument or the result is not plain data.
            ValueError: `timeout` is negative, the episode's results are too large to store, or `process` is
                set for a method of an environment or without the extra `process`.
            ReplayError: A replay has taken another path than the recorded one. Catching it does not help.
            TimeoutError: This is the replay of a step that was cancelled, and nothing has cancelled it again.
        """
        if not callable(function):
            raise InvalidTypeError(
                f"a step takes a function, and then its arguments, not {checks.shown(function)}"
            )
        seconds = checks.seconds("timeout", timeout)
        call = partial(function, *arguments, **keywords)
        if isinstance(call.func, _EnvironmentMethod):
            if process:
                raise InvalidValueError("a method of an environment cannot run in another process")
            return await self._step_in_environment(call.func, call.args, call.keywords, seconds)
        name = user_code.name_of(function)
        values = bound.values_of(function, arguments, keywords)
        hashes = bound.hashes_of(bound.values_of(function))
        self._services.note_code(function)
        if not pure:
            self._check_for_dropped_work()
            self._journal.note(HAS_EFFECTS, True)

        def skip(entry_id: str, entry: JournalEntry) -> None:
            if not pure:
                self._skipped.skip(entry_id, entry, values, hashes)

        async def run(entry_id: str, entry: JournalEntry) -> None:
            self._skipped.check(name, values)
            if self._journal.is_begun and not pure:
                self._journal.write()
                with self._waiting(SAVE, name):
                    await self._capture.until_saved(self.id)
            keyed = user_code.with_keyword(call, "idempotency_key", partial(self._idempotency_key, entry_id))
            before = {} if pure else bound.states_of(values)
            with self._waiting(STEP, name):
                if process:
                    outcome = await self._services.processes.run(keyed, seconds)
                else:
                    outcome = await user_code.with_timeout(seconds, user_code.run_without_blocking(keyed))
            # A replay that skips this step must know which objects it has mutated.
            if before and (after := bound.states_of(values)) != before:
                entry["changed"] = [path for path in before if before[path] != after[path]]
            self._end_step(entry_id, entry, outcome)

        # Format 1 of the journal did not count a partial's arguments as part of a step's identity.
        data = bound.bound_data(function) if self._journal.format > 1 else []
        identity = [arguments, keywords, data] if keywords or data else [arguments]
        _, entry = await self._run_or_replay(name, identity, run, skip, hashes)
        return plain_data.loaded(entry["result"])

    @asynccontextmanager
    async def environment(
        self, kind: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> AsyncIterator[Any]:
        """Opens a sandbox that is rebuilt after a restart. Use it in `async with`.

        A replay creates the sandbox only when a new method call needs it. It restores the last snapshot, if
        the class has `snapshot` and `restore`, and runs the later recorded calls again. The sandbox's
        `close`, if it has one, is called when the block ends.

        Args:
            kind: The sandbox's class, or a function or class method that returns the sandbox. It may be
                `async`.
            *arguments: Positional arguments for `kind`. Those that are plain data must be the same in a
                replay.
            **keywords: Keyword arguments for `kind`, under the same rule.

        Yields:
            A proxy for the sandbox. `await proxy.method(...)` calls that method as a step.

        Raises:
            TypeError: `kind` is not callable, or the class has only one of `snapshot` and `restore`.
            ReplayError: A replay has taken another path than the recorded one. Catching it does not help.
        """
        if not callable(kind):
            raise InvalidTypeError(
                f"environment takes a class, and then its arguments, not {checks.shown(kind)}"
            )
        # The arguments are copied, because a replay may create the sandbox after `play` has mutated them.
        keywords = {name: _copy_if_plain(value) for name, value in keywords.items()}
        make = partial(kind, *map(_copy_if_plain, arguments), **keywords)
        is_new = False
        if isinstance(cls := class_of(make), type) and hasattr(cls, "snapshot") != hasattr(cls, "restore"):
            raise InvalidTypeError(f"{cls.__name__} needs both of snapshot and restore, or neither")
        self._services.note_code(kind)
        self._services.note_code(cls)

        async def enter(entry_id: str, entry: JournalEntry) -> None:
            nonlocal is_new
            is_new = True
            entry["result"] = None
            # The write is deferred, because it would begin the call, and the first turn's ids could then no
            # longer be its prompt.
            self._journal.end(entry_id, entry, is_urgent=False)

        entry_id, _ = await self._run_or_replay(
            user_code.name_of(kind), [ENVIRONMENT, bound.bound_data(make)], enter
        )
        environment = Environment(make, entry_id, self._journal, self._services.environments)
        self._environments.append(environment)
        if is_new:  # The sandbox starts up while the first turn is generated.
            environment.prepare()
        try:
            yield _EnvironmentProxy(self, environment)
            environment.drop_snapshot()
        finally:
            with self._waiting(ENVIRONMENT, f"{environment.name}.close"):
                await asyncio.shield(environment.close())

    async def _run_or_replay(
        self,
        name: str,
        identity: Sequence[object],
        run: Callable[[str, JournalEntry], Awaitable[None]],
        skip: Callable[[str, JournalEntry], None] = lambda entry_id, entry: None,
        hashes: bytes = b"",
    ) -> tuple[str, JournalEntry]:
        """Runs a turn or step, or replays it from the journal, and returns its entry's id and the entry.

        `name` and `identity` find the entry, and `hashes` decide between equal ones. `run` is called if the
        entry has no outcome yet. Otherwise `skip` is called, and a recorded error or cancellation is raised
        again.
        """
        task = asyncio.current_task()
        assert task is not None
        # A step in a `finally` block must not have side effects that the next replay knows nothing of.
        if self._is_over:
            raise asyncio.CancelledError
        self._busy.add(task)
        try:
            entry_id, entry = await self._journal.claim(name, identity, hashes)
            if not has_ended(entry):
                await self._run_entry(entry_id, entry, run)
                return entry_id, entry
            skip(entry_id, entry)
            try:
                if "cancelled" in entry:
                    await self._journal.until_cancelled(entry_id, entry)
                if "error" in entry:
                    raise _REPLAYED_ERRORS.get(entry["kind"], EngineError)(entry["error"])
            except (Exception, asyncio.CancelledError) as error:
                self._replayed_errors.append(error)
                raise
            return entry_id, entry
        finally:
            self._busy.discard(task)

    async def _run_entry(
        self, entry_id: str, entry: JournalEntry, run: Callable[[str, JournalEntry], Awaitable[None]]
    ) -> None:
        """Runs a turn or step that has no recorded outcome, and notes an error or a cancellation of it."""
        if not self._has_run_new_entry and self._skipped.needs_second_replay:
            self._abort(_SecondReplayError())
        self._has_run_new_entry = True
        self._journal.keep_failures()
        began = self._loop.time()
        try:
            await run(entry_id, entry)
        except (EngineError, InfrastructureError, ReplayError) as error:
            self._abort(error)
        except asyncio.CancelledError:
            self._journal.fail(entry_id, entry | {"cancelled": self._loop.time() - began})
            raise
        except Exception as error:
            entry.pop("result", None)
            self._journal.fail(entry_id, entry | {"error": str(error), "kind": type(error).__name__})
            raise

    async def _step_in_environment(
        self, method: _EnvironmentMethod, arguments: Any, keywords: dict[str, Any], seconds: float
    ) -> Any:
        """Calls a method of an environment as a step.

        The step does not wait for durability, because the sandbox dies with the job, and so do its effects.
        """
        environment = method.environment
        name = f"{environment.name}.{method.name}"
        copies = _copy_if_plain(arguments), _copy_if_plain(keywords)

        def call_at(entry_id: str) -> MethodCall:
            return MethodCall(method.name, *copies, partial(self._idempotency_key, entry_id))

        async def run(entry_id: str, entry: JournalEntry) -> None:
            await self._until_prepared(environment)
            with self._waiting(STEP, name):
                outcome = await environment.run(call_at(entry_id), entry, seconds)
            self._end_step(entry_id, entry, outcome)

        def skip(entry_id: str, entry: JournalEntry) -> None:
            environment.skip(call_at(entry_id), entry)

        identity = [environment.entry_id, arguments, keywords]
        _, entry = await self._run_or_replay(name, identity, run, skip)
        return plain_data.loaded(entry["result"])

    async def _until_prepared(self, environment: Environment) -> None:
        """Waits until the sandbox is created and rebuilt, without using up a timeout of the caller's.

        Such a timeout is meant for the method call. If a slow start or rebuild used it up, the policy would
        be blamed. So a cancellation that arrives during the wait is delivered later, when the call itself has
        had as much time.
        """
        preparing = environment.prepare()
        began = self._loop.time()
        allowed = math.inf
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

    def _end_step(self, entry_id: str, entry: JournalEntry, outcome: user_code.Outcome) -> None:
        """Records a step's result, or raises its error."""
        result, error = outcome
        if isinstance(error, InfrastructureError):
            raise error
        if error is not None:
            raise StepError(f"{entry['name']} raised {type(error).__name__}: {error}") from error
        entry["result"] = plain_data.stored(f"the result of {entry['name']}", result)
        self._journal.end(entry_id, entry)

    def _check_for_dropped_work(self) -> None:
        """Aborts an episode with side effects if a restart has dropped work that it may have done."""
        if self._assignment.follows_dropped_work:
            self._abort(DroppedWorkError())

    def _idempotency_key(self, entry_id: str) -> str:
        return plain_data.digest("a key", [self._assignment.run_id, self.id, entry_id])

    async def _play_turn(self, ids: list[int], entry_id: str, entry: JournalEntry, /, **options: Any) -> None:
        """Appends `ids` unless they were stored before a restart, and generates the turn to its end.

        Ids that leave no room for an answer are not appended, so a call always fits the model's context.
        """
        with self._waiting(TURN):
            limit = await self.worker.engine.context_length() or math.inf
        if "start" not in entry:
            for environment in self._environments:
                with self._waiting(ENVIRONMENT, f"{environment.name}.snapshot"):
                    await environment.take_snapshot()
            prefix = partial_prefix(self._capture, self.id) if self._journal.is_begun else None
            response_length = len(prefix.token_ids) if prefix else 0
            length = len(prefix.prompt_ids) + response_length if prefix else 0
            if self._finish_reason == _CONTEXT_FULL or length + len(ids) >= limit:
                if not length:
                    raise InvalidValueError(
                        f"its prompt of {len(ids):,} tokens fills the context of {limit:,}"
                    )
                entry |= {"start": response_length, "end": response_length, "finish_reason": _CONTEXT_FULL}
                return self._journal.end(entry_id, entry)
            start = response_length + len(ids) if prefix else 0
            # The engine rewrites its whole list of turn settings on every turn, which would take quadratic
            # space. So the list is emptied here, and each entry keeps its own settings until the episode
            # ends.
            emptied: dict[str, Any] = {TURNS: []} if self._turn_settings else {}
            self._journal.write({entry_id: entry | {"start": start}} | emptied, ids)
            entry["start"] = start
        began = self._loop.time()
        tokens = self.worker.engine.tokens_generated
        try:
            while (reason := await self._generate_once(**options)) == "abort":
                with self._waiting(WEIGHTS):
                    await asyncio.sleep(config.ENGINE_BACKOFF.first)
        except asyncio.CancelledError:
            waited = self._loop.time() - began
            # A timeout while the engine was stalled is not the policy's fault, and must not become a reward.
            if waited > config.GRACE and self.worker.engine.tokens_generated == tokens:
                self._abort(EngineError(f"a turn timed out, and the engine gave no token for {waited:.1f} s"))
            raise
        finally:
            prefix = partial_prefix(self._capture, self.id, [TURNS])
            if self._journal.format > 1 and prefix.metadata.get(TURNS):
                entry["settings"] = prefix.metadata[TURNS][-1]
                self._note_turn(entry_id, entry)
        is_full = reason == "length" and len(prefix.prompt_ids) + len(prefix.token_ids) >= limit
        entry |= {"end": len(prefix.token_ids), "finish_reason": _CONTEXT_FULL if is_full else reason}
        self._journal.end(entry_id, entry)

    def _note_turn(self, entry_id: str, entry: JournalEntry) -> None:
        """Collects the settings of a turn that was played or replayed."""
        if "settings" in entry:
            self._turn_settings.append(entry["settings"])

    async def _generate_once(self, **options: Any) -> str:
        """Asks the engine to continue the turn, and returns the finish reason.

        A server with the wrong weights counts as an abort, which the caller retries. The pool reloads the
        weights or reports the problem, and `play` never sees it.
        """
        try:
            with self._waiting(TURN):
                return str(await self.worker.engine.generate(self.id, keep_open=True, **options))
        except WeightsError:
            self._services.ask_for_weights()
            return "abort"
        except Exception as error:
            self._abort(error)

    def _text(self, before: list[int], new: list[int]) -> str | None:
        tokenizer = self.worker.tokenizer
        return tokenizer and text_after(partial(tokenizer.decode, skip_special_tokens=True), before, new)

    @contextmanager
    def _waiting(self, kind: str, name: str = "") -> Iterator[None]:
        self._waits.append(wait := OngoingWait(self._loop.time(), kind, name))
        try:
            yield
        finally:
            self._waits.remove(wait)
            self._idle_since = self._loop.time()

    def _abort(self, error: BaseException) -> NoReturn:
        """Ends the episode with an error that `play` cannot catch."""
        if not self._is_over:
            self._fatal.set_result(error)
            self._is_over = True
        raise asyncio.CancelledError

    async def _run(
        self, play: Play, prefix: Prefix | None, first_replay: "Episode | None"
    ) -> BaseException | None:
        """Plays the episode until it ends or fails, closes its environments, and returns the error, if any.

        `prefix` is what the capture holds of the call. `first_replay` is given in a second replay.
        """
        playing = asyncio.ensure_future(
            user_code.run_on_loop(partial(self._play, play, prefix, first_replay))
        )
        try:
            endings: list[asyncio.Future[Any]] = [playing, self._fatal]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await self._end(playing)
            await asyncio.gather(*(asyncio.shield(environment.close()) for environment in self._environments))
        return self._fatal.result() if self._fatal.done() else playing.result()[1]

    async def _play(self, play: Play, prefix: Prefix | None, first_replay: "Episode | None") -> None:
        """Runs `play` on a copy of the task, and finishes the call with its result."""
        task = self._assignment.task
        self._journal = Journal(self._capture, self.id, self._assignment.sampling, task, prefix)
        if HAS_EFFECTS in self._journal.recorded:
            self._check_for_dropped_work()
        if prefix is not None and prefix.finish_reason is not None:
            return
        copies: dict[int, Any] = {}
        task = deepcopy(task, copies)
        lasting = (
            [self.worker, *vars(self.worker).values(), *bound.values_of(play).values()] if prefix else []
        )
        self._skipped = bound.SkippedSteps(
            lasting, list(copies.values()), first_replay._skipped if first_replay else None
        )
        result = plain_data.stored("an episode's result", await play(self, task))
        if self._is_over:  # `play` has caught the cancellation that was meant to end it.
            return
        self._journal.check_all_replayed()
        await self._end()
        self._journal.keep_failures()
        self._journal.write({TURNS: self._turn_settings} if self._turn_settings else {})
        reason = "length" if self._finish_reason == _CONTEXT_FULL else self._finish_reason
        self._capture.append(self.id, [], [], finish_reason=reason, metadata={RESULT: result})

    async def _end(self, *others: asyncio.Future[Any]) -> None:
        """Cancels the turn and the steps that are under way, and lets no other start."""
        self._is_over = True
        tasks = {*self._busy, *others}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)


class EpisodeRun:
    """Plays one episode for a worker.

    This class holds the worker's side of an `Episode`, so that `Episode` has no public members but those
    meant for `play`.
    """

    # ruff: noqa: SLF001

    def __init__(self, services: WorkerServices, assignment: EpisodeAssignment) -> None:
        self._services = services
        self._assignment = assignment
        self._episode = Episode(services, assignment)

    @property
    def waits(self) -> list[OngoingWait]:
        """What the episode is waiting for. If it is in no turn or step, it is waiting for its own code."""
        return self._episode._waits or [OngoingWait(self._episode._idle_since, CODE)]

    async def play(self, play: Play, prefix: Prefix | None) -> Prefix | EpisodeError:
        """Plays the episode, and returns its finished call or the error that failed it.

        `prefix` is what the capture holds of the call, or None for a new episode.
        """
        capture = self._services.worker.capture
        call_id = self._assignment.call_id
        error = await self._episode._run(play, prefix, None)
        if isinstance(error, _SecondReplayError):
            first_replay = self._episode
            self._episode = Episode(self._services, self._assignment)
            error = await self._episode._run(play, capture.prefix(call_id), first_replay)
        if error is None or isinstance(error, DroppedWorkError):
            return error or capture.prefix(call_id)
        kind = EpisodeError
        if isinstance(error, ReplayError):
            kind = ReplayError
        elif user_code.stems_from(error, self._episode._replayed_errors):
            kind = RecordedFailureError
        # The message includes the traceback, because the original error may not survive pickling.
        message = f"episode {call_id!r} failed: {error}\n\n{''.join(traceback.format_exception(error))}"
        failure = kind(message)
        failure.__cause__ = error
        return failure
