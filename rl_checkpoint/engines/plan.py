"""Decides how an engine that does its own sampling, such as vLLM or SGLang, continues an interrupted turn.

Such an engine gets the saved tokens as part of its prompt. That is not enough for settings which depend on
the answer so far, such as a grammar. `StreamingEngine` asks here whether the turn must *restart*, that is,
drop its tokens and be generated again, and which seed to send.

Invariant: the next token has the distribution that it would have had without the interruption. If the engine
cannot guarantee that, the turn restarts, and the call's metadata records it.
"""

import dataclasses
import logging
from typing import Any

import xxhash

from rl_checkpoint import Capture, Prefix, open_sink
from rl_checkpoint.engines.columns import rows_to_keep
from rl_checkpoint.engines.driver import Driver
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.wire import settings

RESTARTS = "engine_restarts"
"""The metadata entry that lists a call's restarts, each with its `reason` and the `tokens` dropped."""

log = logging.getLogger("rl_checkpoint")


async def why_restart(request: TurnRequest, driver: Driver) -> str | None:
    """Returns why the current turn must be generated again, or None if it can be continued."""
    return await why_not_continued(request.sampling, driver) if request.in_mid_turn else None


async def why_not_continued(sampling: Sampling, driver: Driver) -> str | None:
    """Returns why the engine cannot continue a turn with these settings from its middle, or None."""
    obstacles = set(settings.obstacles(vars(sampling), penalises_prompt=driver.penalises_prompt))
    if settings.GRAMMAR in obstacles:
        return "the engine cannot take up a grammar in the middle of its output"
    if settings.REPETITION in obstacles:
        return "the engine's repetition penalty would forget the tokens so far"
    if settings.PENALTY in obstacles and not await driver.has_processor():
        return "presence and frequency penalties need rl_checkpoint's logits processor, on vLLM"
    return None


def rewind(capture: Capture, prefix: Prefix, tokens: int, **options: Any) -> None:
    """Works like `Capture.rewind`, even on a call that has finished. The call is then open again."""
    if prefix.finish_reason is not None:
        capture.release(prefix.call_id)
        capture.resume(dataclasses.replace(prefix, finish_reason=None))
    capture.rewind(prefix.call_id, tokens, **options)


def restart(capture: Capture, call_id: str, sampling: Sampling, tokens: int, reason: str) -> None:
    """Keeps only the first `tokens` of the response, and records why."""
    prefix = capture.prefix(call_id)
    dropped = len(prefix.token_ids) - tokens
    metadata = {RESTARTS: [*prefix.metadata.get(RESTARTS, []), {"reason": reason, "tokens": dropped}]}
    rewind(capture, prefix, tokens, rows=rows_to_keep(prefix, sampling, tokens), metadata=metadata)
    log.warning("call %r loses %d tokens, and generates them again: %s", call_id, dropped, reason)


def as_restarted(prefix: Prefix, sampling: Sampling, tokens: int) -> Prefix:
    """Returns the prefix that `restart` would leave, without changing the call."""
    with Capture(open_sink("memory://")) as scratch:
        scratch.resume(prefix)
        scratch.rewind(prefix.call_id, tokens, rows=rows_to_keep(prefix, sampling, tokens))
        return scratch.prefix(prefix.call_id)


async def seed_for(request: TurnRequest, driver: Driver) -> int:
    """Returns the seed of one request. No two samples, or positions of one sample, get the same noise.

    Where the engine keys its noise by seed and position, a call keeps one seed, and so it continues with the
    tokens of an uninterrupted run. Any other engine starts its generator over with each request. One seed
    would repeat the draws that made the prefix, so the seed depends on where the request starts.
    """
    keyed = request.position > 0 and request.sampling.temperature > 0 and await driver.keys_noise()
    return derived_seed(request.sampling.seed, request.call_id, 0 if keyed else request.position)


def derived_seed(seed: int, call_id: str, position: int) -> int:
    """Hashes a seed, a call id and a position in the response into a 63-bit seed."""
    name = position.to_bytes(8, "little") + call_id.encode("utf-8", "surrogatepass")
    return xxhash.xxh3_64_intdigest(name, seed % 2**64) >> 1
