"""How an engine that does its own sampling, such as vLLM, continues a partly generated turn.

Invariant: the next token has the distribution that it would have had without the interruption. If the engine
cannot guarantee that, the turn is generated again, and the call's metadata records the restart.
"""

import json
import logging
from typing import Any, Literal, NamedTuple

import xxhash

from rl_checkpoint import Capture
from rl_checkpoint.engines.resume import Request

ROUTES = "routes"
"""The column of expert routes. Row i belongs to token i, counted from the start of the prompt."""
RESTARTS = "engine_restarts"
"""The metadata entry that lists a call's restarts, each with its `reason` and the `tokens` dropped."""
PROCESSOR_KEY = "rl_checkpoint"
"""The extra argument of a vLLM request that our logits processor reads."""
PROBE, PROBE_ANSWER = "probe", (17, 11, 29, 13)
"""To detect the processor, a request sets that argument to `PROBE`. It then generates `PROBE_ANSWER`."""

log = logging.getLogger("rl_checkpoint")


class Plan(NamedTuple):
    """What to do with a partly generated turn, and why if it is not simply continued."""

    action: Literal["continue", "reseed", "restart"]
    """With "reseed", the distribution is the same, but the tokens differ from an uninterrupted run's."""
    reason: str | None = None


def plan(request: Request, *, processor: bool) -> Plan:
    """Plans how a turn resumes. `processor` says that the engine is known to run our logits processor."""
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
    """Drops the tokens of the current turn, and keeps earlier turns. `request` is stale afterwards."""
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
    """The request's sampling parameters, under vLLM's names. They are right with or without our processor.

    Every parameter is sent, because a server fills in missing ones from the model's generation config. Stop
    strings are the exception: the engine would miss one that begins in the prefix, so `Request.advance`
    matches them instead.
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
    """A seed that depends on the call and on the position where this request starts.

    So no two samples, and no two requests of one sample, use the same random numbers.
    """
    name = request.position.to_bytes(8, "little") + request.call_id.encode("utf-8", "surrogatepass")
    return xxhash.xxh3_64_intdigest(name, request.sampling.seed) >> 1


def processor_arguments(request: Request) -> dict[str, str]:
    """The extra arguments that tell our logits processor about the call. Other engines ignore them."""
    told = {
        "call_id": request.call_id,
        "sampling": request.sampling.to_dict() | {"stop": None, "structured_outputs": None},
        "prompt_length": request.prompt_length,
        "turn_start": request.turn_start,
        "min_length": len(request.ids) + request.min_tokens,
        "end_token_ids": sorted(request.end_token_ids),
    }
    return {PROCESSOR_KEY: json.dumps(told)}
