"""`RolloutWorker`, the user's base class, and the runner that plays a pool's groups on its event loop."""

import asyncio
import sys
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NamedTuple

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.checkpoint.sources import source_files
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.errors import EngineError, EpisodeError, InvalidTypeError, InvalidValueError
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.rollouts.episode import Episode, Play, run_episode
from rl_checkpoint.rollouts.user_code import code_of, result_of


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
        self.__runner = GroupRunner(self)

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


class Assignment(NamedTuple):
    """A group to play. Its calls may be in the capture already, or in `earlier`, or nowhere yet."""

    number: int
    task: Any
    call_ids: list[str]
    earlier: Mapping[str, Prefix]


Outcome = tuple[int, list[Prefix] | BaseException]


class News(NamedTuple):
    """What a worker has to tell its pool."""

    outcomes: list[Outcome]
    """The groups that have ended."""
    needs_weights: bool
    """Whether its episodes are waiting for the right weights."""
    modules: dict[str, str]
    """The user's modules that it has newly found its episodes to use, each with its path."""


class GroupRunner:
    """Each public method is a request of the pool's."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._capture: Capture = worker.capture
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = News([], False, {})
        self._has_news = asyncio.Event()
        self._code_met: set[int] = set()
        self._engine = AsyncExitStack()
        self._pause = AsyncExitStack()
        self._has_asked_for_weights = False

    async def start(self, play: Play) -> None:
        self._play_episode = play
        engine = await result_of(self._worker.open_engine())
        if isinstance(engine, AbstractAsyncContextManager):
            engine = await self._engine.enter_async_context(engine)
        if getattr(engine, "capture", None) is not self._capture:
            raise InvalidTypeError("open_engine must return an engine that was made with self.capture")
        self._worker.engine = engine
        self._note_code(play)

    async def ping(self) -> None:
        pass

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

    async def play(self, assignments: Sequence[Assignment], run_id: str, sampling: Mapping[str, Any]) -> None:
        for assignment in assignments:
            self._note_code(assignment.task)
            finder = CallFinder(self._capture, assignment.earlier)
            prefixes = [finder.find(call_id) for call_id in assignment.call_ids]
            self._spawn(self._play(assignment, prefixes, run_id, sampling))

    async def news(self) -> News:
        """Waits until there is some."""
        await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, News([], False, {})
        return news

    async def release(self, call_ids: Sequence[str]) -> None:
        """Releases calls once they are in the sink, so that they roll forward whole if this step is lost."""

        async def release() -> None:
            for call_id in call_ids:
                with suppress(InvalidValueError):  # The capture has been closed.
                    await self._capture.until_saved(call_id)
                    self._capture.release(call_id)

        self._spawn(release())

    async def pause(self, version: int) -> None:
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

    async def stop(self, timeout: float) -> None:
        """Stops every episode, and saves what they have."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:  # A turn gets tokens until the cancellation has reached it.
            await asyncio.wait(self._tasks, timeout=min(config.GRACE, timeout / 2))
        await self._capture.acut(timeout)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._engine.aclose()
        self._capture.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _ask_for_weights(self, error: EngineError) -> None:
        if not self._has_asked_for_weights:
            self._has_asked_for_weights = True
            self._news = self._news._replace(needs_weights=True)
            self._has_news.set()

    def _note_code(self, value: Any) -> None:
        """Tells the pool which files a function, or a kind of task, runs."""
        if (code := code_of(value)) not in self._code_met:
            self._code_met.add(code)
            files = source_files([value], self._worker)
            self._news.modules.update({module: min(paths) for module, paths in files.items()})
            self._has_news.set()

    async def _play(
        self, assignment: Assignment, prefixes: list[Prefix | None], run_id: str, sampling: Mapping[str, Any]
    ) -> None:
        """An episode that fails leaves the others to end, so that none of their steps is run again."""
        episodes = [
            run_episode(
                Episode(
                    call_id, sample, self._worker, sampling, run_id, self._ask_for_weights, self._note_code
                ),
                self._play_episode,
                assignment.task,
                prefixes[sample],
            )
            for sample, call_id in enumerate(assignment.call_ids)
        ]
        errors = [error for error in await asyncio.gather(*episodes, return_exceptions=True) if error]
        outcome = errors[0] if errors else list(map(self._capture.prefix, assignment.call_ids))
        self._news.outcomes.append((assignment.number, outcome))
        self._has_news.set()
