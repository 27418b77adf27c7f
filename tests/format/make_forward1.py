"""Writes a sample of what format 1 holds for rolling forward and for episodes, into a new folder.

    PYTHONPATH=benchmarks python tests/format/make_forward1.py FOLDER

The committed `forward1/` stands for users' stores. If a release cannot read it, mend the release.
"""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from scripted import ScriptedEngine

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.engines.driver import Delta
from rl_checkpoint.rollouts import EpisodeError, RolloutPool, RolloutWorker, StepError


def make_store(folder):
    with Checkpointer(folder, keep=1) as run:
        capture = run.capture("worker")
        capture.begin("held", [1])
        capture.begin("trained", [2])
        capture.append("held", [10], [-0.5], policy_version=4)
        run.save(4, [capture], state={"cursor": 2}, calls=["held"], policy_version=4)
        capture.append("held", [11], [-0.5], policy_version=4)
        capture.append("trained", [20], [-0.5], policy_version=4)
        capture.begin("carried", [3])
        capture.append("carried", [30], [-0.5], policy_version=4)
        capture.cut()
    with Checkpointer(folder, keep=1) as run:
        capture = run.capture("worker")
        run.restore([capture])
        capture.append_context("held", [90])
        capture.append("held", [12], [-0.5], policy_version=4)
        capture.begin("streamed", [4])
        capture.append("streamed", [40], [-0.5], policy_version=4)
        capture.cut()
        capture.append("held", [13], [-0.5], policy_version=5)
        capture.cut()


class Counting(ScriptedEngine):
    """A turn is three tokens that count up from `first`. With `breaks`, a second turn fails after two."""

    first, breaks = 0, False

    async def stream(self, submission):
        request = submission.request
        for number in range(len(request.ids) - request.turn_start, 3):
            if self.breaks and number == 2 and request.turn_start > 1:
                raise RuntimeError("cut")
            yield Delta([self.first + number], [-1.0], "stop" if number == 2 else None)


class Worker(RolloutWorker):
    def __init__(self, spec, first, breaks=False):
        super().__init__(spec)
        self.first, self.breaks = first, breaks

    def open_engine(self):
        engine = Counting(self.capture, median=1, pause=0)
        engine.first, engine.breaks = self.first, self.breaks
        return engine


async def play(tool, episode, task):
    turn = await episode.generate([task], max_tokens=8, sampling={"temperature": 0.5})
    found = await episode.step(tool, {"words": turn.token_ids, "exact": True})
    with suppress(StepError):
        await episode.step(tool, None)
    turn = await episode.generate(found)
    return turn.token_ids


def search(query):
    return [50 + word for word in query["words"]]


def make_pool(folder):
    workers, config = [partial(Worker, first=10, breaks=True)], SaveConfig(stream_every=0.05)
    with (
        Checkpointer(folder, config=config) as run,
        RolloutPool(run, workers, partial(play, search), [7]) as pool,
        suppress(EpisodeError),
    ):
        pool.take(1)


def make(folder):
    folder.mkdir()
    make_store(folder / "store")
    make_pool(folder / "pool")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
