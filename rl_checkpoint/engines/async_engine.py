"""`StreamingEngine`: the loop that streams tokens from vLLM or a server into a capture.

The loop owns everything that the engines have in common: retries, weight updates, where a turn ends, and what
is recorded. A `Driver` sends the requests to one kind of engine.

Invariants:

1. The capture is the only record of a call. Every request is built from the capture's contents, so the same
   code handles a retry, a weight update and a restart of the process.
2. A token is appended together with its rows of every column, and with the finish reason if it ends the call.
   So no checkpoint holds one without the others.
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
from rl_checkpoint.engines.columns import RouteCollector, token_columns
from rl_checkpoint.engines.driver import ABORT, Delta, Driver, EngineOptions, Submission
from rl_checkpoint.engines.plan import as_restarted, restart, seed_for, why_restart
from rl_checkpoint.engines.resume import (
    LORA,
    OLD_LOGPROBS,
    TURN_END,
    TurnRequest,
    check_version,
    read_call,
    turn_settings,
)
from rl_checkpoint.engines.sampling import RAW, STAGES, equal_stages
from rl_checkpoint.errors import BadStreamError, EngineError, InvalidValueError, TransientError
from rl_checkpoint.runtime import checks

log = logging.getLogger("rl_checkpoint")


class StreamingEngine(ABC):
    """The base class of the asynchronous engines, which generate the new and restored calls of a capture.

    Use an engine from one event loop. The capture may be cut from any thread meanwhile. A subclass supplies
    the `driver`.

    Args:
        capture: Holds the calls, and gets their tokens.
        policy_version: The version of the weights that the engine has now.
        lora: The LoRA adapter for calls that name none.
        concurrency: The most calls to generate at once. None is no limit.
        retries: How often a failed request is retried while that brings no new token.

    Attributes:
        tokens_generated: How many tokens this engine has appended.
    """

    retries_aborts = False
    """Whether an aborted request is retried like a broken stream. Set it if no trainer will send it again."""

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
        self._query_attempts = Attempts(retries)
        """Retries our own questions to the engine, which a weight update must not hold up."""
        self._slots = nullcontext() if concurrency is None else asyncio.Semaphore(concurrency)
        self._generating: set[str] = set()
        self._updating = asyncio.Lock()
        self._quiet_until = 0.0
        """Until when `_warn` logs at INFO."""
        self.tokens_generated = 0

    @abstractmethod
    async def driver(self) -> Driver:
        """Gives the driver for the next request. It is called often, so a subclass should cache it.

        Returns:
            The driver of the engine as it is now.

        Raises:
            TransientError: The engine cannot be reached just now. The caller retries.
        """

    @property
    def policy_version(self) -> int:
        """The version that new tokens are stamped with."""
        return self._policy_version

    async def context_length(self) -> int | None:
        """Asks the engine for the size of its context.

        Returns:
            How many tokens a call can hold, its prompt included, or None if the engine does not say.

        Raises:
            EngineError: The server cannot be reached within the retries.
        """
        return (await self._query_attempts.run(self.driver, lambda: 0, log.info)).facts.context_length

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
        """Continues a call from its last token to the end of its turn.

        To stop a call, cancel the task. After a cancellation, an error or "abort", the call is open with its
        tokens so far, and can be generated again. Do not append to a call or rewind it meanwhile.

        Args:
            call_id: A call that has been begun or resumed in the capture.
            keep_open: Whether to leave the call unfinished, so that you can append context for another turn.
            max_tokens: The most tokens in this turn. It is stored, so it still holds after a restart.
            sampling: Settings that override keys of the call's `sampling` in this turn. They are stored too.
            lora: The LoRA adapter: a `LoRARequest` in process, or its name on a server. By default it is the
                engine's.
            priority: The requests' priority in the engine's scheduler.
            cache_salt: Keeps the call's prefix cache apart from that of calls with another salt.
            data_parallel_rank: The data-parallel rank that should serve the call.

        Returns:
            Why the turn ended: "stop", "length", "abort", or another reason that a server gives.

        Raises:
            ValueError: The call is unknown or already being generated, has tokens of a newer policy version,
                or has tokens or settings that are not valid for the model.
            TypeError: An argument or a sampling setting has the wrong type.
            EngineError: The engine refuses the call, cannot give the log-probs or columns that it asks for,
                or keeps failing.
            WeightsError: The server may not have the weights of `policy_version`.
        """
        options = EngineOptions(lora, priority, cache_salt, data_parallel_rank)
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
        """Pauses generation while you change the weights in an `async with` block.

        This engine's requests are ended first. After the block, their calls continue from their tokens under
        the new version, without the old weights' KV cache. If the block raises, the weights may be half
        updated, so calls stay paused until an update succeeds.

        Args:
            policy_version: The version of the new weights.
            lora: The new adapter for calls that name none. By default the adapter stays.

        Raises:
            ValueError: `policy_version` is below the present one.
            EngineError: vLLM in this process could not drop its KV cache.
        """
        async with self._updating:
            if checks.whole_number("policy_version", policy_version) < self._policy_version:
                raise InvalidValueError(f"policy version {policy_version} is below {self._policy_version}")
            self._attempts.may_start.clear()
            await self._begin_update()
            yield
            await self._finish_update()
            self._policy_version = int(policy_version)
            self._lora = self._lora if lora is None else lora
            self._attempts.may_start.set()

    async def _begin_update(self) -> None:
        """Runs before the block of `weight_update`."""
        await self._attempts.interrupt()

    async def _finish_update(self) -> None:
        """Runs after the block of `weight_update`, unless the block has raised."""
        await (await self.driver()).flush_cache()

    def _streaming(
        self, driver: Driver, submission: Submission
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        """Sends one request, and gives its deltas to the block. A subclass may check or delay them."""
        return aclosing(driver.stream(submission))

    async def _generate_with_retries(self, call_id: str, keep_open: bool, options: EngineOptions) -> str:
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
        """Logs a retry. A fault hits all calls at once, so messages soon after a warning go to INFO."""
        if time.monotonic() < self._quiet_until:
            log.info(message)
        else:
            log.warning(message)
            self._quiet_until = time.monotonic() + config.ENGINE_BACKOFF.longest

    async def _attempt(self, call_id: str, keep_open: bool, options: EngineOptions) -> str:
        """Continues a call with at most one generation request, and returns why its turn ended."""
        driver = await self.driver()
        if options.lora is None:
            options = dataclasses.replace(options, lora=self._lora)
        reason = await self._finish_turn(driver, call_id, keep_open, options)
        if reason != ABORT and not await self._complete_routes(driver, call_id, options):
            reason = ABORT
        if reason == ABORT and self.retries_aborts:
            raise TransientError("the engine aborted the request")
        return reason

    async def _finish_turn(
        self, driver: Driver, call_id: str, keep_open: bool, options: EngineOptions
    ) -> str:
        """Builds a request from the capture, sends it, and records its tokens. Returns the finish reason."""
        prefix = read_call(self.capture, call_id)
        if prefix.finish_reason is not None:
            return prefix.finish_reason
        request = TurnRequest(prefix, driver.facts)
        if request.finish_reason is not None:
            if not keep_open:
                self.capture.finish(call_id, request.finish_reason)
            return request.finish_reason
        if not driver.reports_versions:
            check_version(prefix, self.policy_version)
        driver.check(request, options)
        notes = _lora_note(prefix, options)
        stage = await self._logprobs_stage(driver, request, prefix)
        saved = prefix
        turn_start = request.turn_start - request.prompt_length
        # A turn that must start over is sent without its tokens, but the capture keeps them for now. So a
        # refusal by the engine loses nothing.
        if must_restart := await why_restart(request, driver):
            prefix = as_restarted(prefix, request.sampling, turn_start)
            request = TurnRequest(prefix, driver.facts)
        if prefix.metadata.get(TURN_END):  # The recorded end is of an earlier turn, so it is cleared.
            notes[TURN_END] = None
        routes = RouteCollector(prefix)
        submission = Submission(request, options, await seed_for(request, driver), stage, routes.rows)
        recorder = _DeltaRecorder(self.capture, request, routes, notes, keep_open=keep_open)
        try:
            async with self._streaming(driver, submission) as deltas:
                async for delta in deltas:
                    if must_restart:  # The first delta shows that the engine has accepted the request.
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

    def _take_back(self, request: TurnRequest, tokens: int, reason: str) -> None:
        """Drops the tokens that this request has appended beyond the first `tokens` of the response."""
        if tokens < min(request.position, len(read_call(self.capture, request.call_id).token_ids)):
            restart(self.capture, request.call_id, request.sampling, tokens, reason)

    async def _logprobs_stage(self, driver: Driver, request: TurnRequest, prefix: Prefix) -> str:
        """Returns a stage of sampling that the engine can report and that gives the log-probs asked for."""
        older_notes = prefix.metadata.get(OLD_LOGPROBS)
        mode = request.sampling.logprobs_mode or (older_notes[-1][1] if older_notes else RAW)
        acceptable = equal_stages(request.sampling, mode)
        if len(acceptable) == len(STAGES):  # Any stage will do, so there is no need to probe a server.
            return RAW
        given = await driver.logprobs_stages(request.sampling)
        if stage := next((stage for stage in given if stage in acceptable), None):
            return stage
        raise EngineError(
            f"the engine gives {given[0]} log-probs, which differ from {mode} ones for this call: "
            f"change logprobs_mode in its sampling, or {driver.logprobs_advice}"
        )

    async def _complete_routes(self, driver: Driver, call_id: str, options: EngineOptions) -> bool:
        """Fetches the expert routes that an ended turn lacks. Returns False if that request was aborted.

        Engines return routes only when they end a request themselves. So a turn that we ended, at a stop
        string say, needs one more request.
        """
        prefix = read_call(self.capture, call_id)
        routes = RouteCollector(prefix)
        tokens = len(prefix.prompt_ids) + len(prefix.token_ids)
        if driver.gives_routes and routes.rows < tokens - 1:
            _lora_note(prefix, options)  # This raises if the call needs an adapter and has none.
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


def _lora_note(prefix: Prefix, options: EngineOptions) -> dict[str, Any]:
    """Returns the metadata that records a change of the call's LoRA adapter, or {} if there is none.

    The adapter may change with the policy version. But a call that has used one must not silently fall back
    to the base model, so that raises `EngineError`.
    """
    name = getattr(options.lora, "lora_name", options.lora)
    before = prefix.metadata.get(LORA)
    if name is None and before is not None:
        raise EngineError(f"its tokens come from the LoRA adapter {before!r}, so it needs lora=")
    return {} if name == before else {LORA: name}


class _DeltaRecorder:
    """Appends one request's deltas to its call.

    `notes` is metadata about the new tokens, and is stored with the first of them.
    """

    def __init__(
        self,
        capture: Capture,
        request: TurnRequest,
        routes: RouteCollector,
        notes: dict[str, Any],
        *,
        keep_open: bool,
    ) -> None:
        self._capture = capture
        self._request = request
        self._routes = routes
        self._notes = notes
        self._keep_open = keep_open
        self.ended: str | None = None
        """The request's finish reason, once it has one."""

    def take(self, delta: Delta, policy_version: int) -> int:
        """Appends a delta, less any tokens past the end of the turn. Returns how many tokens it appended."""
        if len(delta.token_ids) != len(delta.logprobs):
            raise EngineError(f"got {len(delta.token_ids)} tokens with {len(delta.logprobs)} log-probs")
        if delta.finish_reason == "error":
            raise TransientError("the engine ended the request with an error")
        request = self._request
        count = 0
        reason = None
        while reason is None and count < len(delta.token_ids):
            reason = request.advance(delta.token_ids[count])
            count += 1
        metadata: dict[str, Any] = {}
        if count:
            metadata = self._notes
            self._notes = {}
        # Only the engine may know that the token which reached the limit was also an end token.
        is_end_token = reason == "length" and count == len(delta.token_ids) and delta.finish_reason == "stop"
        if is_end_token or (reason is None and delta.finish_reason not in (None, ABORT)):
            reason = delta.finish_reason
            if self._keep_open:  # The tokens do not show that this turn is over, so record it for a resume.
                metadata[TURN_END] = [request.position, reason]
        columns = token_columns(request.sampling, count, delta.top_logprobs, delta.masks)
        columns |= self._routes.take(delta.routes, delta.first_route, len(request.ids))
        self._capture.append(
            request.call_id,
            list(delta.token_ids[:count]),
            list(delta.logprobs[:count]),
            policy_version if delta.policy_version is None else delta.policy_version,
            columns or None,
            None if self._keep_open else reason,
            metadata or None,
        )
        self.ended = reason or delta.finish_reason
        return count
