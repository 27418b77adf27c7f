"""Costs that must not grow faster than the data: a very long call, very many calls, and very many turns."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from race import scratch, table, timed
from scripted import ScriptedWorker

from rl_checkpoint import Capture, Checkpointer, open_sink, sweep
from rl_checkpoint.rollouts import RolloutPool

BASELINE = "7318cf7"
"""The commit beside which `many_calls` measures."""


def long_call(rounds):
    sink, ids, logprobs = open_sink("memory://"), np.arange(100), np.zeros(100, np.float32)
    capture = Capture(sink)
    capture.begin("a", [1])
    for _ in range(10_000):
        capture.append("a", ids, logprobs)
        receipt = capture.cut()
    sweep(sink, [receipt])
    row = [f"{capture.metrics()['bytes_saved'] / 8e6:.1f}x", len(sink.keys())]
    table(["a million tokens, cut every 100: bytes written / the tokens' bytes", "records at the end"], [row])


def _many_calls_with(library, calls):
    """The CPU seconds and peak GiB of a restart, with the `rl_checkpoint` that lies in this folder."""
    script, environment = Path(__file__).with_name("many_calls.py"), os.environ | {"PYTHONPATH": str(library)}
    with scratch() as store:
        for work in ("save", "restart"):  # Each in a new process, for the sake of its peak memory.
            printed = subprocess.check_output(
                [sys.executable, script, work, store, str(calls)], env=environment
            )
    seconds, memory, used = printed.decode().split(maxsplit=2)
    assert Path(used.strip()).is_relative_to(library)
    return float(seconds), float(memory)


def many_calls(rounds, calls=500_000):
    """Beside the commit `BASELINE`. Each restarts from a store that it has written itself."""
    repository = Path(__file__).resolve().parent.parent
    archive = subprocess.check_output(["git", "-C", repository, "archive", BASELINE, "rl_checkpoint"])
    with scratch() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        libraries = {f"commit {BASELINE}": Path(folder).resolve(), "this tree": repository}
        runs = [[_many_calls_with(one, calls) for one in libraries.values()] for _ in range(min(rounds, 3))]
    medians = np.median(runs, axis=0)
    rows = [
        [name, f"{seconds:.2f} ({seconds / medians[0, 0]:.2f}x)", f"{memory:.2f}"]
        for name, (seconds, memory) in zip(libraries, medians, strict=True)
    ]
    table([f"a restart of {calls:,} calls of 32 tokens", "CPU, s", "peak memory, GiB"], rows)


def _turns(count, cuts):
    capture = Capture(open_sink("memory://"))
    capture.begin("a", [1])
    for turn in range(count):
        capture.append("a", [5] * 20, [-0.5] * 20)
        capture.append_context("a", [7] * 20, metadata={f"turn/{turn}": {"tool": "search", "reward": 0.5}})
        if cuts:
            capture.cut()


def many_turns(rounds):
    rows = []
    for name, cuts in (("no cut", False), ("a cut after each turn", True)):
        short, long = (
            statistics.median(timed(lambda: _turns(count, cuts))[0] for _ in range(rounds))  # noqa: B023
            for count in (200, 2_000)
        )
        rows.append([name, f"{1000 * short:,.1f}", f"{1000 * long:,.1f} ({long / short:.1f}x)"])
    table(["turns that each add a metadata key", "200 turns, ms", "2,000 turns, ms"], rows)


class _Sandbox:
    async def run(self, number):
        return f"{number:08}" * 2_500


def _turn_costs(tokens, is_environment, turns=310):
    """The CPU seconds of all threads for each turn and its call of a tool, in the second of two episodes."""

    async def play(episode, task):
        times = []
        async with episode.environment(_Sandbox) as box:
            for number in range(turns):
                times.append(time.process_time())
                await episode.generate([7] * tokens, max_tokens=20, sampling={"temperature": 0.7})
                await (box.run(number) if is_environment else episode.step(_Sandbox().run, number, pure=True))
        return np.diff(times)

    worker = partial(ScriptedWorker, median=10**9, pause=0, chunk=20)
    with scratch() as store, Checkpointer(store) as run, RolloutPool(run, [worker], play, [0, 1]) as pool:
        return [pool.take(1)[0].results[0] for _ in range(2)][1]


def long_episode(rounds):
    rows = []
    for name, tokens, is_environment in (
        ("a step", 20, False),
        ("an environment", 20, True),
        ("an environment", 400, True),
    ):
        costs = np.median([_turn_costs(tokens, is_environment) for _ in range(2 * rounds - 1)], axis=0)
        second, early, late = 1000 * costs[1], 1000 * np.median(costs[1:11]), 1000 * np.median(costs[295:305])
        rows.append([name, tokens, f"{second:.2f}", f"{early:.2f}", f"{late:.2f} ({late / early:.2f}x)"])
    table(
        [
            "a result of 20 kB from",
            "tokens added a turn",
            "turn 2, ms of CPU",
            "turns 2 to 11",
            "turns 296 to 305",
        ],
        rows,
    )
