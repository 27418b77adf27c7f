"""`pool_job.py URL` takes four groups from a pool on a scripted server, prints them, and saves only step 1.

With `--die`, it is killed after step 3.
"""

import json
import os
import signal
import sys

import aiohttp

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.rollouts import RolloutPool, RolloutWorker

SERVER = sys.argv[1]


class Worker(RolloutWorker):
    def open_engine(self):
        return OpenAIEngine(f"{SERVER}/v1", "m", self.capture)

    async def load_weights(self, weights):
        async with aiohttp.request("POST", f"{SERVER}/collective_rpc", json={"weights": weights}) as response:
            response.raise_for_status()


def roll_dice():
    """A tool that would give another result if it ran again."""
    return list(os.urandom(8))


async def play(episode, task):
    await episode.generate([task], max_tokens=4)
    dice = await episode.step(roll_dice)
    await episode.generate(dice, max_tokens=4)
    return sum(dice)


with Checkpointer("store") as run, RolloutPool(run, [Worker], play, [1, 2, 3, 4], samples=2) as pool:
    step = pool.step
    pool.update_weights(step, step)
    while groups := pool.take(1):
        (group,) = groups
        step += 1
        tokens = [prefix.token_ids.tolist() for prefix in group.prefixes]
        print(json.dumps({"step": step, "tokens": tokens, "results": group.results}), flush=True)
        pool.update_weights(step, step)
        if step == 1:
            pool.save(step)
        if step == 3 and "--die" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
