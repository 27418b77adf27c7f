"""What the engines on a server share: the connection's lifetime, and knowing which weights the server has."""

import asyncio
import os
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self

from rl_checkpoint import Capture
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Delta, Driver, Submission
from rl_checkpoint.engines.model_facts import ModelFacts, decoder, media_of_tokenizer, token_ids
from rl_checkpoint.errors import (
    EngineError,
    InvalidTypeError,
    InvalidValueError,
    TransientError,
    WeightsChangedError,
    WeightsError,
)
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.runtime import checks
from rl_checkpoint.weights.leases import Evidence, Lease, Leases
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.versions import Versions
from rl_checkpoint.weights.view import AGREES, RESTARTED, View
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire.client import Client, RefusedError
from rl_checkpoint.wire.streams import Piece, Stream, parsing

RouteShape = bool | tuple[int, int]
"""Whether to record expert routes. `(layers, experts per token)` also gives the shape, which SGLang omits."""

_ROUNDING = 1e-3
_KEY_VARIABLE = "OPENAI_API_KEY"
_HINTS = {
    401: f"check {_KEY_VARIABLE}",
    403: f"check {_KEY_VARIABLE}",
    404: "check that the URL ends in /v1, and the model's name",
}


class ServerEngine(StreamingEngine):
    """The base class of the engines on the server at `root`. Use it in `async with`."""

    _follows_labels = False
    """Whether the server's own label is the policy version, so that updates may go around the engine."""
    _adapter: str | None = None
    """The LoRA adapter that the model's name selects, for calls that name none."""

    def __init__(
        self,
        root: str,
        capture: Capture,
        *,
        tokenizer: Any,
        routes: RouteShape,
        timeout: float,
        **options: Any,
    ) -> None:
        super().__init__(capture, **options)
        if not isinstance(routes, bool):
            if not isinstance(routes, tuple | list) or len(routes) != 2:
                raise InvalidTypeError(
                    f"routes must be a bool or (layers, experts per token), not {routes!r}"
                )
            routes = checks.whole_number("layers", routes[0], 1), checks.whole_number("experts", routes[1], 1)
        if not 0 < checks.seconds("timeout", timeout) < 2**32:
            raise InvalidValueError(f"timeout must be above 0 and finite, not {timeout}")
        key = os.environ.get(_KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidValueError(f"{_KEY_VARIABLE} holds characters that no key has")
        self._root = root.removesuffix("/v1")
        self._credential = key and f"Bearer {key}"
        self._routes = routes
        self._timeout = timeout
        self._is_open = self._are_loaded = False
        self._last_driver: Driver | None = None
        self._facts = ModelFacts(
            eos_token_ids=token_ids(getattr(tokenizer, "eos_token_id", None)),
            decode=decoder(tokenizer),
            media_token_ids=media_of_tokenizer(tokenizer),
        )

    async def __aenter__(self) -> Self:
        versions = Versions(was_updated=self.policy_version > 0)
        self._tracker = Tracker([self._root], versions, is_pinned=True)
        self._server = self._tracker.servers[self._root]
        self._watcher = Watcher(self._tracker, self._show, self._credential)
        self._leases = Leases(Evidence(self._watcher.check, self._watcher.compare))
        self._client = Client(self._watcher.session, self._root, self._credential, self._timeout)
        self._surprises = 0
        self._adapters: dict[str, str] = {}
        """The path of each adapter that has drawn tokens since the last update."""
        self._is_open = True
        try:
            await self._watcher.start()
            with suppress(TransientError):  # The server may not be up yet. Each call then tries again.
                await self.driver()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        await self._leases.close()
        await self._watcher.close()

    async def _show(self, view: View) -> None:
        self._leases.show(view)

    async def driver(self) -> Driver:
        if not self._is_open:
            raise InvalidValueError("use an engine on a server inside `async with`")
        self._last_driver = await self._leases.findings.get(Driver, self._identify)
        return self._last_driver

    @abstractmethod
    async def _identify(self) -> Driver:
        """Asks the server what it is."""

    async def fingerprint(self, expected: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The fingerprint of the server's weights as plain data, or None if the server cannot score.

        Keep it with a checkpoint. Passed as `expected` after a restart, it raises `WeightsError` if the
        weights differ. Call it only while the server is awake.
        """

        async def take() -> dict[str, Any] | None:
            await self.driver()
            model = self._lora or self._adapter
            await self._until_serving(model)
            adapter = self._leases.view.adapter_of(model)
            if expected is not None:
                self._tracker.expect(adapter, Fingerprint.from_stored(dict(expected)))
            await self._watcher.compare(model, self._credential)
            await self._until_serving(model)
            if adapter not in self._server.compared:
                raise TransientError(f"{self._root} has changed while its fingerprint was taken")
            has_scored = self._server.compared[adapter] == AGREES
            return self._tracker.fingerprints[adapter].to_stored() if has_scored else None

        async with self._updating:
            if not self._attempts.may_start.is_set():
                raise WeightsError("the last weight update failed, so the server's weights are unknown")
            return await self._asking.run(take, lambda: 0, self._warn)

    @property
    def weights_problem(self) -> WeightsError | None:
        """Why the server's tokens could not be stamped with `policy_version`, if that is so."""
        problem = self._server.problem
        was_updated = self._server.surprises > self._surprises and not self._follows_labels
        was_updated |= any(
            self._server.adapters.get(name, path) != path for name, path in self._adapters.items()
        )
        if was_updated and not problem:
            problem = "its weights have been updated, and not inside weight_update"
        if not problem:
            return None
        error = WeightsError(
            f"{self._root} may not have the weights of version {self.policy_version}: {problem}"
        )
        error.is_restart = problem == RESTARTED
        return error

    async def _until_serving(self, model: str | None) -> None:
        if not self._server.is_up and not await self._leases.check(self._root):
            raise TransientError(self._watcher.why_down[self._root])
        with suppress(WeightsError):
            await self._leases.serving(model, self._credential, waits_while_down=False)
        if problem := self.weights_problem:
            raise problem

    @asynccontextmanager
    async def _streaming(self, driver: Driver, submission: Submission) -> AsyncIterator[AsyncIterator[Delta]]:
        await self._until_serving(model := submission.options.lora or self._adapter)
        lease = Lease(self._leases, self._root, model, is_labelled=driver.labels_tokens)
        if model and model in self._server.adapters:
            self._adapters.setdefault(model, self._server.adapters[model])
        start = submission.request.position

        async def admitted() -> AsyncGenerator[Delta, None]:
            async with aclosing(driver.stream(submission)) as deltas:
                async for delta in deltas:
                    if not (self._follows_labels and lease.count):
                        await lease.admit(len(delta.token_ids))
                    yield delta

        waits_for_checks = lease.needs_checks and not self._follows_labels
        try:
            async with aclosing(_once_sure(admitted(), lease) if waits_for_checks else admitted()) as deltas:
                yield deltas
            if not (self._follows_labels or waits_for_checks):
                await lease.confirm()
        except TransientError as error:
            if isinstance(error, WeightsChangedError) and not lease.is_void:  # The stream's own label has.
                self._server.surprises += not self._follows_labels
            await self._leases.check(self._root)
            raise
        finally:
            lease.release()
            if lease.is_void and lease.sure < lease.count and not self._follows_labels:
                self._take_back(submission.request, start + lease.sure, "the server's weights changed")

    async def _generate_with_retries(self, *arguments: Any) -> str:
        try:
            return await super()._generate_with_retries(*arguments)
        except RefusedError as error:
            if error.status in _HINTS:
                error.args = (f"{error} ({_HINTS[error.status]})",)
            raise

    async def _end_requests(self) -> None:
        if not self._is_open:
            return
        await self._watcher.check_all()  # After this, a new label would pass for this update's.
        self._tracker.begin_update()
        await asyncio.gather(super()._end_requests(), self._watcher.publish(), self._watcher.stop_probing())
        await asyncio.sleep(self._client.hang_ups_noticed_at - asyncio.get_running_loop().time())
        self._are_loaded = False

    async def weights_loaded(self) -> None:
        """Says, inside `weight_update`, that the server has the new weights. The block's end does so too.

        Up to here the server may be replaced by another process. After it, that is a restart.
        """
        took = [self._root] if await self._leases.check(self._root) else []
        self._tracker.updated(took)
        self._tracker.forget_misses(took)
        self._are_loaded = True

    async def _take_up_weights(self) -> None:
        """If the server cannot say what it is just now, it is taken to be of the kind that it was."""
        if not (self._is_open and self._tracker.is_updating):
            return
        await (self._leases.check(self._root) if self._are_loaded else self.weights_loaded())
        with suppress(TransientError):
            await self.driver()
        if self._last_driver:
            await self._last_driver.flush_cache()
        self._tracker.end_update()
        self._surprises = self._server.surprises
        self._adapters = {}
        await self._watcher.publish()


async def _once_sure(deltas: AsyncGenerator[Delta, None], lease: Lease) -> AsyncGenerator[Delta, None]:
    """Holds each delta back until the server's next report.

    To record it at once and take it back later would not do: a kill in between would make it last.
    """
    held: list[Delta] = []
    has_news = asyncio.Event()

    async def read() -> None:
        async with aclosing(deltas):
            async for delta in deltas:
                held.append(delta)
                has_news.set()

    reading = asyncio.create_task(read())
    reading.add_done_callback(lambda _: has_news.set())
    try:
        while held or not reading.done():
            await has_news.wait()
            has_news.clear()
            arrived, held = held, []
            await lease.confirm()
            for delta in arrived:
                yield delta
        reading.result()
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


def delta_of(stream: Stream, piece: Piece, logprobs: Sequence[float] | None = None) -> Delta:
    """The piece's tokens, with the stream's own log-probs unless others are given."""
    with parsing():
        logprobs = stream.logprobs(piece) if logprobs is None else logprobs
        top, masks = stream.top_logprobs(piece), stream.masks(piece)
    sound = len(piece.ids) == len(logprobs) and all(type(value) in (int, float) for value in logprobs)
    if not (sound and all(type(token) is int and 0 <= token < 2**32 for token in piece.ids)):
        raise EngineError("the server must give a valid id and a log-prob for each token")
    if not all(value <= _ROUNDING for value in logprobs):
        raise EngineError("the server gives log-probs that are NaN or above 0: does it report logits?")
    return Delta(piece.ids, logprobs, stream.ending(piece.fields)[0], top_logprobs=top, masks=masks)


def check_adapter_name(lora: object) -> None:
    if lora is not None and not isinstance(lora, str):
        raise InvalidTypeError(f"on a server, lora must be an adapter's name, not {checks.shown(lora)}")
    if lora is not None:
        checks.name("lora", lora)
