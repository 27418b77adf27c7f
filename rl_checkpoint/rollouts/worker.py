"""`RolloutWorker`, the user's base class, and the runner that plays a pool's episodes on its event loop."""

import asyncio
import heapq
import sys
from collections.abc import Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NamedTuple

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.checkpoint.sources import source_files
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.errors import EngineError, EpisodeError, InvalidTypeError, InvalidValueError, WeightsError
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.rollouts.environment import Leftovers, Owner
from rl_checkpoint.rollouts.episode import TURN, Assignment, EpisodeRun, Host, Play
from rl_checkpoint.rollouts.processes import Processes
from rl_checkpoint.rollouts.user_code import code_of, result_of

LONGEST_WAITS = 5
"""How many waiting episodes a report names."""


class RolloutWorker:
    """Derive from this, and write `open_engine` and `load_weights`. The class may also be a Ray actor's."""

    tokenizer: Any = None
    """Set it, and turns get their text."""
    engine: Any = None
    """What `open_engine` returned."""

    def __init__(self, spec: CaptureSpec) -> None:
        if "ray" in sys.modules:  # It may be an actor, whose capture must answer the driver.
            from rl_checkpoint.cluster import CaptureActor

            self.capture = CaptureActor(spec).capture
        else:
            self.capture = spec.open()
        self.__runner = EpisodeRunner(self)

    async def open_engine(self) -> Any:
        """Returns an engine on `self.capture` with the weights of step 0, or a context that gives one."""
        raise NotImplementedError(f"{type(self).__name__} must define open_engine")

    async def load_weights(self, weights: Any) -> None:
        """Gives the engine what was passed to `RolloutPool.update_weights`. Its calls wait meanwhile."""
        raise NotImplementedError(f"{type(self).__name__} must define load_weights")

    async def answer_pool(self, request: str, *arguments: Any) -> Any:
        """How the pool reaches this worker. It is not for users."""
        try:
            runner = self.__runner
        except AttributeError:
            raise InvalidValueError(f"{type(self).__name__} must call super().__init__(spec)") from None
        return await getattr(runner, request)(*arguments)


class News(NamedTuple):
    """What a worker has to tell its pool."""

    outcomes: list[tuple[str, Prefix | EpisodeError]]
    """The episodes that have ended, by their calls' ids."""
    needs_weights: bool
    """Whether its episodes are waiting for the right weights."""
    modules: dict[str, str]
    """The user's modules that it has newly found its episodes to use, each with its path."""


class Waiting(NamedTuple):
    """An episode, and what it has been waiting for."""

    seconds: float
    call_id: str
    kind: str
    name: str


class Status(NamedTuple):
    """A worker's answer to the question whether it makes progress."""

    stalled_for: float
    """How long its engine has given no token while turns were waiting."""
    waiting: list[Waiting]
    """For each kind of wait, the episodes that have waited longest."""


class EpisodeRunner:
    """Each public method is a request of the pool's."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._capture: Capture = worker.capture
        self._tasks: set[asyncio.Task[None]] = set()
        self._playing: dict[str, tuple[EpisodeRun, asyncio.Task[None]]] = {}
        self._news = News([], False, {})
        self._has_news = asyncio.Event()
        self._code_met: set[int] = set()
        self._engine = AsyncExitStack()
        self._pause = AsyncExitStack()
        self._has_asked_for_weights = False
        self._tokens_seen = 0
        self._seen_at = 0.0
        """When the engine's count of tokens was last looked at, or it was let go on after a pause."""
        self._stalled_for = 0.0
        self._is_paused = False

    async def start(self, play: Play, owner: Owner, probe: Mapping[str, Any] | None) -> None:
        """With the sampling settings `probe`, it returns only once the engine has given a token."""
        self._play_episode = play
        self._host = Host(self._worker, self._ask_for_weights, self._note_code, Leftovers(owner), Processes())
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
            with suppress(WeightsError, InvalidValueError):  # A refusal is an answer too.
                await engine.generate(call_id)
            self._capture.release(call_id)

    async def status(self) -> Status:
        now = asyncio.get_running_loop().time()
        by_kind: dict[str, list[Waiting]] = {}
        for call_id, (run, _) in self._playing.items():
            for wait in run.waits:
                by_kind.setdefault(wait.kind, []).append(Waiting(now - wait.since, call_id, *wait[1:]))
        longest = {kind: heapq.nlargest(LONGEST_WAITS, waits) for kind, waits in by_kind.items()}
        tokens = self._worker.engine.tokens_generated
        if tokens != self._tokens_seen:
            self._stalled_for = 0
        elif TURN in longest and not self._is_paused:
            # It is added up, since turns with a short timeout take each other's place.
            self._stalled_for += min(longest[TURN][0].seconds, now - self._seen_at)
        self._tokens_seen, self._seen_at = tokens, now
        return Status(self._stalled_for, [wait for waits in longest.values() for wait in waits])

    async def fingerprint(self, expected: Mapping[str, Any] | None) -> Mapping[str, Any] | EngineError | None:
        """Checks a server's weights. An error is a value, so that it keeps its fields on Ray."""
        self._has_asked_for_weights = False
        try:
            take = getattr(self._worker.engine, "fingerprint", None)
            return await take(expected) if take else None
        except EngineError as error:
            return error

    async def take_fingerprint(self, like: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """That of an engine in this process, whose weights need no check but for catching up."""
        take = getattr(self._worker.engine, "take_fingerprint", None)
        return await take(like) if take else None

    async def replace(self, prefixes: Iterable[Prefix]) -> None:
        """Holds these calls, which are not being played, in place of any older copies."""
        live = set(self._capture.calls())
        for prefix in prefixes:
            if prefix.call_id in live:
                self._capture.release(prefix.call_id)
            self._capture.resume(prefix)

    async def play(self, assignments: Sequence[Assignment], dead_workers: Collection[str]) -> None:
        self._host.leftovers.note_dead(dead_workers)
        for assignment in assignments:
            call_id, earlier = assignment.call_id, assignment.earlier
            self._note_code(assignment.task)
            prefix = CallFinder(self._capture, {call_id: earlier} if earlier else None).find(call_id)
            run = EpisodeRun(self._host, assignment)
            self._playing[call_id] = run, self._spawn(self._play(run, assignment, prefix))

    async def news(self) -> News:
        """Waits until there is some."""
        await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, News([], False, {})
        return news

    async def release(self, call_ids: Sequence[str]) -> None:
        """Releases calls once they are in the sink, so that they roll forward whole if this step is lost.

        An episode that is still being played is stopped first.
        """
        stopping = [self._playing.pop(call_id)[1] for call_id in call_ids if call_id in self._playing]
        for task in stopping:
            task.cancel()

        async def release() -> None:
            await asyncio.gather(*stopping, return_exceptions=True)
            for call_id in call_ids:
                with suppress(InvalidValueError):  # It had not begun, or the capture has been closed.
                    await self._capture.until_saved(call_id)
                    self._capture.release(call_id)

        self._spawn(release())

    async def pause(self, version: int) -> None:
        self._is_paused = True
        # After an update that failed on another worker, this one is still paused, and must stay so.
        await self._pause.__aexit__(EpisodeError, EpisodeError("the weight update failed"), None)
        await self._pause.enter_async_context(self._worker.engine.weight_update(version))

    async def load(self, weights: Any) -> None:
        """Meanwhile it saves the old weights' last tokens. In a pass with newer ones, they would be lost."""
        saving = asyncio.ensure_future(self._capture.acut(config.UPDATE_CUT_TIMEOUT))
        await asyncio.sleep(0)
        try:
            await result_of(self._worker.load_weights(weights))
            if hasattr(self._worker.engine, "weights_loaded"):  # Its server may die while others still load.
                await self._worker.engine.weights_loaded()
        finally:
            await saving

    async def go_on(self) -> None:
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
        self._host.processes.close()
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
            self._news = self._news._replace(needs_weights=True)
            self._has_news.set()

    def _note_code(self, value: Any) -> None:
        """Tells the pool which files a function, an environment or a kind of task runs."""
        if (code := code_of(value)) not in self._code_met:
            self._code_met.add(code)
            files = source_files([value], self._worker)
            self._news.modules.update({module: min(paths) for module, paths in files.items()})
            self._has_news.set()

    async def _play(self, run: EpisodeRun, assignment: Assignment, prefix: Prefix | None) -> None:
        outcome = await run.play(assignment.play or self._play_episode, prefix)
        self._playing.pop(assignment.call_id, None)
        self._news.outcomes.append((assignment.call_id, outcome))
        self._has_news.set()
