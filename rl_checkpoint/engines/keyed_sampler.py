"""`KeyedSampler`: a vLLM logits processor with which a resumed call samples as if it had never stopped.

A resumed call's saved tokens are sent as part of the prompt, so vLLM's presence and frequency penalties miss
them. The processor counts them. It then draws the token with the noise of `gumbel.py`, which is *keyed* by
seed, call and position, and masks all other tokens, so that vLLM's own sampling no longer matters.

An engine that reports processed log-probs would then report 0 for every token. So on such an engine the
processor stops after the penalties, and leaves the draw to vLLM's V2 model runner, whose noise is keyed too.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_checkpoint.engines import gumbel
from rl_checkpoint.engines.sampling import Sampling, has_penalty
from rl_checkpoint.engines.vllm_request import PROBE, PROBE_ANSWER, PROCESSOR_KEY, ProcessorArgument
from rl_checkpoint.errors import InvalidValueError

# Each runner accepts only subclasses of its own interface. Older releases lack the V2 interface, and newer
# ones have dropped the V1 runner.
try:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
except ImportError:
    AdapterLogitsProcessor = type("NoV1Runner", (), {})
try:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
except ImportError:
    LogitsProcessor = type("NoV2Interface", (), {})


class _OwnRequest(NamedTuple):
    """A request of ours that the model runner holds."""

    argument: ProcessorArgument | None
    """What the request says about its call. It is None for a probe that tests for the processor."""
    penalties: Sampling
    """The penalties that are left for the processor to apply."""
    undo: Sampling
    """Penalties that cancel the presence and frequency penalties that vLLM has already applied."""


class _Row(NamedTuple):
    """One row of a step's logits. Its request has `length` tokens, and vLLM got `sent_length` as prompt."""

    row: int
    request: _OwnRequest
    sent_length: int
    length: int


class KeyedSampler(AdapterLogitsProcessor, LogitsProcessor):  # type: ignore[misc]
    """A vLLM logits processor that samples our requests as `TransformersEngine` does, and ignores others.

    Name the class in vLLM's `logits_processors`. vLLM creates it and calls its methods, on either model
    runner.

    Args:
        vllm_config: vLLM's configuration.
        *runner: The V1 runner passes a device and `is_pin_memory`, and the V2 runner its requests' state.

    Raises:
        ValueError: vLLM uses speculative decoding, or its `logprobs_mode` is neither "raw_logprobs" nor, on
            the V2 runner, "processed_logprobs".
    """

    def __init__(self, vllm_config: Any, *runner: Any) -> None:
        self._state = runner[0] if len(runner) == 1 else None
        if self._state is None:
            AdapterLogitsProcessor.__init__(self, vllm_config, *runner)
        mode = vllm_config.model_config.logprobs_mode
        self._draws = mode == "raw_logprobs"
        """Whether the processor draws the token. Otherwise it only applies the penalties."""
        if not self._draws and (self._state is None or mode != "processed_logprobs"):
            raise InvalidValueError(
                f"KeyedSampler needs logprobs_mode 'raw_logprobs', or on the V2 model runner "
                f"'processed_logprobs', not {mode!r}"
            )
        if vllm_config.speculative_config is not None:
            raise InvalidValueError("KeyedSampler does not work with speculative decoding")
        self._slots: dict[int, _OwnRequest | None] = {}

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """Rejects a bad request early, because an exception during sampling would crash the whole engine.

        Args:
            params: The request's `SamplingParams`.

        Raises:
            ValueError: Our extra argument is malformed.
        """
        _parse_request(params, penalised=False)

    def apply(self, logits: torch.Tensor, ctx: Any = None) -> torch.Tensor:
        """Adjusts the rows of our requests in place. Only the V2 runner passes `ctx`."""
        rows, history = self._v1_rows(logits.device) if ctx is None else self._v2_rows(ctx)
        if probes := [row for row in rows if row.request.argument is None]:
            # A probe is made to generate `PROBE_ANSWER`, token by token.
            tokens = [PROBE_ANSWER[(row.length - row.sent_length) % len(PROBE_ANSWER)] for row in probes]
            _allow_only(logits, probes, gumbel.to_device(tokens, np.int64, logits.device) % logits.shape[1])
        if calls := [(row, row.request.argument) for row in rows if row.request.argument is not None]:
            self._sample(logits, calls, history)
        return logits

    def _sample(
        self,
        logits: torch.Tensor,
        calls: Sequence[tuple[_Row, ProcessorArgument]],
        history: Callable[[Sequence[_Row]], torch.Tensor],
    ) -> None:
        """Penalises these rows and, unless vLLM must, draws their tokens. `history` gives the rows' ids."""
        rows = [row for row, _ in calls]
        index = _index(rows, logits)
        scores = logits[index].float()
        if any(has_penalty(row.request.penalties) for row in rows):
            ids = history(rows)
            lengths = [row.length for row in rows]
            sent_lengths = [row.sent_length for row in rows]
            gumbel.penalise(scores, [row.request.undo for row in rows], ids, sent_lengths, lengths)
            starts = [argument.turn_start for _, argument in calls]
            gumbel.penalise(scores, [row.request.penalties for row in rows], ids, starts, lengths)
        if not self._draws:
            logits[index] = scores
            return
        draws = [
            gumbel.DrawInputs(
                call_id=argument.call_id,
                sampling=argument.sampling,
                position=max(0, row.length - argument.prompt_length),
                min_tokens=max(0, argument.min_length - row.length),
                end_token_ids=[token for token in argument.end_token_ids if token < logits.shape[1]],
            )
            for row, argument in calls
        ]
        for stage in (gumbel.hold_back_ends, gumbel.temper, gumbel.truncate):
            stage(scores, draws)
        _allow_only(logits, rows, gumbel.pick(scores, draws))

    # The V2 runner keeps each request in a slot, and calls the processor after its own penalties.

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Notes the request that now has this slot. Returns whether it needs the processor."""
        self._slots[req_idx] = _parse_request(sampling_params, penalised=True)
        return self._slots[req_idx] is not None

    def _v2_rows(self, ctx: Any) -> tuple[list[_Row], Callable[[Sequence[_Row]], torch.Tensor]]:
        state: Any = self._state
        batch = zip(ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist(), strict=False)
        rows = [
            _Row(row, request, int(state.prompt_len.np[slot]), length)
            for row, (slot, length) in enumerate(batch)
            if (request := self._slots.get(slot)) is not None
        ]

        def history(rows: Sequence[_Row]) -> torch.Tensor:
            slots = ctx.idx_mapping[_index(rows, ctx.idx_mapping)].long()
            ids: torch.Tensor = state.all_token_ids.gpu[slots, : max(row.length for row in rows)]
            return ids

        return rows, history

    # The V1 runner calls the processor before its own penalties. vLLM's adapter class keeps, for each row,
    # our per-request function with the request's prompt and growing output bound to it. Ours only returns
    # those, so that `apply` can process all rows at once.

    def is_argmax_invariant(self) -> bool:
        """Returns False, since the processor changes which token is best, and must run on greedy rows too."""
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        """Returns the per-request function for a request of ours, and None for any other."""
        if (request := _parse_request(params, penalised=False)) is None:
            return None
        return lambda prompt, generated, logits: (request, prompt, generated)

    def _v1_rows(self, device: torch.device) -> tuple[list[_Row], Callable[[Sequence[_Row]], torch.Tensor]]:
        held = {row: read(None) for row, read in self.req_info.items()}
        rows = [
            _Row(row, request, len(prompt), len(prompt) + len(generated))
            for row, (request, prompt, generated) in held.items()
        ]

        def history(rows: Sequence[_Row]) -> torch.Tensor:
            entries = (held[row.row] for row in rows)
            return gumbel.padded([prompt + generated for _, prompt, generated in entries], device)

        return rows, history


def _parse_request(params: Any, *, penalised: bool) -> _OwnRequest | None:
    """Parses our extra argument of a request, or returns None if the request has none.

    `penalised` says that vLLM applies the request's penalties before it calls the processor.
    """
    text = (params.extra_args or {}).get(PROCESSOR_KEY)
    if text is None:
        return None
    if text == PROBE:
        return _OwnRequest(None, Sampling(), Sampling())
    argument = ProcessorArgument.parse(text)
    if not penalised:
        return _OwnRequest(argument, argument.sampling, Sampling())
    penalties = argument.sampling
    # vLLM's repetition penalty counts the prompt too, so it is already right and must not be repeated.
    if params.repetition_penalty != 1:
        penalties = dataclasses.replace(penalties, repetition_penalty=1.0)
    undo = Sampling(presence_penalty=-params.presence_penalty, frequency_penalty=-params.frequency_penalty)
    return _OwnRequest(argument, penalties, undo)


def _index(rows: Sequence[_Row], like: torch.Tensor) -> torch.Tensor:
    return gumbel.to_device([row.row for row in rows], np.int64, like.device)


def _allow_only(logits: torch.Tensor, rows: Sequence[_Row], tokens: torch.Tensor) -> None:
    """Masks every logit of each of these rows but that of its token."""
    index = _index(rows, logits)
    logits.index_fill_(0, index, -math.inf).index_put_((index, tokens), logits.new_zeros(()))
