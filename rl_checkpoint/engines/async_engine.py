"""The loop that streams an asynchronous engine's tokens into a capture.

Invariant: the capture is the only record of a call. Every request is built from the capture's contents, so a
retry, a weight update and a process restart are all handled by the same code.
"""

import asyncio
import dataclasses
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.engines.attempts import Attempts
from rl_checkpoint.engines.columns import Routes
from rl_checkpoint.engines.driver import ABORT, Delta, Driver, Options, Submission
from rl_checkpoint.engines.plan import as_restarted, restart, seed_for, why_restart
from rl_checkpoint.engines.recorder import Recorder
from rl_checkpoint.engines.resume import (
    LORA,
    OLD_LOGPROBS,
    TURN_END,
    Request,
    check_version,
    read_call,
    turn_settings,
)
from rl_checkpoint.engines.sampling import RAW, STAGES, equal_stages
from rl_checkpoint.errors import BadStreamError, EngineError, InvalidValueError, TransientError
from rl_checkpoint.runtime import checks

log = logging.getLogger("rl_checkpoint")


class StreamingEngine(ABC):
    """The base class of asynchronous engines. It generates new and restored calls of `capture`.

    Use it from one event loop. A subclass supplies the `driver`.
    """

    retries_aborts = False
    """Whether an aborted request is retried like a broken stream, where no trainer is there to handle it."""

    def __init__(
        self,
        capture: Capture,
        *,
        policy_version: int = 0,
        lora: Any = None,
        concurrency: int | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        if concurrency is not None:
            checks.whole_number("concurrency", concurrency, 1)
        self.capture = capture
        self._policy_version = checks.whole_number("policy_version", policy_version)
        self._lora = lora
        self._attempts = Attempts(checks.whole_number("retries", retries))
        self._asking = Attempts(retries)
        """For our own requests, which a weight update does not hold up."""
        self._slots = nullcontext() if concurrency is None else asyncio.Semaphore(concurrency)
        self._generating: set[str] = set()
        self._updating = asyncio.Lock()
        self._quiet_until = 0.0
        self.tokens_generated = 0

    @abstractmethod
    async def driver(self) -> Driver: ...

    @property
    def policy_version(self) -> int:
        return self._policy_version

    async def context_length(self) -> int | None:
        """How many tokens a call can hold, its prompt included. None if the engine does not say."""
        return (await self._asking.run(self.driver, lambda: 0, log.info)).facts.context_length

    async def generate(
        self,
        call_id: str,
        *,
        keep_open: bool = False,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        lora: Any = None,
        priority: int | None = None,
        cache_salt: str | None = None,
        data_parallel_rank: int | None = None,
    ) -> str:
        """Continues a call to the end of its turn, and returns "stop", "length" or "abort".

        After "abort", an error or a cancellation the call is open, and can be generated again. With
        `keep_open` it stays open in any case, so that context can be appended for another turn.
        `max_tokens` and `sampling` hold for this turn, and are stored with it. The other arguments go to
        the engine with each request.
        """
        options = Options(lora, priority, cache_salt, data_parallel_rank)
        if call_id in self._generating:
            raise InvalidValueError(f"call {call_id!r} is already being generated")
        self._generating.add(call_id)
        try:
            with turn_settings(self.capture, call_id, max_tokens, sampling):
                async with self._slots:
                    return await self._generate_with_retries(call_id, keep_open, options)
        finally:
            self._generating.remove(call_id)

    @asynccontextmanager
    async def weight_update(self, policy_version: int, *, lora: Any = None) -> AsyncIterator[None]:
        """Change the weights inside this block. Calls pause, and then continue under the new version.

        `lora` becomes the engine's adapter. If the block raises, the weights may be half updated, so calls
        stay paused until an update succeeds.
        """
        async with self._updating:
            if checks.whole_number("policy_version", policy_version) < self._policy_version:
                raise InvalidValueError(f"policy version {policy_version} is below {self._policy_version}")
            self._attempts.may_start.clear()
            await self._end_requests()
            yield
            await self._take_up_weights()
            self._policy_version = int(policy_version)
            self._lora = self._lora if lora is None else lora
            self._attempts.may_start.set()

    async def _end_requests(self) -> None:
        await self._attempts.interrupt()

    async def _take_up_weights(self) -> None:
        await (await self.driver()).flush_cache()

    def _streaming(
        self, driver: Driver, submission: Submission
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        """Sends one request. The block records its deltas."""
        return aclosing(driver.stream(submission))

    async def _generate_with_retries(self, call_id: str, keep_open: bool, options: Options) -> str:
        try:
            return await self._attempts.run(
                partial(self._attempt, call_id, keep_open, options),
                lambda: len(read_call(self.capture, call_id).token_ids),
                lambda what: self._warn(f"call {call_id!r} {what}"),
            )
        except EngineError as error:
            error.args = (f"call {call_id!r}: {error}",)
            raise

    def _warn(self, message: str) -> None:
        """What befalls one call befalls them all, so messages soon after a warning are logged at INFO."""
        if time.monotonic() < self._quiet_until:
            log.info(message)
        else:
            log.warning(message)
            self._quiet_until = time.monotonic() + config.ENGINE_BACKOFF.longest

    async def _attempt(self, call_id: str, keep_open: bool, options: Options) -> str:
        """Continues a call with at most one generation request, and returns why it ended."""
        driver = await self.driver()
        if options.lora is None:
            options = dataclasses.replace(options, lora=self._lora)
        reason = await self._finish_turn(driver, call_id, keep_open, options)
        if reason != ABORT and not await self._complete_routes(driver, call_id, options):
            reason = ABORT
        if reason == ABORT and self.retries_aborts:
            raise TransientError("the engine aborted the request")
        return reason

    async def _finish_turn(self, driver: Driver, call_id: str, keep_open: bool, options: Options) -> str:
        prefix = read_call(self.capture, call_id)
        if prefix.finish_reason is not None:
            return prefix.finish_reason
        request = Request(prefix, driver.facts)
        if request.finish_reason is not None:
            if not keep_open:
                self.capture.finish(call_id, request.finish_reason)
            return request.finish_reason
        if not driver.reports_versions:
            check_version(prefix, self.policy_version)
        driver.check(request, options)
        notes = _lora_note(prefix, options)
        stage = await self._logprobs_stage(driver, request, prefix)
        saved, turn_start = prefix, request.turn_start - request.prompt_length
        if must_restart := await why_restart(request, driver):
            prefix = as_restarted(prefix, request.sampling, turn_start)
            request = Request(prefix, driver.facts)
        notes |= {TURN_END: None} if prefix.metadata.get(TURN_END) else {}
        routes = Routes(prefix)
        submission = Submission(request, options, await seed_for(request, driver), stage, routes.rows)
        recorder = Recorder(self.capture, request, routes, notes, keep_open=keep_open)
        try:
            async with self._streaming(driver, submission) as deltas:
                async for delta in deltas:
                    if must_restart:  # Only now is it certain that the engine takes the request.
                        if delta.policy_version is not None:
                            check_version(saved, delta.policy_version)
                        restart(self.capture, call_id, request.sampling, turn_start, must_restart)
                        must_restart = None
                    self.tokens_generated += recorder.take(delta, self.policy_version)
                    if recorder.ended is not None:
                        return recorder.ended
        except BadStreamError as error:
            self._take_back(request, len(prefix.token_ids) + error.sound, str(error))
            raise
        raise TransientError("the stream ended before the call did")

    def _take_back(self, request: Request, tokens: int, reason: str) -> None:
        """Drops what the request has brought beyond the first `tokens` of the response."""
        if tokens < min(request.position, len(read_call(self.capture, request.call_id).token_ids)):
            restart(self.capture, request.call_id, request.sampling, tokens, reason)

    async def _logprobs_stage(self, driver: Driver, request: Request, prefix: Prefix) -> str:
        """The stage of sampling at which the engine gives the log-probs that the call asks for."""
        mode = request.sampling.logprobs_mode or (prefix.metadata.get(OLD_LOGPROBS) or [[0, RAW]])[-1][1]
        right = equal_stages(request.sampling, mode)
        if len(right) == len(STAGES):  # Any will do, so there is no need to probe a server.
            return RAW
        given = await driver.logprobs_stages(request.sampling)
        if stage := next((stage for stage in given if stage in right), None):
            return stage
        raise EngineError(
            f"the engine gives {given[0]} log-probs, which differ from {mode} ones for this call: "
            f"change logprobs_mode in its sampling, or {driver.logprobs_advice}"
        )

    async def _complete_routes(self, driver: Driver, call_id: str, options: Options) -> bool:
        """Fetches the routes that an ended turn lacks. Returns False if the engine aborted that request.

        Engines return routes only when they end a request themselves, so a turn that we ended needs one
        more request.
        """
        prefix = read_call(self.capture, call_id)
        routes, tokens = Routes(prefix), len(prefix.prompt_ids) + len(prefix.token_ids)
        if driver.gives_routes and routes.rows < tokens - 1:
            _lora_note(prefix, options)
            ids = [*prefix.prompt_ids.tolist(), *prefix.token_ids.tolist()][:-1]
            delta = await driver.fetch_routes(ids, routes.rows, options)
            self.capture.update(call_id, columns=routes.take(delta.routes, delta.first_route, tokens))
            if delta.finish_reason == ABORT:
                return False
        if (driver.gives_routes or routes.rows) and routes.rows < tokens - 1:
            raise EngineError(
                f"the engine gave too few expert routes: the call has {routes.rows} rows, and needs "
                f"{tokens - 1}; its tokens are kept, and `generate` asks for the rest again"
            )
        return True


def _lora_note(prefix: Prefix, options: Options) -> dict[str, Any]:
    """An adapter may change with the policy version, but a call must not fall back to the base model."""
    name, before = getattr(options.lora, "lora_name", options.lora), prefix.metadata.get(LORA)
    if name is None and before is not None:
        raise EngineError(f"its tokens come from the LoRA adapter {before!r}, so it needs lora=")
    return {} if name == before else {LORA: name}
