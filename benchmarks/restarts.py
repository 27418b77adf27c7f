"""One training job under random kills, in three ways: start over, keep finished answers, keep everything.

The pool, the store and the kills are real. The model is scripted (see scripted.py), training is a pause, and
a restart is a fork, so it loads no model.
"""

import dataclasses
import random
import statistics
import time
from functools import partial

from lives import Log, live, read_log
from race import scratch, table
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import RolloutPool

STEPS, GROUPS, SAMPLES = 8, 16, 8
MEDIAN, LIMIT, TOKENS_A_SECOND, CHUNK = 800, 8_000, 2_000, 100
TRAINING, STREAM_EVERY, MEAN_LIFE = 0.2, 0.1, 3.0
WAYS = {
    "start over": lambda prefix: False,
    "keep finished answers": lambda prefix: prefix.finish_reason is not None,
    "rl-checkpoint": lambda prefix: True,
}
UNDISTURBED = "no kills"


class Forgetful(Checkpointer):
    """Each step draws its own groups, so all that a restart can keep is in `later`."""

    keeps = None

    def restore(self, *arguments, **options):
        last = super().restore(*arguments, **options)
        return last and dataclasses.replace(
            last, later={k: v for k, v in last.later.items() if self.keeps(v)}
        )


async def answer(episode, task):
    await episode.generate([task], max_tokens=LIMIT)


def trainer(store, log, keeps, seed):
    speed = {"chunk": CHUNK, "pause": CHUNK / TOKENS_A_SECOND}
    told = lambda call_id, before, after, version: log("tokens", after - before)  # noqa: E731
    worker = partial(ScriptedWorker, median=MEDIAN, seed=seed, on_tokens=told, **speed)
    with Forgetful(store, config=SaveConfig(stream_every=STREAM_EVERY)) as run:
        run.keeps = keeps
        with RolloutPool(run, [worker], answer, range(STEPS * GROUPS), samples=SAMPLES) as pool:
            lengths = pool.state.get("lengths", [])
            pool.update_weights(pool.step, 0)
            while groups := pool.take(GROUPS):
                time.sleep(TRAINING)
                lengths += [len(prefix.token_ids) for group in groups for prefix in group.prefixes]
                pool.save(pool.step + 1, {"lengths": lengths})
                pool.update_weights(pool.step, 0)


def one_job(keeps, seed, *, kills):
    """The ways get the same lifetimes, in the same order."""
    moments, began = random.Random(seed), time.monotonic()
    with scratch() as folder:
        log, lives = Log(f"{folder}/log"), 0
        while True:
            job = partial(trainer, f"{folder}/store", log, keeps, f"{seed}/{lives}")
            if live(job, moments.expovariate(1 / MEAN_LIFE) if kills else None):
                break
            lives += 1
        seconds = time.monotonic() - began
        lengths = Checkpointer(f"{folder}/store", read_only=True).restore().state["lengths"]
        generated = sum(count for _, count in read_log(log.path))
    return {"kills": lives, "seconds": seconds, "again": generated - sum(lengths), "lengths": lengths}


def restarts(rounds, plot=None):
    """Every figure is a sum or a mean over the rounds."""
    results = {}
    for name, keeps in {UNDISTURBED: WAYS["rl-checkpoint"], **WAYS}.items():
        jobs = [one_job(keeps, seed, kills=name != UNDISTURBED) for seed in range(rounds)]
        results[name] = {key: sum((job[key] for job in jobs), type(jobs[0][key])()) for key in jobs[0]}
    base = results[UNDISTURBED]
    rows = [
        [
            name,
            one["kills"],
            f"{one['again'] / sum(one['lengths']):.1%}",
            f"{one['seconds'] / rounds:.0f} ({one['seconds'] / base['seconds']:.2f}x)",
            f"{statistics.mean(one['lengths']):,.0f} ± {_error(one['lengths']):.0f}",
            f"{_long(one['lengths']):.1%}",
        ]
        for name, one in results.items()
    ]
    table(
        ["", "kills", "tokens generated twice", "seconds", "mean length", f"over {LIMIT // 2:,} tokens"], rows
    )
    if plot:
        _plot(results, plot)


def _error(lengths):
    return statistics.stdev(lengths) / len(lengths) ** 0.5


def _long(lengths):
    return sum(length > LIMIT // 2 for length in lengths) / len(lengths)


def _plot(results, path):
    from matplotlib.figure import Figure

    base, figure = results[UNDISTURBED], Figure((11, 2.6), layout="constrained")
    measures = {
        "tokens generated twice": (lambda one: one["again"] / sum(one["lengths"]), "{:.0%}"),
        "time to finish": (lambda one: one["seconds"] / base["seconds"], "{:.2f}x"),
        "mean length of answers trained on": (lambda one: statistics.mean(one["lengths"]), "{:,.0f}"),
    }
    colours = ["#999999", "#e69f00", "#e69f00", "#0072b2"]
    panels = figure.subplots(1, 3, sharey=True)
    for panel, (title, (measure, form)) in zip(panels, measures.items(), strict=True):
        values = list(map(measure, results.values()))
        panel.bar_label(panel.barh(list(results), values, color=colours), fmt=form, padding=3)
        panel.set(title=title, xlim=(0, 1.2 * max(values)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
