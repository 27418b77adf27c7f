"""How an engine with a sampler of its own takes up a turn.

Invariant: the next token has the distribution that it would have had without the cut. Where an engine cannot
give that, the turn starts over, and the call says so.
"""

import json
import logging
from typing import Any, Literal, NamedTuple

import xxhash

from rl_checkpoint import Capture
from rl_checkpoint.engines.resume import Request

ROUTES = "routes"
"""The column of expert routes. Row i is of token i, counted from the start of the prompt."""
RESTARTS = "engine_restarts"
"""The metadata entry that lists a call's restarts, each with its `reason` and the `tokens` dropped."""
PROCESSOR_KEY = "rl_checkpoint"
"""The extra argument of a vLLM request that our logits processor reads."""
PROBE, PROBE_ANSWER = "probe", (17, 11, 29, 13)
"""A value of that argument, and the tokens with which the processor answers it."""

log = logging.getLogger("rl_checkpoint")


class Plan(NamedTuple):
    action: Literal["continue", "reseed", "restart"]
    """"reseed" continues in the same distribution, but with other draws than an uninterrupted run's."""
    reason: str | None = None


def plan(request: Request, *, processor: bool) -> Plan:
    """`processor` says that the engine is known to apply our sampler."""
    sampling = request.sampling
    if len(request.ids) == request.turn_start:
        return Plan("continue")
    if sampling.structured_outputs:
        return Plan("restart", "the engine cannot take up a grammar in the middle of its output")
    if processor:
        return Plan("continue")
    if sampling.presence_penalty or sampling.frequency_penalty:
        return Plan("restart", "presence and frequency penalties need rl_checkpoint's logits processor")
    if sampling.temperature:
        return Plan("reseed", "the engine's generator would start over, and repeat its draws")
    return Plan("continue")


def restart(capture: Capture, request: Request, reason: str) -> None:
    """Drops the current turn, and no earlier one. The request is void afterwards."""
    dropped = len(request.ids) - request.turn_start
    prefix = capture.prefix(request.call_id)
    earlier = prefix.metadata.get(RESTARTS, [])
    capture.rewind(
        request.call_id,
        request.turn_start - request.prompt_length,
        rows={ROUTES: max(0, request.turn_start - 1)} if ROUTES in prefix.columns else None,
        metadata={RESTARTS: [*earlier, {"reason": reason, "tokens": dropped}]},
    )
    log.warning("call %r starts its turn over, and loses %d tokens: %s", request.call_id, dropped, reason)


def settings(request: Request) -> dict[str, Any]:
    """What to ask of the engine's own sampler, under vLLM's names. It is right with or without our processor.

    Every setting is given, as a server fills in the rest from the model's generation config. Stop strings are
    not: the engine would miss one that begins in the prefix, so `Request.advance` matches them.
    """
    sampling = request.sampling
    asked = sampling.to_dict() | {
        "seed": derived_seed(request),
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
    }
    return {name: value for name, value in asked.items() if name != "stop" and value is not None}


def derived_seed(request: Request) -> int:
    """A seed for each call and starting point: no two samples, and no two parts of one, share their draws."""
    name = request.position.to_bytes(8, "little") + request.call_id.encode("utf-8", "surrogatepass")
    return xxhash.xxh3_64_intdigest(name, request.sampling.seed) >> 1


def processor_arguments(request: Request) -> dict[str, str]:
    """What our logits processor cannot tell from the request. An engine without it ignores them."""
    told = {
        "call_id": request.call_id,
        "sampling": request.sampling.to_dict() | {"stop": None, "structured_outputs": None},
        "prompt_length": request.prompt_length,
        "turn_start": request.turn_start,
        "min_length": len(request.ids) + request.min_tokens,
        "end_token_ids": sorted(request.end_token_ids),
    }
    return {PROCESSOR_KEY: json.dumps(told)}
