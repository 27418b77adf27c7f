"""A stand-in for a model and its engine, for runs that must be killed hundreds of times.

Answers have log-normal lengths. Like a sampled answer, one that is continued has the length that its prefix
allows, and one that starts over gets a new length. A token names the weights that drew it.
"""

import asyncio
import math
import random
from statistics import NormalDist

from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Delta, Driver
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.rollouts import RolloutWorker

WORDS = 1_000


def draw_length(rng, median, so_far=0):
    """The length of an answer, given that it is longer than `so_far`."""
    logs = NormalDist(math.log(median), 1.0)
    reached = logs.cdf(math.log(so_far)) if so_far else 0.0
    return max(so_far + 1, math.ceil(math.exp(logs.inv_cdf(min(rng.uniform(reached, 1), 1 - 1e-12)))))


class ScriptedEngine(StreamingEngine, Driver):
    """Gives each call `chunk` tokens every `pause` seconds. `on_tokens(call_id, length, version)` is told."""

    facts = ModelFacts()

    def __init__(self, capture, *, median, pause, chunk=1, seed=0, on_tokens=None):
        super().__init__(capture)
        self.median, self.pause, self.chunk, self.on_tokens = median, pause, chunk, on_tokens
        self.rng, self.weights = random.Random(seed), 0

    async def driver(self):
        return self

    async def stream(self, submission):
        request = submission.request
        so_far = len(request.ids) - request.turn_start
        left = draw_length(self.rng, self.median, so_far) - so_far
        while left:
            await asyncio.sleep(self.pause)
            count = min(left, self.chunk)
            left -= count
            ids = [self.weights * WORDS + self.rng.randrange(WORDS) for _ in range(count)]
            before = request.position
            try:
                yield Delta(ids, [-1.0] * count, None if left else "stop")
            finally:  # By now the tokens are in the capture, and `request` has moved on.
                if self.on_tokens:
                    self.on_tokens(request.call_id, before, request.position, self.policy_version)


class ScriptedWorker(RolloutWorker):
    """Its weights are a number."""

    def __init__(self, spec, **settings):
        super().__init__(spec)
        self.settings = {"median": 4, "pause": 0.001} | settings

    async def open_engine(self):
        return ScriptedEngine(self.capture, **self.settings)

    async def load_weights(self, weights):
        self.engine.weights = weights
