"""Translates a turn into vLLM's sampling parameters, both for `VLLMEngine` and for vLLM's server.

It also defines the extra argument through which a request tells `KeyedSampler` about its call. This module
does not import vLLM, so that a client of the server need not have it installed.
"""

import dataclasses
import json
from typing import Any, NamedTuple, Self

from rl_checkpoint.engines.driver import Submission
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import RECORDING, Sampling
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks

PROCESSOR_KEY = "rl_checkpoint"
"""The extra argument of a vLLM request that our logits processor reads."""
PROBE = "probe"
"""A request sets that argument to this value to test whether the server runs the processor."""
PROBE_ANSWER = (17, 11, 29, 13)
"""The tokens that the processor makes such a request generate."""

_MAX_END_TOKENS = 128


def settings(submission: Submission) -> dict[str, Any]:
    """Returns the request's sampling parameters under vLLM's names. They hold with or without our processor.

    Every parameter is sent, because a server fills in missing ones from the model's generation config. Stop
    strings are the exception: vLLM would miss one that begins in the saved tokens, so `TurnRequest.advance`
    matches them instead.
    """
    request = submission.request
    params = request.sampling.to_dict() | {
        "seed": submission.seed,
        "top_k": request.sampling.top_k or -1,
        "min_p": request.sampling.min_p,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "logprobs": request.sampling.top_logprobs,
    }
    return {
        name: value
        for name, value in params.items()
        if name not in ("stop", *RECORDING) and value is not None
    }


def check_limits(request: TurnRequest) -> None:
    """Raises `EngineError` for settings that would crash vLLM's V2 runner, and every request on it."""
    if request.min_tokens and len(request.end_token_ids) >= _MAX_END_TOKENS:
        raise EngineError(f"with min_tokens, vLLM takes fewer than {_MAX_END_TOKENS} stop_token_ids")


class ProcessorArgument(NamedTuple):
    """What our logits processor is told about a call. Lengths count from the start of the call's prompt."""

    call_id: str
    sampling: Sampling
    prompt_length: int
    turn_start: int
    min_length: int
    """No end token is allowed until the call has this length."""
    end_token_ids: list[int]

    @classmethod
    def of(cls, request: TurnRequest) -> Self:
        """Describes a request, without the settings that vLLM or `TurnRequest` take care of."""
        needless = {name: getattr(Sampling(), name) for name in ("stop", "structured_outputs", "logit_bias")}
        needless |= {name: getattr(Sampling(), name) for name in RECORDING}
        return cls(
            request.call_id,
            dataclasses.replace(request.sampling, **needless),
            request.prompt_length,
            request.turn_start,
            len(request.ids) + request.min_tokens,
            sorted(request.end_token_ids),
        )

    def extra_args(self) -> dict[str, str]:
        """Returns the request's `extra_args`, which the server calls `vllm_xargs`."""
        return {PROCESSOR_KEY: json.dumps(self._asdict() | {"sampling": self.sampling.to_dict()})}

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads what `extra_args` has written. Any client can send it, so it is checked in full."""
        try:
            argument = json.loads(text)
            lengths = ("prompt_length", "turn_start", "min_length")
            return cls(
                call_id=checks.name("call_id", argument["call_id"]),
                sampling=Sampling.from_dict(argument["sampling"]),
                end_token_ids=[
                    checks.whole_number("an end token", token) for token in argument["end_token_ids"]
                ],
                **{name: checks.whole_number(name, argument[name]) for name in lengths},
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InvalidValueError(f"bad {PROCESSOR_KEY} argument: {error!r}") from None
