"""The log-probs that a model's weights give to a probe. They can tell two sets of weights apart.

They can never prove two the same: in bfloat16, rounding hides many steps of training. What they give is a
bound on the harm. The tokens of weights that pass are about as close to on-policy as the engine's own.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, Self

Probe = list[list[int]]
"""Answers that a model wrote itself at temperature 1. Greedy ones would show too little of its noise."""
Draw = Callable[[int, int], Awaitable[tuple[list[int], Sequence[float]]]]
"""Has the model write that many tokens with that seed, and gives their log-probs as they were decoded."""
Score = Callable[[list[int]], Awaitable[list[float]]]

START = [0]
"""The prompt of every answer. Each vocabulary has this token."""
ANSWERS, TOKENS = 8, 32
"""Short answers are decoded side by side, so a probe takes a server well under a second."""
_LEAST_DISTANCE, _NOISE_FACTOR = 0.02, 3


class Fingerprint(NamedTuple):
    """Stores hold these fields."""

    probe: Probe
    logprobs: list[float]
    noise: float
    """How far the server's log-probs of an answer as it was decoded lie from those as it is scored."""

    def distance(self, other: "Fingerprint") -> float:
        """The mean over the probe's tokens, in nats. A model that refuses the other's probe is far off."""
        return _distance(self.logprobs, other.logprobs) if self.probe == other.probe else float("inf")

    def differs(self, other: "Fingerprint") -> bool:
        """Weights that give NaN differ from all."""
        return not self.distance(other) <= max(_LEAST_DISTANCE, _NOISE_FACTOR * max(self.noise, other.noise))

    def to_stored(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        probe = [list(map(int, answer)) for answer in stored["probe"]]
        return cls(probe, list(map(float, stored["logprobs"])), float(stored["noise"]))

    @classmethod
    async def drawn(cls, draw: Draw, score: Score) -> Self:
        """The fingerprint on a new probe. Only drawing one measures the noise."""
        answers = await _together(draw(TOKENS, seed) for seed in range(1, ANSWERS + 1))
        scored = await cls([ids for ids, _ in answers], [], 0.0).retaken(score)
        decoded = chain.from_iterable(logprobs for _, logprobs in answers)
        return scored._replace(noise=_distance(decoded, scored.logprobs))

    async def retaken(self, score: Score) -> Self:
        """The fingerprint of other weights, or on another server, on this probe and with this noise."""
        return self._replace(logprobs=list(chain.from_iterable(await _together(map(score, self.probe)))))


def _distance(first: Iterable[float], second: Iterable[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))


async def _together(requests: Iterable[Awaitable[Any]]) -> list[Any]:
    """Unlike a plain `gather`, it leaves no request running when one fails."""
    import asyncio  # It is slow to import, and the store needs only the stored fields.

    results = await asyncio.gather(*requests, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
