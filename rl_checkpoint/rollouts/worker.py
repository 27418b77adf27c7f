"""The worker's side of a pool: `RolloutWorker`, which users derive from, and its `EpisodeRunner`.

The runner plays episodes as tasks on the worker's event loop, and answers the requests that the pool sends
through `worker_set.py`.
"""

import asyncio
import heapq
import sys
from collections.abc import Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NamedTuple

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.checkpoint.handles import CaptureSpec
from rl_checkpoint.checkpoint.sources import source_files
from rl_checkpoint.errors import EngineError, EpisodeError, InvalidTypeError, InvalidValueError, WeightsError
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.rollouts.environment import EnvironmentOwner, EnvironmentTracker
from rl_checkpoint.rollouts.episode import TURN, EpisodeAssignment, EpisodeRun, Play, WorkerServices
from rl_checkpoint.rollouts.user_code import StepProcesses, code_of, result_of

LONGEST_WAITS = 5
"""How many waiting episodes a warning or an error names."""


class RolloutWorker:
    """The base class of a pool's workers. Each worker has an inference engine, and plays episodes on it.

    Derive from it, and define `open_engine` and `load_weights`. Either may be `async` or not. The subclass
    may be made a Ray actor. An `__init__` of your own takes the spec first, and passes it on.

    Args:
        spec: The spec of the worker's capture, which the pool passes.

    Attributes:
        capture: The `Capture` that holds the calls of the worker's episodes.
        engine: The engine that `open_engine` has returned.
        tokenizer: Set it to the model's tokenizer, and each `Turn` gets its `text`.
    """

    tokenizer: Any = None
    engine: Any = None

    def __init__(self, spec: CaptureSpec) -> None:
        if "ray" in sys.modules:  # The worker may be an actor, whose capture must answer the trainer.
            from rl_checkpoint.cluster import CaptureActor

            self.capture = CaptureActor(spec).capture
        else:
            self.capture = spec.open()
        self.__runner = EpisodeRunner(self)

    async def open_engine(self) -> Any:
        """Creates the worker's engine, with the weights of step 0. The pool calls it once, at the start.

        Returns:
            An engine that was made with `self.capture`, or an async context manager that yields one. The pool
            enters the context, and leaves it when the pool closes.

        Raises:
            NotImplementedError: The subclass has not defined this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define open_engine")

    async def load_weights(self, weights: Any) -> None:
        """Gives the engine new weights. The engine's calls are paused meanwhile.

        Args:
            weights: What the trainer passed to `RolloutPool.update_weights`, such as a state dict or a path.

        Raises:
            NotImplementedError: The subclass has not defined this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define load_weights")

    async def answer_pool(self, request: str, *arguments: Any) -> Any:
        """Calls the `EpisodeRunner` method named `request`. This is the pool's entry point, and not for
        users.
        """
        try:
            runner = self.__runner
        except AttributeError:
            raise InvalidValueError(f"{type(self).__name__} must call super().__init__(spec)") from None
        return await getattr(runner, request)(*arguments)


class WorkerEvents(NamedTuple):
    """What has happened on a worker since the pool last asked."""

    outcomes: list[tuple[str, Prefix | EpisodeError]]
    """The episodes that have ended: each call's id, and the finished call or the error."""
    needs_weights: bool
    """Whether its episodes are waiting for the right weights."""
    modules: dict[str, str]
    """The user's modules that episodes have newly been found to use, each with its path."""


class WaitingEpisode(NamedTuple):
    """An episode, with what it is waiting for and for how many seconds. It sorts by the seconds."""

    seconds: float
    call_id: str
    kind: str
    name: str


class WorkerStatus(NamedTuple):
    """A worker's answer to the pool's health check."""

    stalled_for: float
    """How long its engine has given no token while turns were waiting."""
    waiting: list[WaitingEpisode]
    """For each kind of wait, the episodes that have waited longest."""


class EpisodeRunner:
    """Plays a pool's episodes on a worker. Each public method is a request that the pool can send."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._capture: Capture = worker.capture
        self._tasks: set[asyncio.Task[None]] = set()
        self._playing: dict[str, tuple[EpisodeRun, asyncio.Task[None]]] = {}
        self._events = WorkerEvents([], False, {})
        self._has_events = asyncio.Event()
        self._reported_code: set[int] = set()
        """The ids of the functions and classes whose source files have been reported."""
        self._engine = AsyncExitStack()
        self._pause = AsyncExitStack()
        """Holds the engine's `weight_update` block open from `pause` until `resume`."""
        self._has_asked_for_weights = False
        self._tokens_seen = 0
        self._seen_at = 0.0
        """When the engine's count of tokens was last read, or when the engine last resumed after a pause."""
        self._stalled_for = 0.0
        self._is_paused = False

    async def start(self, play: Play, owner: EnvironmentOwner, probe: Mapping[str, Any] | None) -> None:
        """Opens the engine.

        If `probe` gives sampling settings, it returns only once the engine has generated a token with them.
        The pool asks this of the replacement for a stalled worker.
        """
        self._play_episode = play
        self._services = WorkerServices(
            self._worker, self._ask_for_weights, self._note_code, EnvironmentTracker(owner), StepProcesses()
        )
        engine = await result_of(self._worker.open_engine())
        if isinstance(engine, AbstractAsyncContextManager):
            engine = await self._engine.enter_async_context(engine)
        if getattr(engine, "capture", None) is not self._capture:
            raise InvalidTypeError("open_engine must return an engine that was made with self.capture")
        self._worker.engine = engine
        self._note_code(play)
        if probe is not None:
            call_id = f"probe-{owner.worker}"
            self._capture.begin(call_id, [1], max_new_tokens=1, sampling=probe)
            with suppress(WeightsError, InvalidValueError):  # A refusal also shows that the engine is alive.
                await engine.generate(call_id)
            self._capture.release(call_id)

    async def status(self) -> WorkerStatus:
        """Reports for how long the engine has been stalled, and which episodes have waited longest."""
        now = asyncio.get_running_loop().time()
        by_kind: dict[str, list[WaitingEpisode]] = {}
        for call_id, (run, _) in self._playing.items():
            for wait in run.waits:
                waiting = WaitingEpisode(now - wait.since, call_id, wait.kind, wait.name)
                by_kind.setdefault(wait.kind, []).append(waiting)
        longest = {kind: heapq.nlargest(LONGEST_WAITS, waits) for kind, waits in by_kind.items()}
        tokens = self._worker.engine.tokens_generated
        if tokens != self._tokens_seen:
            self._stalled_for = 0
        elif TURN in longest and not self._is_paused:
            # The stall is summed over checks, because turns with a short timeout keep replacing each other.
            self._stalled_for += min(longest[TURN][0].seconds, now - self._seen_at)
        self._tokens_seen = tokens
        self._seen_at = now
        return WorkerStatus(self._stalled_for, [wait for waits in longest.values() for wait in waits])

    async def fingerprint(self, expected: Mapping[str, Any] | None) -> Mapping[str, Any] | EngineError | None:
        """Returns the fingerprint of a server's weights, checked against `expected`. None means no server.

        An `EngineError` is returned and not raised, so that it keeps its type and fields on Ray. A server
        that cannot score gives None too.
        """
        self._has_asked_for_weights = False
        try:
            take = getattr(self._worker.engine, "fingerprint", None)
            return await take(expected) if take else None
        except EngineError as error:
            return error

    async def take_fingerprint(self, like: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Returns the fingerprint of an engine in this process, on the probe of `like`, if it can give one.

        Such an engine's weights cannot change unnoticed, so only catching up needs this.
        """
        take = getattr(self._worker.engine, "take_fingerprint", None)
        return await take(like) if take else None

    async def replace(self, prefixes: Iterable[Prefix]) -> None:
        """Resumes these calls in the capture, in place of any older copies. None of them may be playing."""
        live = set(self._capture.calls())
        for prefix in prefixes:
            if prefix.call_id in live:
                self._capture.release(prefix.call_id)
            self._capture.resume(prefix)

    async def play(self, assignments: Sequence[EpisodeAssignment], dead_workers: Collection[str]) -> None:
        """Starts these episodes. `dead_workers` are the ids of workers whose sandboxes should be removed."""
        self._services.environments.note_dead(dead_workers)
        for assignment in assignments:
            call_id = assignment.call_id
            earlier = assignment.earlier
            self._note_code(assignment.task)
            prefix = CallFinder(self._capture, {call_id: earlier} if earlier else None).find(call_id)
            run = EpisodeRun(self._services, assignment)
            self._playing[call_id] = run, self._spawn(self._play(run, assignment, prefix))

    async def next_events(self) -> WorkerEvents:
        """Waits until something has happened, and returns all events since the last request."""
        await self._has_events.wait()
        self._has_events.clear()
        events = self._events
        self._events = WorkerEvents([], False, {})
        return events

    async def release(self, call_ids: Sequence[str]) -> None:
        """Stops any of these episodes that is still playing, and releases their calls in the background.

        Each call is released only once it is durable, so that a restart which has lost this training step
        finds the whole call.
        """
        stopping = [self._playing.pop(call_id)[1] for call_id in call_ids if call_id in self._playing]
        for task in stopping:
            task.cancel()

        async def release() -> None:
            await asyncio.gather(*stopping, return_exceptions=True)
            for call_id in call_ids:
                with suppress(InvalidValueError):  # The call never began, or the capture has been closed.
                    await self._capture.until_saved(call_id)
                    self._capture.release(call_id)

        self._spawn(release())

    async def pause(self, version: int) -> None:
        """Pauses the engine for an update to `version`. `load` and `resume` follow."""
        self._is_paused = True
        # After an update that failed on another worker, this worker is still paused. Leaving the old block
        # with an error keeps it so.
        await self._pause.__aexit__(EpisodeError, EpisodeError("the weight update failed"), None)
        await self._pause.enter_async_context(self._worker.engine.weight_update(version))

    async def load(self, weights: Any) -> None:
        """Calls the user's `load_weights`, and meanwhile saves the last tokens of the old weights.

        A restart drops any cut or background save that holds tokens of lost weights. So the old tokens must
        not share one with the new tokens.
        """
        saving = asyncio.ensure_future(self._capture.acut(config.UPDATE_CUT_TIMEOUT))
        await asyncio.sleep(0)
        try:
            await result_of(self._worker.load_weights(weights))
            # The engine is told now, because its server may die while other workers are still loading.
            if hasattr(self._worker.engine, "weights_loaded"):
                await self._worker.engine.weights_loaded()
        finally:
            await saving

    async def resume(self) -> None:
        """Ends the weight update, and lets the episodes continue."""
        await self._pause.aclose()
        self._is_paused = False
        self._seen_at = asyncio.get_running_loop().time()

    async def stop(self, timeout: float) -> None:
        """Stops every episode, saves what they have, and closes their environments and the engine."""
        for _, task in self._playing.values():
            task.cancel()
        if self._playing:  # A turn gets tokens until the cancellation has reached it.
            await asyncio.wait(
                [task for _, task in self._playing.values()], timeout=min(config.GRACE, timeout / 2)
            )
        await self._capture.acut(timeout)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout / 2)
        self._services.processes.close()
        await self._engine.aclose()
        self._capture.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _ask_for_weights(self) -> None:
        if not self._has_asked_for_weights:
            self._has_asked_for_weights = True
            self._events = self._events._replace(needs_weights=True)
            self._has_events.set()

    def _note_code(self, value: Any) -> None:
        """Reports the source files of a function, an environment or a task's type to the pool, once each."""
        if (code := code_of(value)) not in self._reported_code:
            self._reported_code.add(code)
            files = source_files([value], self._worker)
            self._events.modules.update({module: min(paths) for module, paths in files.items()})
            self._has_events.set()

    async def _play(self, run: EpisodeRun, assignment: EpisodeAssignment, prefix: Prefix | None) -> None:
        outcome = await run.play(assignment.play or self._play_episode, prefix)
        self._playing.pop(assignment.call_id, None)
        self._events.outcomes.append((assignment.call_id, outcome))
        self._has_events.set()
