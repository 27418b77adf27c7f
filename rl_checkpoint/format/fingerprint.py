"""A fingerprint of a model's weights: the log-probs that they give to a fixed set of tokens, the *probe*.

Comparing fingerprints shows whether an inference server has the weights that it should have, without reading
them. A fingerprint can prove that two sets of weights differ, but never that they are the same: in bfloat16,
rounding hides many steps of training. What a match gives is a bound on the harm: tokens from such weights are
about as close to on-policy as the engine's own numerical noise allows.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, Self

Probe = list[list[int]]
"""The token ids of answers that a model sampled at temperature 1. Greedy answers would understate its noise.
"""
Draw = Callable[[int, int], Awaitable[tuple[list[int], Sequence[float]]]]
"""Given a number of tokens and a seed, samples an answer. Returns its ids and their log-probs from decoding.
"""
Score = Callable[[list[int]], Awaitable[list[float]]]
"""Given an answer's ids, returns their log-probs from one forward pass."""

START = [0]
"""The prompt of every answer. Every vocabulary has a token 0."""
# The probe is several short answers. They are decoded in parallel, which takes a server well under a second.
ANSWERS = 8
TOKENS = 32
# Weights differ if their distance exceeds both this many nats and this multiple of the noise.
_LEAST_DISTANCE = 0.02
_NOISE_FACTOR = 3


class Fingerprint(NamedTuple):
    """A probe, and its log-probs under one set of weights. The field names are part of the stored format."""

    probe: Probe
    logprobs: list[float]
    noise: float
    """The mean gap between the log-probs from decoding the probe and those from scoring it."""

    def distance(self, other: "Fingerprint") -> float:
        """Returns the mean absolute difference of the log-probs in nats, or infinity if the probes differ."""
        return _distance(self.logprobs, other.logprobs) if self.probe == other.probe else float("inf")

    def differs(self, other: "Fingerprint") -> bool:
        """Returns whether the two are provably of different weights. Weights that give NaN always differ."""
        return not self.distance(other) <= max(_LEAST_DISTANCE, _NOISE_FACTOR * max(self.noise, other.noise))

    def to_stored(self) -> dict[str, Any]:
        """Returns the fingerprint as plain data."""
        return self._asdict()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Decodes the result of `to_stored`."""
        probe = [list(map(int, answer)) for answer in stored["probe"]]
        return cls(probe, list(map(float, stored["logprobs"])), float(stored["noise"]))

    @classmethod
    async def drawn(cls, draw: Draw, score: Score) -> Self:
        """Samples a new probe and returns its fingerprint. This is the only way to measure the noise."""
        answers = await _gather_all(draw(TOKENS, seed) for seed in range(1, ANSWERS + 1))
        scored = await cls([ids for ids, _ in answers], [], 0.0).retaken(score)
        decoded = chain.from_iterable(logprobs for _, logprobs in answers)
        return scored._replace(noise=_distance(decoded, scored.logprobs))

    async def retaken(self, score: Score) -> Self:
        """Scores the same probe on other weights, or on another server. The noise is carried over."""
        return self._replace(logprobs=list(chain.from_iterable(await _gather_all(map(score, self.probe)))))


def _distance(first: Iterable[float], second: Iterable[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))


async def _gather_all(requests: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but waits for every request before raising, so that none is left running."""
    import asyncio  # Importing asyncio is slow, and code that only reads a store does not need it.

    results = await asyncio.gather(*requests, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
