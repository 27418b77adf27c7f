"""A batched decoding loop on a transformers model, which records its tokens in a capture.

Invariant: the capture is the only record of a call. The engine's state can always be rebuilt from it, and is
rebuilt after a weight update or a failed step. So resuming after a restart needs no special code.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rl_checkpoint import Capture
from rl_checkpoint.engines import DEFAULT_BATCH_SIZE
from rl_checkpoint.engines.gumbel import scores
from rl_checkpoint.engines.kv_batch import KVBatch
from rl_checkpoint.engines.resume import ModelFacts, Request, check_version, decoder
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks

__all__ = ["TransformersEngine"]


class TransformersEngine:
    """Decodes new and restored calls of `capture`, at most `batch_size` at a time.

    It has no background thread: all decoding happens inside `step` and `run`. Use it from one thread at a
    time; the capture may be cut from any thread meanwhile. `tokenizer` may be None if no call has stop
    strings.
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
        self._capture = capture
        self._batch_size = batch_size
        self._policy_version = policy_version
        self._facts = model_facts(model.config, tokenizer, getattr(model, "generation_config", None))
        self._batch = KVBatch(model)
        self._running: list[Request] = []  # There is one for each row of the batch.
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._keep_open: dict[str, bool] = {}  # Its keys are all running and waiting calls.
        self._ended: dict[
            str, str
        ] = {}  # Ended calls stay here until a step returns them, even if one raises.
        self.tokens_generated = 0

    @property
    def pending(self) -> int:
        """How many submitted calls `step` has yet to report as ended."""
        return len(self._keep_open) + len(self._ended)

    def submit(self, call_id: str, *, keep_open: bool = False) -> None:
        """Queues a call of the capture, to be continued from its last token.

        With `keep_open`, the end of the turn is reported but the call is not finished, so that the caller can
        append context and submit it again.
        """
        if call_id in self._keep_open or call_id in self._ended:
            raise InvalidValueError(f"call {call_id!r} is already submitted")
        self._request(call_id)  # Validate the call now, so that it does not fail a step of the whole batch.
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
        checks.whole_number("policy_version", policy_version, minimum=self._policy_version)
        self._policy_version = policy_version
        self._requeue()

    def step(self) -> dict[str, str]:
        """Appends one token to each running call. Returns the calls that ended, each with its reason."""
        try:
            joining = self._admit()
            if self._running:
                self._decode(joining)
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

    def _request(self, call_id: str) -> Request:
        prefix = self._capture.prefix(call_id)
        request = Request(prefix, self._facts)
        if request.finish_reason is None:
            check_version(prefix, self._policy_version)
            if request.sampling.structured_outputs:
                raise InvalidValueError(f"call {call_id!r}: structured_outputs needs vLLM or a server")
        return request

    def _admit(self) -> int:
        """Moves waiting calls to the end of the batch while there is room, and returns how many joined."""
        before = len(self._running)
        while self._waiting and len(self._running) < self._batch_size and self._batch.can_join:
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
        return len(self._running) - before

    def _decode(self, joining: int) -> None:
        requests = self._running
        staying = len(requests) - joining
        with _inference(self._model):
            parts = (
                [self._batch.extend([request.ids[-1] for request in requests[:staying]])] if staying else []
            )
            if joining:
                parts.append(self._batch.join([request.ids for request in requests[staying:]]))
        logits = torch.cat(parts)
        tokens = torch.stack([scores(row, r).argmax() for row, r in zip(logits, requests, strict=True)])
        logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        if logprobs.isnan().any():
            call_id = requests[int(logprobs.isnan().nonzero()[0])].call_id
            raise InvalidValueError(
                f"call {call_id!r}: the model's logits are NaN; check its weights and dtype"
            )
        call_ids = [request.call_id for request in requests]
        self._capture.append_step(call_ids, tokens, logprobs, policy_version=self._policy_version)
        self.tokens_generated += len(requests)
        for request, token in zip(requests, tokens.tolist(), strict=True):
            if reason := request.advance(token):
                self._end(request.call_id, reason)
        self._drop_rows()

    def _end(self, call_id: str, reason: str) -> None:
        if not self._keep_open[call_id] and self._capture.prefix(call_id).finish_reason is None:
            self._capture.finish(call_id, reason)
        self._ended[call_id] = reason
        del self._keep_open[call_id]

    def _drop_rows(self) -> None:
        rows = [row for row, request in enumerate(self._running) if request.call_id in self._keep_open]
        self._batch.keep(rows)
        self._running = [self._running[row] for row in rows]

    def _requeue(self) -> None:
        """Drops the KV cache, and queues every pending call again in the order of submission."""
        self._waiting = OrderedDict.fromkeys(self._keep_open)
        self._running = []
        self._batch.clear()


def model_facts(config: Any, tokenizer: Any, generation_config: Any = None) -> ModelFacts:
    """Reads the end tokens and limits of a transformers model. Its sampling defaults are not used."""
    config = config.get_text_config()
    ends: set[int] = set()
    for source in (generation_config or config, tokenizer):
        eos = getattr(source, "eos_token_id", None)
        ends.update([eos] if isinstance(eos, int) else eos or [])
    return ModelFacts(
        eos_token_ids=frozenset(token for token in ends if token < config.vocab_size),
        context_length=getattr(config, "max_position_embeddings", None),
        vocab_size=config.vocab_size,
        decode=decoder(tokenizer),
    )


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
