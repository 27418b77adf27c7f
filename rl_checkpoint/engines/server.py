"""`ServerEngine`: the base of `OpenAIEngine` and `SGLangEngine`, which generate on an HTTP server.

A server can restart, or be given other weights, without the engine being told. So the engine watches it with
the `weights` package. A `Watcher` polls the server and a `Tracker` judges its reports. Each request holds a
`Lease`, which says how many of its tokens are known to come from the weights of `policy_version`. Other
tokens are never recorded, or are taken back.

A *label* is the server's own name for its weights, its `weight_version`.
"""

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
from rl_checkpoint.weights.leases import Lease, Leases, WatcherMethods
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.versions import Versions
from rl_checkpoint.weights.view import AGREES, RESTARTED, View
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire.client import RefusedError, ServerClient
from rl_checkpoint.wire.streams import Piece, Stream, parsing

RouteShape = bool | tuple[int, int]
"""Whether to record expert routes. `(layers, experts per token)` also gives the shape, which SGLang omits."""

_ROUNDING = 1e-3
"""How far above 0 rounding may put a log-prob."""
_KEY_VARIABLE = "OPENAI_API_KEY"
_HINTS = {
    401: f"check {_KEY_VARIABLE}",
    403: f"check {_KEY_VARIABLE}",
    404: "check that the URL ends in /v1, and the model's name",
}


class ServerEngine(StreamingEngine):
    """An engine on the server at the URL `root`. Use it in `async with`.

    The subclasses document the arguments.
    """

    _follows_labels = False
    """Whether the server's label is the policy version, so that a trainer may update the server directly."""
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
        self._is_open = False
        self._has_loaded_weights = False
        """Whether `weights_loaded` has been called in the present update."""
        self._last_driver: Driver | None = None
        self._facts = ModelFacts(
            eos_token_ids=token_ids(getattr(tokenizer, "eos_token_id", None)),
            decode=decoder(tokenizer),
            media_token_ids=media_of_tokenizer(tokenizer),
        )

    async def __aenter__(self) -> Self:
        """Connects to the server, and starts to watch its weights. The server need not be up yet."""
        versions = Versions(was_updated=self.policy_version > 0)
        self._tracker = Tracker([self._root], versions, is_pinned=True)
        self._server = self._tracker.servers[self._root]
        self._watcher = Watcher(self._tracker, self._show, self._credential)
        self._leases = Leases(WatcherMethods(self._watcher.check, self._watcher.compare))
        self._client = ServerClient(self._watcher.session, self._root, self._credential, self._timeout)
        self._known_surprises = 0
        """The server's count of unannounced weight changes as of our last update."""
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
        """Asks the server what it is, and returns the driver for it. This is repeated after a restart."""

    async def fingerprint(self, expected: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """Takes the fingerprint of the server's weights: the log-probs that they give to a short probe.

        Keep it in your checkpoint's state, and pass it as `expected` after a restart. Call it only while the
        server is awake.

        Args:
            expected: A fingerprint that the weights must match.

        Returns:
            The fingerprint as plain data, or None if the server cannot score a prompt.

        Raises:
            WeightsError: The weights differ from `expected`, the server may not have those of
                `policy_version`, or the last weight update failed.
            EngineError: The server cannot be reached within the retries.
            ValueError: The engine is used outside `async with`.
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
            return await self._query_attempts.run(take, lambda: 0, self._warn)

    @property
    def weights_problem(self) -> WeightsError | None:
        """The error that says why the server may not have the weights of `policy_version`, or None."""
        problem = self._server.problem
        was_updated = self._server.unexpected_updates > self._known_surprises and not self._follows_labels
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
        """Waits until the server may take a request for this adapter. Raises if it is down or has changed."""
        if not self._server.is_up and not await self._leases.check(self._root):
            raise TransientError(self._watcher.why_down[self._root])
        with suppress(WeightsError):
            await self._leases.serving(model, self._credential, waits_while_down=False)
        if problem := self.weights_problem:
            raise problem

    @asynccontextmanager
    async def _streaming(self, driver: Driver, submission: Submission) -> AsyncIterator[AsyncIterator[Delta]]:
        """Sends one request under a lease, and takes back any tokens that the lease cannot vouch for."""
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

        # If the stream has no labels, only a later poll shows that the weights were still the same.
        waits_for_checks = lease.needs_checks and not self._follows_labels
        checked = _after_weights_check(admitted(), lease) if waits_for_checks else admitted()
        try:
            async with aclosing(checked) as deltas:
                yield deltas
            if not (self._follows_labels or waits_for_checks):
                await lease.confirm()
        except TransientError as error:
            # The stream's own label has changed before any poll noticed, so this is an unannounced update.
            if (
                isinstance(error, WeightsChangedError)
                and not lease.weights_changed
                and not self._follows_labels
            ):
                self._server.unexpected_updates += 1
            await self._leases.check(self._root)
            raise
        finally:
            lease.release()
            if lease.weights_changed and lease.verified < lease.count and not self._follows_labels:
                self._take_back(submission.request, start + lease.verified, "the server's weights changed")

    async def _generate_with_retries(self, *arguments: Any) -> str:
        try:
            return await super()._generate_with_retries(*arguments)
        except RefusedError as error:
            if error.status in _HINTS:
                error.args = (f"{error} ({_HINTS[error.status]})",)
            raise

    async def _begin_update(self) -> None:
        if not self._is_open:
            return
        # The server is checked first, because from here on a changed label would be put down to this update.
        await self._watcher.check_all()
        self._tracker.begin_update()
        await asyncio.gather(super()._begin_update(), self._watcher.publish(), self._watcher.stop_probing())
        # SGLang takes a while to notice requests that we could end only by hanging up.
        await asyncio.sleep(self._client.hang_ups_noticed_at - asyncio.get_running_loop().time())
        self._has_loaded_weights = False

    async def weights_loaded(self) -> None:
        """Tells the engine, inside `weight_update`, that the server now has the new weights.

        Until this call, the server's process may be replaced as part of the update. After it, a new process
        counts as a restart that has lost the weights. Without this call, the end of the block has the same
        effect.
        """
        updated = [self._root] if await self._leases.check(self._root) else []
        self._tracker.updated(updated)
        self._tracker.forget_misses(updated)
        self._has_loaded_weights = True

    async def _finish_update(self) -> None:
        """Ends the update. If the server cannot be identified just now, its last driver flushes the cache."""
        if not (self._is_open and self._tracker.is_updating):
            return
        if self._has_loaded_weights:
            await self._leases.check(self._root)
        else:
            await self.weights_loaded()
        with suppress(TransientError):
            await self.driver()
        if self._last_driver:
            await self._last_driver.flush_cache()
        self._tracker.end_update()
        self._known_surprises = self._server.unexpected_updates
        self._adapters = {}
        await self._watcher.publish()


async def _after_weights_check(
    deltas: AsyncGenerator[Delta, None], lease: Lease
) -> AsyncGenerator[Delta, None]:
    """Holds each delta back until the server's next report shows that it still has the same weights.

    Recording a delta at once and taking it back later would not do, because a kill in between would leave it
    in a checkpoint.
    """
    held: list[Delta] = []
    has_arrived = asyncio.Event()

    async def read() -> None:
        async with aclosing(deltas):
            async for delta in deltas:
                held.append(delta)
                has_arrived.set()

    reading = asyncio.create_task(read())
    reading.add_done_callback(lambda _: has_arrived.set())
    try:
        while held or not reading.done():
            await has_arrived.wait()
            has_arrived.clear()
            arrived = held
            held = []
            await lease.confirm()
            for delta in arrived:
                yield delta
        reading.result()
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


def delta_of(stream: Stream, piece: Piece, logprobs: Sequence[float] | None = None) -> Delta:
    """Converts a piece of a server's stream to a delta, with the stream's log-probs unless given others.

    Raises `EngineError` if an id or a log-prob is missing or not valid.
    """
    with parsing():
        logprobs = stream.logprobs(piece) if logprobs is None else logprobs
        top = stream.top_logprobs(piece)
        masks = stream.masks(piece)
    has_numbers = len(piece.ids) == len(logprobs) and all(type(value) in (int, float) for value in logprobs)
    if not (has_numbers and all(type(token) is int and 0 <= token < 2**32 for token in piece.ids)):
        raise EngineError("the server must give a valid id and a log-prob for each token")
    if not all(value <= _ROUNDING for value in logprobs):
        raise EngineError("the server gives log-probs that are NaN or above 0: does it report logits?")
    return Delta(piece.ids, logprobs, stream.ending(piece.fields)[0], top_logprobs=top, masks=masks)


def check_adapter_name(lora: object) -> None:
    """Raises unless `lora` is None or a name. A server takes no `LoRARequest`."""
    if lora is not None and not isinstance(lora, str):
        raise InvalidTypeError(f"on a server, lora must be an adapter's name, not {checks.shown(lora)}")
    if lora is not None:
        checks.name("lora", lora)
