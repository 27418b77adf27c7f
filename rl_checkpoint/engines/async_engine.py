"""The loop that streams an asynchronous engine's tokens into a capture.

Invariant: the capture is the only record of a call. Every request is built from the capture's contents, so a
retry, a weight update and a process restart are all handled by the same code. A token that ends its turn is
appended together with the finish reason, so no checkpoint holds one without the other.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.engines.plan import ROUTES, plan, restart
from rl_checkpoint.engines.resume import TURN_END, ModelFacts, Request, check_version
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks

ABORT = "abort"

log = logging.getLogger("rl_checkpoint")


class TransientError(EngineError):
    """A request failed in a way that a retry may fix."""


@dataclass(frozen=True, slots=True)
class Delta:
    """The tokens that a request has produced since its previous delta.

    An end token must come in the same delta as its `finish_reason`.
    """

    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finish_reason: str | None = None
    """The reason "abort" ends the request and leaves the call open."""
    routes: Any = None
    """Expert routes from the first token of the prompt on. Rows that the call already has are skipped."""
    policy_version: int | None = None
    """Overrides `StreamingEngine.policy_version`, for an engine that reports its own version."""


class StreamingEngine(ABC):
    """The base class of asynchronous engines. It generates new and restored calls of `capture`.

    Use it from one event loop. A subclass implements `model_facts` and `stream`.
    """

    def __init__(
        self,
        capture: Capture,
        *,
        policy_version: int = 0,
        concurrency: int | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        if concurrency is not None:
            checks.whole_number("concurrency", concurrency, 1)
        self.capture = capture
        self._policy_version = checks.whole_number("policy_version", policy_version)
        self._retries = checks.whole_number("retries", retries)
        self._slots = nullcontext() if concurrency is None else asyncio.Semaphore(concurrency)
        self._generating: set[str] = set()
        self._attempts: set[asyncio.Task[str]] = set()
        self._updating = asyncio.Lock()
        self._serving = asyncio.Event()
        self._serving.set()
        self._quiet_until = 0.0
        self.tokens_generated = 0

    @abstractmethod
    async def model_facts(self) -> ModelFacts: ...

    @abstractmethod
    def stream(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Sends one request and yields its deltas. Closing the generator aborts the request.

        The caller advances `request` with each delta, so read what you need from it before the first yield.
        """

    async def has_processor(self, request: Request) -> bool:
        """Whether the engine is known to run our logits processor.

        This is called only when the processor would avoid restarting a turn.
        """
        return False

    async def flush_cache(self) -> None:  # noqa: B027
        """Drops the engine's KV cache of the old weights, if the engine lets us do that."""

    @property
    def policy_version(self) -> int:
        return self._policy_version

    async def generate(self, call_id: str, *, keep_open: bool = False) -> str:
        """Continues a call to the end of its turn, and returns "stop", "length" or "abort".

        After "abort", an error or a cancellation the call is open, and can be generated again. With
        `keep_open` it stays open in any case, so that context can be appended for another turn.
        """
        if call_id in self._generating:
            raise InvalidValueError(f"call {call_id!r} is already being generated")
        self._generating.add(call_id)
        try:
            async with self._slots:
                return await self._generate_with_retries(call_id, keep_open)
        finally:
            self._generating.remove(call_id)

    @asynccontextmanager
    async def weight_update(self, policy_version: int) -> AsyncIterator[None]:
        """Change the weights inside this block. Calls pause, and then continue under the new version.

        If the block raises, the weights may be half updated, so calls stay paused until an update succeeds.
        """
        async with self._updating:
            if checks.whole_number("policy_version", policy_version) < self._policy_version:
                raise InvalidValueError(f"policy version {policy_version} is below {self._policy_version}")
            self._serving.clear()
            for attempt in self._attempts:
                attempt.cancel()
            if self._attempts:
                await asyncio.wait(self._attempts)
            yield
            await self.flush_cache()
            self._policy_version = int(policy_version)
            self._serving.set()

    async def _generate_with_retries(self, call_id: str, keep_open: bool) -> str:
        """Sends requests until the turn ends.

        A failure counts against `retries` only if the response is no longer than it has been before.
        """
        failures, furthest = 0, len(self.capture.prefix(call_id).token_ids)
        while True:
            while not self._serving.is_set():
                await self._serving.wait()
            attempt = asyncio.create_task(self.attempt(call_id, keep_open))
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
            try:
                return await attempt
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            except TransientError as error:
                length = len(self.capture.prefix(call_id).token_ids)
                failures, furthest = 0 if length > furthest else failures + 1, max(length, furthest)
                if failures > self._retries:
                    raise EngineError(f"call {call_id!r}: {error} (tried {failures} times)") from None
                self._log_retry(f"call {call_id!r} will go on from {length} tokens: {error}")
                if failures:
                    await asyncio.sleep(config.ENGINE_BACKOFF.pause(failures))
            except EngineError as error:
                raise EngineError(f"call {call_id!r}: {error}") from error.__cause__

    def _log_retry(self, message: str) -> None:
        """An outage fails every call at once, so retries soon after a warning are logged only at INFO."""
        if time.monotonic() < self._quiet_until:
            log.info(message)
        else:
            log.warning(message)
            self._quiet_until = time.monotonic() + config.ENGINE_BACKOFF.longest

    async def attempt(self, call_id: str, keep_open: bool) -> str:
        """Continues a call with at most one generation request, and returns why it ended."""
        prefix = self.capture.prefix(call_id)
        if prefix.finish_reason is not None:
            return prefix.finish_reason
        model = await self.model_facts()
        request = Request(prefix, model)
        if request.finish_reason is not None:
            if not keep_open:
                self.capture.finish(call_id, request.finish_reason)
            return request.finish_reason
        check_version(prefix, self.policy_version)
        if reason := await self._why_restart(request):
            restart(self.capture, request, reason)
            prefix = self.capture.prefix(call_id)
            request = Request(prefix, model)
        rows = len(prefix.columns.get(ROUTES, ()))
        async with aclosing(self.stream(request)) as deltas:
            async for delta in deltas:
                reason, rows = self._take(request, delta, rows, keep_open)
                if reason is not None:
                    return reason
        raise TransientError("the stream ended before the call did")

    async def _why_restart(self, request: Request) -> str | None:
        """The reason why the current turn must be generated again, or None if it can be continued."""
        chosen, at_best = plan(request, processor=False), plan(request, processor=True)
        if chosen.action == "restart" and at_best.action != "restart" and await self.has_processor(request):
            chosen = at_best
        return chosen.reason if chosen.action == "restart" else None

    def _take(self, request: Request, delta: Delta, rows: int, keep_open: bool) -> tuple[str | None, int]:
        """Appends a delta to the capture, dropping any tokens past the end of the turn.

        Returns why the request is over (None if it is not), and how many rows of routes the call now has.
        """
        if len(delta.token_ids) != len(delta.logprobs):
            raise EngineError(f"got {len(delta.token_ids)} tokens with {len(delta.logprobs)} log-probs")
        if delta.finish_reason == "error":
            raise TransientError("the engine ended the request with an error")
        count, reason = 0, None
        while reason is None and count < len(delta.token_ids):
            reason = request.advance(delta.token_ids[count])
            count += 1
        metadata = None
        if reason is None and delta.finish_reason not in (None, ABORT):
            reason = delta.finish_reason
            # The tokens do not show that this turn is over, so record it for a later resume.
            metadata = {TURN_END: [request.position, reason]} if keep_open else None
        routes = () if delta.routes is None else delta.routes[rows : len(request.ids) - 1]
        self.capture.append(
            request.call_id,
            list(delta.token_ids[:count]),
            list(delta.logprobs[:count]),
            self.policy_version if delta.policy_version is None else delta.policy_version,
            {ROUTES: routes} if len(routes) else None,
            None if keep_open else reason,
            metadata,
        )
        self.tokens_generated += count
        return reason or delta.finish_reason, rows + len(routes)
