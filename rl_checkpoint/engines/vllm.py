"""Generates a capture's calls on vLLM's `AsyncLLM`.

The logits processor here makes a resumed call sample the same tokens as an uninterrupted one.
"""

import functools
import json
import math
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from rl_checkpoint import Capture
from rl_checkpoint.engines.async_engine import ABORT, Delta, StreamingEngine
from rl_checkpoint.engines.gumbel import scores
from rl_checkpoint.engines.plan import (
    PROBE,
    PROBE_ANSWER,
    PROCESSOR_KEY,
    ROUTES,
    processor_arguments,
    settings,
)
from rl_checkpoint.engines.resume import ModelFacts, Request, decoder
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks

__all__ = ["KeyedSampler", "VLLMEngine"]

# When our logits processor picks the token, these settings turn off vLLM's own sampling and penalties.
_GREEDY = {
    "temperature": 0.0,
    "seed": None,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class VLLMEngine(StreamingEngine):
    """Generates the calls of `capture` on an `AsyncLLM`, which the caller must still shut down."""

    def __init__(self, llm: Any, capture: Capture, *, policy_version: int = 0) -> None:
        super().__init__(capture, policy_version=policy_version)
        config = llm.model_config
        _check_logprobs(config)
        self._llm = llm
        self._processor = any(given in (KeyedSampler, _NAME) for given in config.logits_processors or ())
        self._routes: bool = llm.vllm_config.aux_output_config.enable_return_routed_experts
        eos = config.try_get_generation_config().get("eos_token_id")
        ends = {*(eos if isinstance(eos, list) else [eos]), getattr(llm.tokenizer, "eos_token_id", None)}
        self._facts = ModelFacts(
            eos_token_ids=frozenset(token for token in ends if token is not None),
            context_length=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            decode=decoder(llm.tokenizer),
        )

    async def model_facts(self) -> ModelFacts:
        return self._facts

    async def has_processor(self, request: Request) -> bool:
        return self._processor

    async def flush_cache(self) -> None:
        if not await self._llm.reset_prefix_cache(reset_running_requests=True):
            raise EngineError("vLLM could not drop the KV cache of the old weights")

    async def stream(self, request: Request) -> AsyncGenerator[Delta, None]:
        asked = settings(request)
        if self._processor:
            asked |= _GREEDY | {"extra_args": processor_arguments(request)}
        async with aclosing(self._outputs(request.ids.tolist(), asked)) as outputs:
            async for output in outputs:
                ids = list(output.token_ids)
                logprobs = [top[token].logprob for token, top in zip(ids, output.logprobs or (), strict=True)]
                yield Delta(ids, logprobs, output.finish_reason, output.routed_experts)

    async def attempt(self, call_id: str, keep_open: bool) -> str:
        reason = await super().attempt(call_id, keep_open)
        if self._routes and reason != ABORT and not await self._fetch_routes(call_id):
            return ABORT
        return reason

    async def _fetch_routes(self, call_id: str) -> bool:
        """Fetches the call's missing expert routes. Returns False if vLLM aborted that request.

        vLLM returns routes only when it ends a request itself, so a turn that we ended needs one more
        request.
        """
        prefix = self.capture.prefix(call_id)
        ids = [*prefix.prompt_ids.tolist(), *prefix.token_ids.tolist()][:-1]
        rows = len(prefix.columns.get(ROUTES, ()))
        if rows >= len(ids):
            return True
        *_, last = [output async for output in self._outputs(ids, {"max_tokens": 1, "temperature": 0.0})]
        if last.routed_experts is not None:
            self.capture.update(call_id, columns={ROUTES: last.routed_experts[rows : len(ids)]})
        return bool(last.finish_reason != ABORT)

    async def _outputs(self, ids: list[int], asked: dict[str, Any]) -> AsyncGenerator[Any, None]:
        try:
            if grammar := asked.get("structured_outputs"):
                asked = asked | {"structured_outputs": StructuredOutputsParams(**grammar)}
            params = SamplingParams(
                **asked, logprobs=0, detokenize=False, output_kind=RequestOutputKind.DELTA
            )
            results = self._llm.generate(tokens_input(ids), params, uuid.uuid4().hex)
            async with aclosing(results):
                async for result in results:
                    yield result.outputs[0]
        except (VLLMError, ValueError) as error:
            raise EngineError(f"vLLM: {error or type(error).__name__}") from error


class KeyedSampler(AdapterLogitsProcessor):  # type: ignore[misc]
    """A vLLM logits processor that samples our requests with `gumbel.scores`, and ignores other requests.

    Every token but the sampled one gets -inf, so vLLM's own sampling parameters no longer matter.
    """

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device, is_pin_memory)
        _check_logprobs(vllm_config.model_config)

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """Rejects a bad request early, because an exception during sampling would crash the whole engine."""
        told = (params.extra_args or {}).get(PROCESSOR_KEY)
        if told not in (None, PROBE):
            _Turn.parse(told)

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        told = (params.extra_args or {}).get(PROCESSOR_KEY)
        if told == PROBE:
            return _answer_probe
        return None if told is None else functools.partial(_pick, _Turn.parse(told))


_NAME = f"{__name__}:{KeyedSampler.__name__}"


@dataclass(frozen=True)
class _Turn:
    """The parsed form of the argument that `processor_arguments` sends with a request."""

    call_id: str
    sampling: Sampling
    prompt_length: int
    turn_start: int
    min_length: int
    end_token_ids: list[int]

    @classmethod
    def parse(cls, text: str) -> "_Turn":
        try:
            told = json.loads(text)
            lengths = ("prompt_length", "turn_start", "min_length")
            return cls(
                call_id=checks.name("call_id", told["call_id"]),
                sampling=Sampling.from_dict(told["sampling"]),
                end_token_ids=[checks.whole_number("an end token", token) for token in told["end_token_ids"]],
                **{name: checks.whole_number(name, told[name]) for name in lengths},
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InvalidValueError(f"bad {PROCESSOR_KEY} argument: {error!r}") from None


class _Draw:
    """The `gumbel.Draw` for one decoding step. `given` is vLLM's prompt, which includes the saved prefix."""

    def __init__(self, turn: _Turn, given: list[int], generated: list[int], vocab_size: int) -> None:
        self._given, self._generated = given, generated
        length = len(given) + len(generated)
        self.call_id, self.sampling, self.turn_start = turn.call_id, turn.sampling, turn.turn_start
        self.position = max(0, length - turn.prompt_length)
        self.min_tokens = max(0, turn.min_length - length)
        self.end_token_ids = [token for token in turn.end_token_ids if token < vocab_size]

    @functools.cached_property
    def ids(self) -> Sequence[int]:
        return self._given + self._generated


def _pick(turn: _Turn, given: list[int], generated: list[int], logits: torch.Tensor) -> torch.Tensor:
    return _only(scores(logits, _Draw(turn, given, generated, len(logits))).argmax(), logits)


def _answer_probe(generated: list[int], logits: torch.Tensor) -> torch.Tensor:
    token = PROBE_ANSWER[len(generated) % len(PROBE_ANSWER)] % len(logits)
    return _only(torch.tensor(token, device=logits.device), logits)


def _only(token: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return torch.full_like(logits, -math.inf).index_fill_(0, token[None], 0.0)


def _check_logprobs(config: Any) -> None:
    if config.logprobs_mode != "raw_logprobs":
        raise InvalidValueError(f"logprobs_mode must be 'raw_logprobs', not {config.logprobs_mode!r}")
