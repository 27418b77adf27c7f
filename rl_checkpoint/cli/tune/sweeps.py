"""The search of `tune`, and the tables and JSON in which it shows the results.

A *sweep* measures the throughput of saving at several values of one setting. The value chosen is the
smallest whose throughput is within noise of the best, since larger ones cost memory and processes.
"""

import math
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_checkpoint.cli.tune.trial import SaveTrial
from rl_checkpoint.cli.tune.writers import WriterProcesses
from rl_checkpoint.runtime.clock import Deadline

MIN_REPEATS = 3
MAX_REPEATS = 25
CALLS = (16, 64, 256, 512, 1024, 2048, 4096)
"""The sizes of a trial, in calls for each writer, among which `fitting_calls` chooses."""
IN_FLIGHT = (1, 2, 4, 8, 16, 32)
PRODUCTS = 50
"""How many matrix products run beside each save in the sweep of threads."""
_TRIALS_IN_A_BUDGET = 150
_BATCH_SIZES = (4, 16, 64, 256, 1024, 4096)
_SHORTEST_TIMEOUT = 0.25
_LONGEST_TIMEOUT = 5.0
# For n normal samples, the median's standard error is this times their median absolute deviation / sqrt(n).
_ERROR_OF_MEDIAN = 1.2533 * 1.4826
_HIGH_NOISE = 0.2


@dataclass(frozen=True)
class Point:
    """One value of a setting, with the throughput of each repeat in tokens a second."""

    value: int | None
    rates: Sequence[float]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def noise(self) -> float:
        """Two standard errors of `rate`."""
        deviation = statistics.median(abs(rate - self.rate) for rate in self.rates)
        return 2 * _ERROR_OF_MEDIAN * deviation / math.sqrt(len(self.rates))

    def slower_than(self, other: "Point") -> bool:
        """Whether this point's throughput is below the other's by more than their noise."""
        return other.rate - self.rate > math.hypot(self.noise, other.noise)


@dataclass(frozen=True)
class Sweep:
    """The values tried for one setting, in rising order. It has no points if it could not be measured."""

    setting: str
    points: Sequence[Point]
    limit: float = math.inf
    """The highest value that a trial of this size can use. Higher values behave the same."""

    @property
    def best(self) -> Point:
        return max(self.points, key=lambda point: point.rate)

    @property
    def chosen(self) -> Point:
        """The smallest value that is within noise of the best."""
        return next(point for point in self.points if point.rate and not point.slower_than(self.best))

    @property
    def at_limit(self) -> bool:
        """Whether larger saves might gain from a higher value than the chosen one."""
        return (self.chosen.value or 0) >= self.limit

    @property
    def slower(self) -> list[Point]:
        """The values past the best one that are slower than it, beyond noise."""
        return [
            point for point in self.points[self.points.index(self.best) :] if point.slower_than(self.best)
        ]


def fitting_calls(writers: WriterProcesses, start: SaveTrial, budget: Deadline) -> int:
    """Returns the most calls that a trial can have, if all trials are to fit into the time budget."""
    fitting = CALLS[0]
    allowed = budget.remaining / _TRIALS_IN_A_BUDGET
    for calls in CALLS:
        if budget.expired:
            break
        deadline = Deadline(budget.clock, allowed)
        writers.run(replace(start, calls=calls), allowed)
        if deadline.expired and calls > CALLS[0]:  # The first trial also pays for starting the writer.
            break
        fitting = calls
    return fitting


def sweeps(
    writers: WriterProcesses, trial: SaveTrial, budget: Deadline, *, cores: int, max_writers: int
) -> Iterator[Sweep]:
    """Yields the sweep of each setting in turn, starting from the values in `trial`.

    Each sweep keeps the values that the earlier ones chose. No trial starts once the budget is spent.
    """
    one_per_core = min(max_writers, cores)
    plan: dict[str, Sequence[Any]] = {
        "batch_size": [size for size in _BATCH_SIZES if size < trial.calls] + [trial.calls],
        "max_in_flight": IN_FLIGHT,
        "writers": sorted({2**n for n in range(max_writers.bit_length())} | {one_per_core, max_writers}),
        "threads": (None, cores // one_per_core),
    }
    values_left = sum(map(len, plan.values()))
    for setting, values in plan.items():
        if setting == "threads":
            trial = replace(trial, writers=one_per_core, products=PRODUCTS)
        trials = {value: replace(trial, **{setting: value}) for value in values}
        share = Deadline(budget.clock, budget.remaining * len(values) / values_left)
        values_left -= len(values)
        limits = {"batch_size": trial.calls, "max_in_flight": trial.calls / trial.batch_size}
        sweep = Sweep(setting, _measure(writers, trials, share, budget), limits.get(setting, math.inf))
        if sweep.points:
            trial = trials[sweep.chosen.value]
        yield sweep


def _measure(
    writers: WriterProcesses, trials: Mapping[int | None, SaveTrial], share: Deadline, budget: Deadline
) -> list[Point]:
    """Runs the trials in rounds, each in a new order, so that a drift in the storage's speed favours none."""
    # A slow setting times out, and is judged by what it had saved by then.
    timeout = min(max(share.seconds / (len(trials) * MIN_REPEATS), _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
    shuffler = random.Random(0)
    rounds: list[dict[int | None, float]] = []
    for trial in trials.values():
        if not budget.expired:
            writers.start(trial)
    while len(rounds) < MAX_REPEATS:
        began = budget.clock.now()
        order = shuffler.sample(list(trials), len(trials))
        rates = {value: writers.run(trials[value], timeout) for value in order if not budget.expired}
        if len(rates) < len(trials):
            break
        rounds.append(rates)
        if len(rounds) >= MIN_REPEATS and budget.clock.now() - began > share.remaining:
            break
    points = [Point(value, [rates[value] for rates in rounds]) for value in trials]
    return points if len(rounds) >= MIN_REPEATS and any(point.rate for point in points) else []


def as_table(sweep: Sweep) -> str:
    """Returns the sweep as a table for the terminal, with a sentence on what it shows."""
    if not sweep.points:
        return f"\n{sweep.setting}: not measured, as {MIN_REPEATS} rounds did not fit. Raise --seconds."
    rounds = len(sweep.points[0].rates)
    lines = [
        f"\n{sweep.setting:<14}{'tokens/s':>14}{'noise':>14}   (median of {rounds}, all writers together)"
    ]
    for point in sweep.points:
        notes = {
            "chosen": point is sweep.chosen,
            "best": point is sweep.best,
            "slower": point in sweep.slower,
        }
        marks = ", ".join(note for note, holds in notes.items() if holds)
        lines.append(f"{point.value or 'unpinned':>14}{point.rate:>14,.0f}{point.noise:>14,.0f}   {marks}")
    lines.append(_verdict(sweep))
    if max(sweep.chosen.noise, sweep.best.noise) > _HIGH_NOISE * sweep.best.rate:
        lines.append("The noise is high: raise --seconds, or use a quieter node.")
    return "\n".join(map(str.rstrip, lines))


def _verdict(sweep: Sweep) -> str:
    if sweep.setting == "threads":
        unpinned, pinned = sweep.points
        ratio = f"{pinned.rate / unpinned.rate:.2f} times" if unpinned.rate else "more than"
        within = (
            "" if unpinned.slower_than(pinned) or pinned.slower_than(unpinned) else ", which is within noise"
        )
        return f"With matrix products beside each cut, pinning gives {ratio} the throughput{within}."
    if sweep.at_limit:
        return f"Cuts this small cannot use more than {sweep.chosen.value}, so a higher setting is kept."
    if sweep.chosen is sweep.points[-1]:
        return f"Throughput has not levelled off at {sweep.chosen.value}, the most that was tried."
    slower = f", and is slower at {', '.join(str(p.value) for p in sweep.slower)}" if sweep.slower else ""
    return f"Throughput levels off at {sweep.chosen.value}{slower}."


def as_json(sweep: Sweep) -> dict[str, Any] | None:
    """Returns the sweep as `--json` prints it, or None if it was not measured."""
    if not sweep.points:
        return None
    return {
        "chosen": sweep.chosen.value,
        "at_limit": sweep.at_limit,
        "best": sweep.best.value,
        "slower": [point.value for point in sweep.slower],
        "points": [
            {"value": p.value, "tokens_per_second": p.rate, "noise": p.noise, "repeats": p.rates}
            for p in sweep.points
        ],
    }
