"""`TransformersEngine`: a batched decoding loop on a transformers model, which records in a capture.

`fingerprint_of` is here too, since it runs the same model code.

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
from rl_checkpoint.engines.resume import TurnRequest, check_version, read_call, turn_settings
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import fingerprint
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.runtime import checks

__all__ = ["TransformersEngine", "fingerprint_of"]

T = TypeVar("T")


class _Stepper:
    """Makes the engine awaitable: runs `step` in a worker thread for as long as any task awaits a call.

    `step` returns the calls that ended, each with its reason. All other access to the engine happens between
    two steps. `serving` is false if the engine is paused by an update that failed.
    """

    def __init__(
        self, step: Callable[[], dict[str, str]], abort: Callable[[str], None], *, serving: bool
    ) -> None:
        self._step = step
        self._abort = abort
        self.loop = asyncio.get_running_loop()
        self._between_steps = asyncio.Lock()
        self._pausing = asyncio.Lock()
        self._serving = asyncio.Event()
        if serving:
            self._serving.set()
        self._waiting: dict[str, asyncio.Future[str]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, call_id: str, submit: Callable[[], None]) -> str:
        """Submits a call between two steps, and returns its finish reason once it has one."""
        async with self._between_steps:
            submit()
            self._waiting[call_id] = self.loop.create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_awaited())
        try:
            return await self._waiting[call_id]
        except asyncio.CancelledError:
            await self._wait_until_aborted()
            raise

    async def _wait_until_aborted(self) -> None:
        """Waits for the running step to end, and then aborts the cancelled calls.

        The caller may rely on a cancelled call getting no more tokens, so a second cancellation does not end
        the wait.
        """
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
        """Runs `work` in a worker thread while no step is running."""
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
        """Wakes the tasks whose calls have ended. A step's error fails all, and their calls stay open."""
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
    """Generates the new and restored calls of a capture on a transformers model in this process.

    Either `submit` calls and `step` the engine, from one thread at a time, or await `generate` from one event
    loop. The capture may be cut from any thread meanwhile.

    Args:
        model: A decoder-only model. It may be compiled, and may be shared with a trainer.
        tokenizer: The model's tokenizer. It may be None if no call has stop strings.
        capture: Holds the calls, and gets their tokens.
        batch_size: The most calls to decode at once.
        policy_version: The version of the weights that the model has now.

    Attributes:
        tokens_generated: How many tokens this engine has appended.

    Raises:
        ValueError: The model is not a decoder-only model with a KV cache, or a number is out of range.
        TypeError: `batch_size` or `policy_version` is not an integer.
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
        self._is_updating = False
        """Stays true after an update that failed, so that calls stay paused in any later event loop too."""
        self._running: list[TurnRequest] = []
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._keep_open: dict[str, bool] = {}
        """The `keep_open` of every running and waiting call."""
        self._ended: dict[str, str] = {}
        """The finish reasons that `step` has yet to return. They survive a step that raises."""
        self.tokens_generated = 0

    @property
    def policy_version(self) -> int:
        """The version that new tokens are stamped with."""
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
        """Queues a call, which `step` will continue from its last token.

        Args:
            call_id: A call that has been begun or resumed in the capture.
            keep_open: Whether to leave the call unfinished at the end of its turn, so that you can append
                context and submit it again.
            max_tokens: The most tokens in this turn. It is stored, so it still holds after a restart.
            sampling: Settings that override keys of the call's `sampling` in this turn. They are stored too.

        Raises:
            ValueError: The call is unknown or already submitted, has tokens of a newer policy version, has a
                grammar, or has tokens or settings that are not valid for the model.
            TypeError: An argument or a sampling setting has the wrong type.
        """
        if call_id in self._keep_open or call_id in self._ended:
            raise InvalidValueError(f"call {call_id!r} is already submitted")
        with turn_settings(self.capture, call_id, max_tokens, sampling):
            # The call is validated now, so that it cannot fail a step of the whole batch.
            self._request(call_id)
        self._keep_open[call_id] = keep_open
        self._waiting[call_id] = None

    def abort(self, call_id: str) -> None:
        """Stops decoding a call. It stays open in the capture, with every token so far.

        Args:
            call_id: The call. Nothing happens if it is not pending.
        """
        self._keep_open.pop(call_id, None)
        self._waiting.pop(call_id, None)
        self._ended.pop(call_id, None)
        self._drop_rows()

    def weights_updated(self, policy_version: int) -> None:
        """Tells the engine, between two steps, that the model's weights have changed in place.

        The KV cache is rebuilt, as it is after a restart, so no token or log-prob mixes two sets of weights.

        Args:
            policy_version: The version that later tokens get.

        Raises:
            ValueError: `policy_version` is below the present one.
        """
        self._check_next_version(policy_version)
        self._policy_version = policy_version
        self._is_updating = False
        self._requeue()

    def step(self) -> dict[str, str]:
        """Fills the batch with waiting calls, and appends one token to each call in it.

        A step that raises or is interrupted loses nothing: the next one rebuilds the batch from the capture.

        Returns:
            The finish reason of each call that has ended, by call id.

        Raises:
            ValueError: The model's logits are NaN, or a waiting call was released or became invalid after
                `submit`. That call is no longer pending.
        """
        try:
            self._admit()
            if self._running:
                self._decode()
        except BaseException:
            self._requeue()
            raise
        ended = self._ended
        self._ended = {}
        return ended

    def run(self) -> dict[str, str]:
        """Steps until nothing is pending.

        Returns:
            The finish reason of each call that has ended, by call id.

        Raises:
            ValueError: A step has failed, as described at `step`.
        """
        ended: dict[str, str] = {}
        while self.pending:
            ended |= self.step()
        return ended

    async def context_length(self) -> int | None:
        """Gives the size of the model's context.

        Returns:
            How many tokens a call can hold, its prompt included, or None if the model's config does not say.
        """
        return self._facts.context_length

    async def generate(
        self,
        call_id: str,
        *,
        keep_open: bool = False,
        max_tokens: int | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> str:
        """Continues a call from its last token to the end of its turn. The steps run in a worker thread.

        To stop a call, cancel the task. After a cancellation or an error, the call is open with its tokens so
        far, and can be generated again.

        Args:
            call_id: A call that has been begun or resumed in the capture.
            keep_open: Whether to leave the call unfinished, so that you can append context for another turn.
            max_tokens: The most tokens in this turn. It is stored, so it still holds after a restart.
            sampling: Settings that override keys of the call's `sampling` in this turn. They are stored too.

        Returns:
            Why the turn ended: "stop" or "length", or the call's own reason if it had already finished.

        Raises:
            ValueError: `submit` refuses the call, or a step fails. A step's error is raised for every call
                that is awaited.
            TypeError: An argument or a sampling setting has the wrong type.
        """
        submit = partial(self.submit, call_id, keep_open=keep_open, max_tokens=max_tokens, sampling=sampling)
        return await self._stepper_of_this_loop().generate(call_id, submit)

    @asynccontextmanager
    async def weight_update(self, policy_version: int) -> AsyncIterator[None]:
        """Pauses the awaited calls while you change the weights in an `async with` block.

        After the block, they continue under the new version, with a new KV cache. If the block raises, the
        weights may be half updated, so calls stay paused until an update succeeds.

        Args:
            policy_version: The version of the new weights.

        Raises:
            ValueError: `policy_version` is below the present one.
        """
        check = partial(self._check_next_version, policy_version)
        resume = partial(self.weights_updated, policy_version)
        async with self._stepper_of_this_loop().paused(check, resume):
            self._is_updating = True
            yield

    async def take_fingerprint(self, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Takes `fingerprint_of` the model, between two steps.

        Args:
            like: An earlier fingerprint, whose probe is scored. By default a new probe is drawn.

        Returns:
            The fingerprint as plain data.
        """
        return await self._stepper_of_this_loop().between_steps(partial(fingerprint_of, self._model, like))

    def _stepper_of_this_loop(self) -> _Stepper:
        if self._stepper is None or self._stepper.loop is not asyncio.get_running_loop():
            self._stepper = _Stepper(self.step, self.abort, serving=not self._is_updating)
        return self._stepper

    def _check_next_version(self, policy_version: int) -> None:
        checks.whole_number("policy_version", policy_version, minimum=self._policy_version)

    def _request(self, call_id: str) -> TurnRequest:
        prefix = read_call(self.capture, call_id)
        request = TurnRequest(prefix, self._facts)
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
            # The call was released or changed after `submit`, and must not block the queue.
            except ValueError:
                del self._waiting[call_id], self._keep_open[call_id]
                raise
            if request.finish_reason is None:
                self._running.append(request)
            else:
                self._end(call_id, request.finish_reason)
            del self._waiting[call_id]

    def _decode(self) -> None:
        """Samples one token for each running call, appends it, and ends the calls whose turn it ends."""
        with _inference(self._model):
            requests, logits = self._caches.next_logits(self._running)
        tokens, logprobs, columns = sample_step(logits, requests)
        call_ids = [request.call_id for request in requests]
        version = self._policy_version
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
        """Removes the calls that have ended or been aborted from the batch."""
        self._running = [request for request in self._running if request.call_id in self._keep_open]
        if not self._running:
            self._caches.clear()

    def _requeue(self) -> None:
        """Drops the KV cache, and queues every pending call again in the order of submission."""
        self._waiting = OrderedDict.fromkeys(self._keep_open)
        self._running = []
        self._caches.clear()


def fingerprint_of(model: Any, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Takes the fingerprint of a model's weights: the log-probs that they give to a short probe.

    Two fingerprints can be compared only if they are on the same probe.

    Args:
        model: A decoder-only transformers model.
        like: An earlier fingerprint, whose probe is scored. Without one, or if its tokens are outside the
            model's vocabulary, the model writes a new probe.

    Returns:
        The fingerprint as plain data.

    Raises:
        ValueError: The model is not a decoder-only model with a KV cache.
    """
    batch = KVBatch(model)
    facts = model_facts(batch.inner.config, None, None)
    known = None if like is None else Fingerprint.from_stored(like)
    with _inference(model):
        if known is None or max(map(max, known.probe)) >= (facts.vocab_size or math.inf):
            tokens = min(fingerprint.TOKENS, (facts.context_length or 2**32) - 1)
            decoded = _draw_probe(batch, tokens)
            scored = _score_probe(model, batch.inner.device, decoded)
            # How far decoding and scoring disagree on the same weights is the noise that a comparison allows.
            return scored._replace(noise=scored.distance(decoded)).to_stored()
        return _score_probe(model, batch.inner.device, known).to_stored()


def _draw_probe(batch: KVBatch, tokens: int) -> Fingerprint:
    """Has the model write a probe. A generator of its own leaves the trainer's random state alone."""
    generator = torch.Generator().manual_seed(1)
    ids = list[list[int]]()
    logprobs = []
    for _ in range(tokens):
        logits = batch.extend(ids[-1]) if ids else batch.join([fingerprint.START] * fingerprint.ANSWERS)
        rows = logits.float().log_softmax(-1).cpu()
        drawn = (rows - torch.empty_like(rows).exponential_(generator=generator).log()).argmax(-1)
        ids.append(drawn.tolist())
        logprobs.append(rows.gather(-1, drawn[:, None]))
    return Fingerprint(torch.tensor(ids).T.tolist(), torch.cat(logprobs, 1).flatten().tolist(), 0.0)


def _score_probe(model: Any, device: torch.device, like: Fingerprint) -> Fingerprint:
    """Returns `like` with the log-probs that one forward pass of this model gives to its probe."""
    ids = torch.tensor([fingerprint.START + answer for answer in like.probe], device=device)
    logits = model(input_ids=ids[:, :-1], attention_mask=torch.ones_like(ids[:, :-1])).logits
    logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None].to(logits.device))
    return like._replace(logprobs=logprobs.flatten().tolist())


@contextmanager
def _inference(model: Any) -> Iterator[None]:
    """Turns off dropout and gradients, and restores training mode, since a trainer may share the model."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
