"""`killed_trainer.py FOLDER KILLS` trains on a pool, is killed that often, and logs all that happens."""

import random
import sys
from functools import partial

from lives import Log, live
from scripted import WORDS, ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.rollouts import RolloutPool
from rl_checkpoint.rollouts.position import DatasetPosition

SAMPLES, BATCH = 2, 2


def log_passes(log):
    run = SaveLoop.run

    def logged(loop, *arguments):
        name = random.getrandbits(60)
        log("pass", name, loop._protocol._name)
        round_ = run(loop, *arguments)
        if round_.complete:
            log("landed", name)
        return round_

    SaveLoop.run = logged


def log_starting_over(log):
    start_over = DatasetPosition.start_over

    def logged(position, generation):
        log("start over", generation)
        start_over(position, generation)

    DatasetPosition.start_over = logged


def trainer(store, log, life, steps=None):
    rng = random.Random(life)

    def tool(episode, turn, words, idempotency_key):
        log("tool", episode.id, turn, words, idempotency_key, episode.worker.engine.policy_version)
        return rng.randrange(WORDS)

    async def play(episode, task):
        ids = [task]
        for number in range(3):
            turn = await episode.generate(ids, max_tokens=60)
            ids = [await episode.step(partial(tool, episode), number, turn.token_ids)]
        return task

    def worker(spec):
        told = partial(log, "tokens", spec.name)
        return ScriptedWorker(spec, median=8, pause=0.004, seed=rng.random(), on_tokens=told)

    log("life")
    log_passes(log)
    log_starting_over(log)
    with (
        Checkpointer(store, keep=1, config=SaveConfig(stream_every=0.02)) as run,
        RolloutPool(run, [worker] * rng.randint(1, 3), play, range(10**6), samples=SAMPLES, ahead=6) as pool,
    ):
        with Checkpointer(store, read_only=True) as reader:
            last = reader.restore()
        log(
            "restored",
            pool.step,
            {key: len(one.token_ids) for key, one in {**last.prefixes, **last.later}.items()},
        )
        lineage, trained = pool.state.get("lineage", [0]), pool.state.get("trained", [])
        pool.update_weights(pool.step, lineage[-1])
        end = None if steps is None else len(lineage) + steps
        while len(lineage) != end:
            batch = pool.take(BATCH)
            for group in batch:
                assert group.results == [group.task] * SAMPLES
                trained.append(group.task)
                for prefix in group.prefixes:
                    drawn_by = (prefix.token_ids // WORDS)[prefix.loss_mask].tolist()
                    assert drawn_by == [
                        lineage[version] for version in prefix.policy_versions[prefix.loss_mask]
                    ]
            tokens = [prefix.token_ids.tolist() for group in batch for prefix in group.prefixes]
            lineage.append(random.Random(str([lineage[-1], tokens])).randrange(1, 10**6))
            pool.update_weights(len(lineage) - 1, lineage[-1])
            if rng.random() < 0.4 or len(lineage) == end:
                pool.save(len(lineage) - 1, {"lineage": lineage, "trained": trained})


if __name__ == "__main__":
    folder, kills = sys.argv[1], int(sys.argv[2])
    log, moments = Log(f"{folder}/log"), random.Random(0)
    for life in range(kills):
        assert not live(partial(trainer, f"{folder}/store", log, life), moments.uniform(0.05, 1.0))
    assert live(partial(trainer, f"{folder}/store", log, kills, steps=4), 120)
