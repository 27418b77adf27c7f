"""A training job that saves every few steps: under random kills, and what its log of steps costs.

The pool, the store and the kills are real. The model is scripted (see scripted.py), training is a pause, and
a restart is a fork, so it loads no model.
"""

import itertools
import multiprocessing
import random
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from lives import Log, live, read_log
from race import scratch, table
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import RolloutPool

STEPS, GROUPS, SAMPLES = 60, 4, 8
MEDIAN, LIMIT, TOKENS_A_SECOND, CHUNK = 100, 1_000, 500, 50
TRAINING, STREAM_EVERY = 0.2, 0.1
INTERVALS = (1, 10, 20)
AHEAD = {"synchronous": 0, "asynchronous": 2 * GROUPS}
START_OVER, OURS = "start over", "rl-checkpoint"
JOBS_AT_ONCE = 10
"""They share the cores, so their seconds serve only to choose their lifetimes."""


async def answer(episode, task):
    await episode.generate([task], max_tokens=LIMIT)


def scripted(log, seed, **changes):
    def told(call_id, before, after, version):
        log("tokens", after - before)

    settings = {"median": MEDIAN, "chunk": CHUNK, "pause": CHUNK / TOKENS_A_SECOND} | changes
    return partial(ScriptedWorker, seed=seed, on_tokens=told, **settings)


def trainer(folder, log, way, ahead, interval, seed):
    """A job that starts over keeps only its step and its lengths, and has a new store in each life."""
    done = []
    if way == START_OVER:
        shutil.rmtree(folder / "store", ignore_errors=True)
        done = [length for kind, *its in read_log(log.path) if kind == "saved" for length in its]
    tasks = range(len(done) // SAMPLES, STEPS * GROUPS)
    if not tasks:
        return
    with (
        Checkpointer(folder / "store", config=SaveConfig(stream_every=STREAM_EVERY)) as run,
        RolloutPool(
            run, [scripted(log, seed)], answer, tasks, samples=SAMPLES, ahead=ahead, catch_up=way == OURS
        ) as pool,
    ):
        step, lengths, new = pool.step, pool.state.get("lengths", done), []
        pool.update_weights(step, 0)
        while groups := pool.take(GROUPS):
            time.sleep(TRAINING)
            log("trained")
            step += 1
            new += [len(prefix.token_ids) for group in groups for prefix in group.prefixes]
            pool.update_weights(step, 0)
            if step % interval == 0:
                lengths += new
                pool.save(step, {"lengths": lengths})
                log("saved", *new)
                new = []


def one_job(way, ahead, interval, seed, mean_life=None):
    """The ways get the same lifetimes, in the same order."""
    moments, began = random.Random(f"{seed}/{interval}/{ahead}"), time.monotonic()
    with scratch() as folder:
        log = Log(f"{folder}/log")
        for kills in itertools.count():
            job = partial(trainer, Path(folder), log, way, ahead, interval, f"{seed}/{interval}/{kills}")
            if live(job, mean_life and moments.expovariate(1 / mean_life)):
                break
        seconds, lines = time.monotonic() - began, read_log(log.path)
        if way == OURS:
            lengths = Checkpointer(f"{folder}/store", read_only=True).restore().state["lengths"]
        else:
            lengths = [length for kind, *its in lines if kind == "saved" for length in its]
    assert len(lengths) == STEPS * GROUPS * SAMPLES
    return {
        "kills": kills,
        "seconds": seconds,
        "tokens again": sum(line[1] for line in lines if line[0] == "tokens") - sum(lengths),
        "steps again": sum(line[0] == "trained" for line in lines) - STEPS,
        "lengths": lengths,
    }


def _run_all(cases, rounds):
    """For each case, the sums over its rounds."""
    with ProcessPoolExecutor(JOBS_AT_ONCE, multiprocessing.get_context("fork")) as pool:
        jobs = {name: [pool.submit(job, seed=seed) for seed in range(rounds)] for name, job in cases.items()}
        results = {name: [job.result() for job in its] for name, its in jobs.items()}
    return {
        name: {key: sum((job[key] for job in its), type(its[0][key])()) for key in its[0]}
        for name, its in results.items()
    }


def restarts(rounds, plot=None):
    """A job that is never killed says how long a step takes, and so how long a life is."""
    bases = _run_all({loop: partial(one_job, OURS, AHEAD[loop], max(INTERVALS)) for loop in AHEAD}, rounds)
    cases = {}
    for loop, interval, way in itertools.product(AHEAD, INTERVALS, (START_OVER, OURS)):
        mean_life = 2 * interval * bases[loop]["seconds"] / rounds / STEPS
        cases[loop, interval, way] = partial(one_job, way, AHEAD[loop], interval, mean_life=mean_life)
    results = _run_all(cases, rounds)
    for loop, base in bases.items():
        rows = {("no kills", ""): base} | {case[1:]: one for case, one in results.items() if case[0] == loop}
        table(
            [f"{loop}, saving every", "", "kills", "tokens twice", "steps twice", "mean length"],
            [[*case, *_cells(one, rounds)] for case, one in rows.items()],
        )
    if plot:
        _plot(results, plot)


def _cells(one, rounds):
    lengths = one["lengths"]
    return [
        one["kills"],
        f"{one['tokens again'] / sum(lengths):.1%}",
        f"{one['steps again'] / rounds / STEPS:.0%}",
        f"{statistics.mean(lengths):,.0f} ± {statistics.stdev(lengths) / len(lengths) ** 0.5:.0f}",
    ]


def _plot(results, path):
    from matplotlib.figure import Figure

    figure, interval = Figure((10, 2.6), layout="constrained"), max(INTERVALS)
    shown = {(loop, way): one for (loop, its, way), one in results.items() if its == interval}
    measures = {
        "tokens generated twice": (lambda one: one["tokens again"] / sum(one["lengths"]), "{:.1%}"),
        "mean length of answers trained on": (lambda one: statistics.mean(one["lengths"]), "{:,.0f}"),
    }
    colours = ["#0072b2" if way == OURS else "#e69f00" for _, way in shown]
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (title, (measure, form)) in zip(panels, measures.items(), strict=True):
        values = list(map(measure, shown.values()))
        panel.bar_label(panel.barh(list(map(", ".join, shown)), values, color=colours), fmt=form, padding=3)
        panel.set(title=title, xlim=(0, 1.2 * max(values)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(f"A job that saves every {interval}th step, and is killed about every {2 * interval}th")
    figure.savefig(path, dpi=110)


def _steady_job(folder, steps, interval, worker, samples, catch_up=True):
    """Trains up to that step, and returns the seconds and the peak memory of this process, in KiB."""
    with (
        Checkpointer(folder) as run,
        RolloutPool(run, [worker], answer, range(10**6), samples=samples, catch_up=catch_up) as pool,
    ):
        pool.update_weights(pool.step, 0)
        began = time.monotonic()
        for step in range(pool.step + 1, steps + 1):
            assert sum(len(prefix.token_ids) for group in pool.take(GROUPS) for prefix in group.prefixes)
            pool.update_weights(step, 0)
            if step % interval == 0:
                pool.save(step)
        seconds = time.monotonic() - began
    status = Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0])


def _memory(folder, steps, interval):
    """It runs in a new interpreter, which has only what the job imports."""
    command = [sys.executable, __file__, folder, str(steps), str(interval)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) / 1024


def log_of_steps(rounds):
    """Every answer reaches its limit, so all jobs do the same work."""
    peaks = {}
    for interval in (1, 50):
        with scratch() as folder:
            peaks[interval] = [_memory(folder, steps, interval) for steps in (49, 60)]
    table(
        ["peak MiB, saving every", "steps 1 to 49", "a restart, up to step 60"],
        [
            [
                interval,
                *(f"{peak:.0f} ({peak / base:.2f}x)" for peak, base in zip(its, peaks[1], strict=True)),
            ]
            for interval, its in peaks.items()
        ],
    )
    worker = partial(ScriptedWorker, median=10**9, chunk=CHUNK, pause=CHUNK / TOKENS_A_SECOND)
    seconds = {False: [], True: []}
    for _, catch_up in itertools.product(range(rounds), seconds):
        with scratch() as folder:
            seconds[catch_up].append(_steady_job(folder, 20, 20, worker, SAMPLES, catch_up)[0])
    without, logged = map(statistics.median, seconds.values())
    table(
        ["20 steps and a save", "seconds"],
        [
            ["catch_up=False", f"{without:.2f} (1.000x)"],
            ["with the log", f"{logged:.2f} ({logged / without:.3f}x)"],
        ],
    )


if __name__ == "__main__":
    quick = partial(ScriptedWorker, median=10**9, chunk=1_000, pause=0)
    print(_steady_job(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), quick, 4 * SAMPLES)[1])
