"""A batched decoding loop on a transformers model, which records its tokens in a capture.

Invariant: the capture is the only record of a call. The engine's state can always be rebuilt from it, and is
rebuilt after a weight update or a failed step. So resuming after a restart needs no special code.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from rl_checkpoint import Capture
from rl_checkpoint.engines import DEFAULT_BATCH_SIZE
from rl_checkpoint.engines.gumbel import sample_step
from rl_checkpoint.engines.kv_cache import KVBatch, KVGroups
from rl_checkpoint.engines.model_facts import model_facts
from rl_checkpoint.engines.resume import Request, check_version, read_call, turn_settings
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import fingerprint
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.runtime import checks

__all__ = ["TransformersEngine", "fingerprint_of"]

T = TypeVar("T")


class _Stepper:
    """Runs `step` in a worker thread while any task waits for a call, so that the event loop stays free.

    `step` returns the calls that ended, each with its reason. The engine is touched only between two steps.
    """

    def __init__(
        self, step: Callable[[], dict[str, str]], abort: Callable[[str], None], *, serving: bool
    ) -> None:
        self._step, self._abort = step, abort
        self.loop = asyncio.get_running_loop()
        self._between_steps = asyncio.Lock()
        self._pausing = asyncio.Lock()
        self._serving = asyncio.Event()
        if serving:
            self._serving.set()
        self._waiting: dict[str, asyncio.Future[str]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, call_id: str, submit: Callable[[], None]) -> str:
        async with self._between_steps:
            submit()
            self._waiting[call_id] = self.loop.create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_awaited())
        try:
            return await self._waiting[call_id]
        except asyncio.CancelledError:
            await self._let_go()
            raise

    async def _let_go(self) -> None:
        """After this, a cancelled call gets no more tokens. So it ignores a second cancellation."""
        while True:
            with suppress(asyncio.CancelledError):
                async with self._between_steps:
                    return self._drop_cancelled()

    @asynccontextmanager
    async def paused(self, check: Callable[[], None], resume: Callable[[], None]) -> AsyncIterator[None]:
        """No step runs inside the block. If the block raises, none runs until a later block succeeds."""
        async with self._pausing:
            check()
            self._serving.clear()
            async with self._between_steps:
                pass
            yield
            resume()
            self._serving.set()

    async def between_steps(self, work: Callable[[], T]) -> T:
        async with self._between_steps:
            return await self.loop.run_in_executor(None, work)

    async def _step_while_awaited(self) -> None:
        while self._waiting:
            await self._serving.wait()
            async with self._between_steps:
                self._drop_cancelled()
                if self._waiting and self._serving.is_set():
                    step = self.loop.run_in_executor(None, self._step)
                    try:
                        await asyncio.wait([step])
                    finally:  # A thread cannot be cancelled, so the lock is held until it has ended.
                        await asyncio.wait([step])
                        self._deliver(step)

    def _deliver(self, step: asyncio.Future[dict[str, str]]) -> None:
        """An error of a step fails every call that is awaited. Each stays open, with its tokens."""
        error = step.exception()
        for call_id in list(self._waiting) if error else step.result().keys() & self._waiting.keys():
            self._abort(call_id)
            if not (ended := self._waiting.pop(call_id)).cancelled():
                if error:
                    ended.set_exception(error)
                else:
                    ended.set_result(step.result()[call_id])

    def _drop_cancelled(self) -> None:
        for call_id in [call_id for call_id, ended in self._waiting.items() if ended.cancelled()]:
            self._abort(call_id)
            del self._waiting[call_id]


class TransformersEngine:
    """Decodes new and restored calls of `capture`, at most `batch_size` at a time.

    Either submit calls and step it, from one thread at a time, or await `generate` from one event loop. The
    capture may be cut from any thread meanwhile. `tokenizer` may be None if no call has stop strings.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        capture: Capture,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        policy_version: int = 0,
    ) -> None:
        checks.whole_number("batch_size", batch_size, minimum=1)
        checks.whole_number("policy_version", policy_version, minimum=0)
        self._model = model
        self.capture = capture
        self._batch_size = batch_size
        self._policy_version = policy_version
        self._caches = KVGroups(model)
        inner = self._caches.model
        self._facts = model_facts(inner.config, tokenizer, getattr(inner, "generation_config", None))
        self._stepper: _Stepper | None = None
        self._is_updating = False  # It stays true after an update that failed, in any later event loop too.
        self._running: list[Request] = []
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._keep_open: dict[str, bool] = {}  # Its keys are all running and waiting calls.
        # Ended calls stay here until a step returns them, even if one raises.
        self._ended: dict[str, str] = {}
        self.tokens_generated = 0

    @property
    def policy_version(self) -> int:
        return self._policy_version

    @property
    def pending(self) -> int:
        """How many submitted calls `step` has yet to report as ended."""
        return len(self._keep_open) + len(self._ended)

    def submit(
        self,
        call_id: str,
        *,
        keep_open: bool = False,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        """Queues a call of the capture, to be continued from its last token.

        With `keep_open`, the end of the turn is reported but the call is not finished, so that the caller can
        append context and submit it again. `max_tokens` and `sampling` hold for this turn, and are stored
        with it.
        """
        if call_id in self._keep_open or call_id in self._ended:
            raise InvalidValueError(f"call {call_id!r} is already submitted")
        with turn_settings(self.capture, call_id, max_tokens, sampling):
            self._request(call_id)  # Validate it now, so that it does not fail a step of the whole batch.
        self._keep_open[call_id] = keep_open
        self._waiting[call_id] = None

    def abort(self, call_id: str) -> None:
        """Stops decoding a call, if it is pending. It stays open in the capture, with every token so far."""
        self._keep_open.pop(call_id, None)
        self._waiting.pop(call_id, None)
        self._ended.pop(call_id, None)
        self._drop_rows()

    def weights_updated(self, policy_version: int) -> None:
        """Tells the engine that the weights have changed in place. Later tokens get this version.

        The KV cache is dropped, as it is by a restart, so no token or log-prob mixes two sets of weights.
        """
        self._check_next_version(policy_version)
        self._policy_version, self._is_updating = policy_version, False
        self._requeue()

    def step(self) -> dict[str, str]:
        """Appends one token to each running call. Returns the calls that ended, each with its reason."""
        try:
            self._admit()
            if self._running:
                self._decode()
        except BaseException:
            self._requeue()
            raise
        ended, self._ended = self._ended, {}
        return ended

    def run(self) -> dict[str, str]:
        """Steps until nothing is pending. Returns the calls that ended, each with its reason."""
        ended: dict[str, str] = {}
        while self.pending:
            ended |= self.step()
        return ended

    async def context_length(self) -> int | None:
        """How many tokens a call can hold, its prompt included. None if the model does not say."""
        return self._facts.context_length

    async def generate(
        self,
        call_id: str,
        *,
        keep_open: bool = False,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> str:
        """Submits a call, and returns why its turn ended. The steps run in a worker thread meanwhile.

        After an error or a cancellation the call is open, and can be generated again.
        """
        submit = partial(self.submit, call_id, keep_open=keep_open, max_tokens=max_tokens, sampling=sampling)
        return await self._stepper_of_this_loop().generate(call_id, submit)

    @asynccontextmanager
    async def weight_update(self, policy_version: int) -> AsyncIterator[None]:
        """Change the weights inside this block. Awaited calls pause, and then continue under the new version.

        If the block raises, the weights may be half updated, so calls stay paused until an update succeeds.
        """
        check, resume = (partial(f, policy_version) for f in (self._check_next_version, self.weights_updated))
        async with self._stepper_of_this_loop().paused(check, resume):
            self._is_updating = True
            yield

    async def take_fingerprint(self, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`fingerprint_of` its model, taken between two steps."""
        return await self._stepper_of_this_loop().between_steps(partial(fingerprint_of, self._model, like))

    def _stepper_of_this_loop(self) -> _Stepper:
        if self._stepper is None or self._stepper.loop is not asyncio.get_running_loop():
            self._stepper = _Stepper(self.step, self.abort, serving=not self._is_updating)
        return self._stepper

    def _check_next_version(self, policy_version: int) -> None:
        checks.whole_number("policy_version", policy_version, minimum=self._policy_version)

    def _request(self, call_id: str) -> Request:
        prefix = read_call(self.capture, call_id)
        request = Request(prefix, self._facts)
        if request.finish_reason is None:
            check_version(prefix, self._policy_version)
            if request.sampling.structured_outputs:
                raise InvalidValueError(f"call {call_id!r}: structured_outputs needs vLLM or a server")
        return request

    def _admit(self) -> None:
        """Moves waiting calls into the batch while there is room."""
        if self._running and not self._caches.paddable:
            return
        while self._waiting and len(self._running) < self._batch_size:
            call_id = next(iter(self._waiting))
            try:
                request = self._request(call_id)
            except ValueError:  # It was released or changed since `submit`, and must not block the queue.
                del self._waiting[call_id], self._keep_open[call_id]
                raise
            if request.finish_reason is None:
                self._running.append(request)
            else:
                self._end(call_id, request.finish_reason)
            del self._waiting[call_id]

    def _decode(self) -> None:
        with _inference(self._model):
            requests, logits = self._caches.next_logits(self._running)
        tokens, logprobs, columns = sample_step(logits, requests)
        call_ids, version = [request.call_id for request in requests], self._policy_version
        for call_id, logprob in zip(call_ids, logprobs, strict=True):
            if math.isnan(logprob):
                raise InvalidValueError(
                    f"call {call_id!r}: the model's logits are NaN; check its weights and dtype"
                )
        # The columns of two calls may differ in their shapes, so a call that has any is appended alone.
        plain = [row for row in range(len(requests)) if row not in columns]
        self.capture.append_step(
            [call_ids[row] for row in plain],
            [tokens[row] for row in plain],
            [logprobs[row] for row in plain],
            policy_version=version,
        )
        for row, rows in columns.items():
            self.capture.append(call_ids[row], [tokens[row]], [logprobs[row]], version, rows)
        self.tokens_generated += len(requests)
        for request, token in zip(requests, tokens, strict=True):
            if reason := request.advance(token):
                self._end(request.call_id, reason)
        self._drop_rows()

    def _end(self, call_id: str, reason: str) -> None:
        if not self._keep_open[call_id] and read_call(self.capture, call_id).finish_reason is None:
            self.capture.finish(call_id, reason)
        self._ended[call_id] = reason
        del self._keep_open[call_id]

    def _drop_rows(self) -> None:
        self._running = [request for request in self._running if request.call_id in self._keep_open]
        if not self._running:
            self._caches.clear()

    def _requeue(self) -> None:
        """Drops the KV cache, and queues every pending call again in the order of submission."""
        self._waiting = OrderedDict.fromkeys(self._keep_open)
        self._running = []
        self._caches.clear()


def fingerprint_of(model: Any, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The fingerprint of a model's weights as plain data, on the probe of `like` or else on a new one."""
    batch = KVBatch(model)
    facts = model_facts(batch.inner.config, None, None)
    known = None if like is None else Fingerprint.from_stored(like)
    with _inference(model):
        if known is None or max(map(max, known.probe)) >= (facts.vocab_size or math.inf):
            tokens = min(fingerprint.TOKENS, (facts.context_length or 2**32) - 1)
            decoded = _drawn(batch, tokens)
            scored = _scored(model, batch.inner.device, decoded)
            return scored._replace(noise=scored.distance(decoded)).to_stored()
        return _scored(model, batch.inner.device, known).to_stored()


def _drawn(batch: KVBatch, tokens: int) -> Fingerprint:
    """It has a generator of its own, so the trainer's random numbers stay as they were."""
    generator, ids, logprobs = torch.Generator().manual_seed(1), list[list[int]](), []
    for _ in range(tokens):
        logits = batch.extend(ids[-1]) if ids else batch.join([fingerprint.START] * fingerprint.ANSWERS)
        rows = logits.float().log_softmax(-1).cpu()
        drawn = (rows - torch.empty_like(rows).exponential_(generator=generator).log()).argmax(-1)
        ids.append(drawn.tolist())
        logprobs.append(rows.gather(-1, drawn[:, None]))
    return Fingerprint(torch.tensor(ids).T.tolist(), torch.cat(logprobs, 1).flatten().tolist(), 0.0)


def _scored(model: Any, device: torch.device, like: Fingerprint) -> Fingerprint:
    ids = torch.tensor([fingerprint.START + answer for answer in like.probe], device=device)
    logits = model(input_ids=ids[:, :-1], attention_mask=torch.ones_like(ids[:, :-1])).logits
    logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None].to(logits.device))
    return like._replace(logprobs=logprobs.flatten().tolist())


@contextmanager
def _inference(model: Any) -> Iterator[None]:
    """Turns off dropout and gradients, and restores training mode afterwards.

    A trainer may be sharing the model.
    """
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
