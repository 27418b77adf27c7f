"""A request in vLLM's terms, for the engine in this process and for its server. It does not import vLLM."""

import dataclasses
import json
from typing import Any, NamedTuple, Self

from rl_checkpoint.engines.driver import Submission
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.sampling import RECORDING, Sampling
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks

PROCESSOR_KEY = "rl_checkpoint"
"""The extra argument of a vLLM request that our logits processor reads."""
PROBE, PROBE_ANSWER = "probe", (17, 11, 29, 13)
"""To detect the processor, a request sets that argument to `PROBE`. It then generates `PROBE_ANSWER`."""

_MAX_END_TOKENS = 128


def settings(submission: Submission) -> dict[str, Any]:
    """The request's sampling parameters, under vLLM's names. They are right with or without our processor.

    Every parameter is sent, because a server fills in missing ones from the model's generation config. Stop
    strings are the exception: the engine would miss one that begins in the prefix, so `Request.advance`
    matches them instead.
    """
    request = submission.request
    asked = request.sampling.to_dict() | {
        "seed": submission.seed,
        "top_k": request.sampling.top_k or -1,
        "min_p": request.sampling.min_p,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "logprobs": request.sampling.top_logprobs,
    }
    return {
        name: value for name, value in asked.items() if name not in ("stop", *RECORDING) and value is not None
    }


def check_limits(request: Request) -> None:
    """vLLM's V2 model runner finds this out in its worker, and dies with every request that it holds."""
    if request.min_tokens and len(request.end_token_ids) >= _MAX_END_TOKENS:
        raise EngineError(f"with min_tokens, vLLM takes fewer than {_MAX_END_TOKENS} stop_token_ids")


class ProcessorArgument(NamedTuple):
    """What our logits processor is told about a call. Lengths count from the start of the call's prompt."""

    call_id: str
    sampling: Sampling
    prompt_length: int
    turn_start: int
    min_length: int
    end_token_ids: list[int]

    @classmethod
    def of(cls, request: Request) -> Self:
        """It leaves out the settings that vLLM or our own side takes care of."""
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
        return {PROCESSOR_KEY: json.dumps(self._asdict() | {"sampling": self.sampling.to_dict()})}

    @classmethod
    def parse(cls, text: str) -> Self:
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
