"""The vLLM logits processor that carries a call's sampling across a cut, on either model runner.

vLLM takes a resumed call's saved tokens for a prompt, so its presence and frequency penalties miss them. The
processor counts them. It then draws the token with the noise of `gumbel.py` and bars all others, so that
vLLM's own sampling no longer matters.

An engine that reports processed log-probs would then report 0 for every token. So on such an engine the
processor stops after the penalties, and leaves the draw to the V2 runner, whose noise is keyed too.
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


class _Admitted(NamedTuple):
    """A request of ours that the runner holds."""

    told: ProcessorArgument | None
    """It is None for a probe."""
    ours: Sampling
    """The penalties that are left for the processor to apply."""
    undo: Sampling
    """Penalties that cancel the presence and frequency penalties that vLLM has already applied."""


class _Row(NamedTuple):
    """A row of one step's logits. Its request has `length` tokens, of which `given` are its prompt."""

    row: int
    request: _Admitted
    given: int
    length: int


class KeyedSampler(AdapterLogitsProcessor, LogitsProcessor):  # type: ignore[misc]
    """A vLLM logits processor that samples our requests as `TransformersEngine` does, and ignores others."""

    def __init__(self, vllm_config: Any, *runner: Any) -> None:
        """The V1 runner passes a device and `is_pin_memory`, and the V2 runner its requests' state."""
        self._state = runner[0] if len(runner) == 1 else None
        if self._state is None:
            AdapterLogitsProcessor.__init__(self, vllm_config, *runner)
        mode = vllm_config.model_config.logprobs_mode
        self._draws = mode == "raw_logprobs"
        if not self._draws and (self._state is None or mode != "processed_logprobs"):
            raise InvalidValueError(
                f"KeyedSampler needs logprobs_mode 'raw_logprobs', or on the V2 model runner "
                f"'processed_logprobs', not {mode!r}"
            )
        if vllm_config.speculative_config is not None:
            raise InvalidValueError("KeyedSampler does not work with speculative decoding")
        self._slots: dict[int, _Admitted | None] = {}

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """Rejects a bad request early, because an exception during sampling would crash the whole engine."""
        _admit(params, penalised=False)

    def apply(self, logits: torch.Tensor, ctx: Any = None) -> torch.Tensor:
        rows, history = self._v1_rows(logits.device) if ctx is None else self._v2_rows(ctx)
        if probes := [row for row in rows if row.request.told is None]:
            turns = [PROBE_ANSWER[(row.length - row.given) % len(PROBE_ANSWER)] for row in probes]
            _allow_only(logits, probes, gumbel.to_device(turns, np.int64, logits.device) % logits.shape[1])
        if calls := [(row, row.request.told) for row in rows if row.request.told is not None]:
            self._sample(logits, calls, history)
        return logits

    def _sample(
        self,
        logits: torch.Tensor,
        calls: Sequence[tuple[_Row, ProcessorArgument]],
        history: Callable[[Sequence[_Row]], torch.Tensor],
    ) -> None:
        rows = [row for row, _ in calls]
        index = _index(rows, logits)
        scores = logits[index].float()
        if any(has_penalty(row.request.ours) for row in rows):
            ids, lengths = history(rows), [row.length for row in rows]
            gumbel.penalise(scores, [row.request.undo for row in rows], ids, [r.given for r in rows], lengths)
            starts = [told.turn_start for _, told in calls]
            gumbel.penalise(scores, [row.request.ours for row in rows], ids, starts, lengths)
        if not self._draws:
            logits[index] = scores
            return
        draws = [
            gumbel.Draw(
                told.call_id,
                told.sampling,
                max(0, row.length - told.prompt_length),
                max(0, told.min_length - row.length),
                [token for token in told.end_token_ids if token < logits.shape[1]],
            )
            for row, told in calls
        ]
        for stage in (gumbel.hold_back_ends, gumbel.temper, gumbel.truncate):
            stage(scores, draws)
        _allow_only(logits, rows, gumbel.pick(scores, draws))

    # The V2 runner keeps each request in a slot, and calls the processor after its own penalties.

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._slots[req_idx] = _admit(sampling_params, penalised=True)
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

    # The V1 runner calls the processor before its own penalties. Its adapter keeps, for each row, a partial
    # function of the request's prompt and its growing output. We only read that: we do not call it per row.

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        if (request := _admit(params, penalised=False)) is None:
            return None
        return lambda given, generated, logits: (request, given, generated)

    def _v1_rows(self, device: torch.device) -> tuple[list[_Row], Callable[[Sequence[_Row]], torch.Tensor]]:
        held = {row: read(None) for row, read in self.req_info.items()}
        rows = [
            _Row(row, request, len(given), len(given) + len(new))
            for row, (request, given, new) in held.items()
        ]
        return rows, lambda rows: gumbel.padded([held[r.row][1] + held[r.row][2] for r in rows], device)


def _admit(params: Any, *, penalised: bool) -> _Admitted | None:
    """Reads a request's argument. `penalised` says that vLLM applies the request's penalties before us."""
    text = (params.extra_args or {}).get(PROCESSOR_KEY)
    if text is None:
        return None
    if text == PROBE:
        return _Admitted(None, Sampling(), Sampling())
    told = ProcessorArgument.parse(text)
    if not penalised:
        return _Admitted(told, told.sampling, Sampling())
    ours = told.sampling
    if params.repetition_penalty != 1:  # vLLM's counts the prompt too, so it is right as it is.
        ours = dataclasses.replace(ours, repetition_penalty=1.0)
    undo = Sampling(presence_penalty=-params.presence_penalty, frequency_penalty=-params.frequency_penalty)
    return _Admitted(told, ours, undo)


def _index(rows: Sequence[_Row], like: torch.Tensor) -> torch.Tensor:
    return gumbel.to_device([row.row for row in rows], np.int64, like.device)


def _allow_only(logits: torch.Tensor, rows: Sequence[_Row], tokens: torch.Tensor) -> None:
    index = _index(rows, logits)
    logits.index_fill_(0, index, -math.inf).index_put_((index, tokens), logits.new_zeros(()))
