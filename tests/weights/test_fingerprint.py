"""When two fingerprints differ, on a stand-in for a GPU whose log-probs change from batch to batch."""

import asyncio

import numpy as np
import pytest

from rl_checkpoint.format.fingerprint import Fingerprint


class NoisyModel:
    """Token `t` has the log-prob `-t / 100 - drift`, give or take `noise`."""

    def __init__(self, noise, drift=0.0):
        self.noise = noise
        self.drift = drift
        self.random = np.random.default_rng(0)

    async def score(self, ids):
        return list(self.random.laplace(-np.array(ids) / 100 - self.drift, self.noise))

    async def draw(self, tokens, seed):
        ids = np.random.default_rng(seed).integers(100, 1000, tokens).tolist()
        return ids, await self.score(ids)


def fingerprint(model):
    return asyncio.run(Fingerprint.drawn(model.draw, model.score))


def test_noise_above_the_least_distance_is_not_taken_for_other_weights():
    model = NoisyModel(0.03)
    first = fingerprint(model)
    others = [asyncio.run(first.retaken(model.score)) for _ in range(100)]
    assert min(map(first.distance, others)) > 0.02 and not any(map(first.differs, others))


@pytest.mark.parametrize(
    ("noises", "drift", "differs"),
    [
        ((0, 0), 0.01, False),
        ((0, 0), 0.03, True),
        ((0, 0.03), 0.03, False),
        ((0.03, 0), 0.03, False),
        ((0.03, 0.03), 0.3, True),
    ],
)
def test_a_drift_counts_if_it_is_well_over_the_noise_of_the_noisier_side(noises, drift, differs):
    first = fingerprint(NoisyModel(noises[0]))
    second = fingerprint(NoisyModel(noises[1], drift))
    assert first.differs(second) == differs
