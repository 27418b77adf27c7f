"""Sweeps one setting at a time, and chooses the smallest value within noise of the best."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rl_checkpoint.cli.tune.trials import Trial, Writers

MIN_REPEATS = 3
CALLS = (16, 64, 256, 512, 1024)
_MAX_REPEATS = 25
_TRIALS_IN_A_BUDGET = 150
_BATCH_SIZES = (4, 16, 64, 256, 1024, 4096)
_IN_FLIGHT = (1, 2, 4, 8, 16, 32)
_PRODUCTS = 50
_SHORTEST_CUT, _LONGEST_CUT = 0.25, 5.0
# The standard error of a median, in median absolute deviations of one normal sample.
_ERROR_OF_MEDIAN = 1.2533 * 1.4826


@dataclass(frozen=True)
class Point:
    """The repeats of one value of a setting, each in tokens a second."""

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
        return other.rate - self.rate > math.hypot(self.noise, other.noise)


@dataclass(frozen=True)
class Sweep:
    """A setting's values, from the least to the most. It has no points if it could not be measured."""

    setting: str
    points: Sequence[Point]
    limit: float = math.inf
    """The value from which on a cut of this size behaves the same."""

    @property
    def best(self) -> Point:
        return max(self.points, key=lambda point: point.rate)

    @property
    def chosen(self) -> Point:
        return next(point for point in self.points if point.rate and not point.slower_than(self.best))

    @property
    def at_limit(self) -> bool:
        """Whether larger cuts might gain from more than was chosen."""
        return (self.chosen.value or 0) >= self.limit

    @property
    def slower(self) -> list[Point]:
        """The values past the best one that are slower than it, beyond noise."""
        return [
            point for point in self.points[self.points.index(self.best) :] if point.slower_than(self.best)
        ]


def fitting_calls(writers: Writers, start: Trial, deadline: float) -> int:
    """The most calls in a cut that leave time to repeat every sweep."""
    fitting, allowed = CALLS[0], (deadline - time.monotonic()) / _TRIALS_IN_A_BUDGET
    if allowed > 0:
        writers.run(replace(start, calls=fitting), _SHORTEST_CUT)  # The first pays for starting.
    for calls in CALLS[1:]:
        began = time.monotonic()
        if began < deadline:
            writers.run(replace(start, calls=calls), allowed)
        if began >= deadline or time.monotonic() - began > allowed:
            break
        fitting = calls
    return fitting


def sweeps(
    writers: Writers, start: Trial, *, cores: int, max_writers: int, deadline: float
) -> Iterator[Sweep]:
    """Each sweep keeps what those before it chose. No trial starts after `deadline`."""
    sizes = [size for size in _BATCH_SIZES if size < start.calls] + [start.calls]
    crowd = min(max_writers, cores)
    counts = sorted({2**power for power in range(max_writers.bit_length())} | {crowd, max_writers})
    trial = start
    plan: dict[str, tuple[Sequence[int | None], Callable[..., Trial]]] = {
        "batch_size": (sizes, lambda n: replace(trial, config=replace(trial.config, batch_size=n))),
        "max_in_flight": (
            _IN_FLIGHT,
            lambda n: replace(trial, config=replace(trial.config, max_in_flight=n)),
        ),
        "writers": (counts, lambda n: replace(trial, writers=n)),
        "threads": (
            (None, cores // crowd),
            lambda n: replace(trial, writers=crowd, threads=n, products=_PRODUCTS),
        ),
    }
    left = sum(len(values) for values, _ in plan.values())
    for setting, (values, trial_at) in plan.items():
        trials = {value: trial_at(value) for value in values}
        share = (deadline - time.monotonic()) * len(values) / left
        left -= len(values)
        limits = {"batch_size": trial.calls, "max_in_flight": trial.calls / trial.config.batch_size}
        sweep = Sweep(setting, _measure(writers, trials, share, deadline), limits.get(setting, math.inf))
        if sweep.points:
            trial = trials[sweep.chosen.value]
        yield sweep


def _measure(
    writers: Writers, trials: Mapping[int | None, Trial], share: float, deadline: float
) -> list[Point]:
    """Rounds of every trial in a new order, so that a drift in the storage's speed favours none."""
    until = time.monotonic() + share
    # A slow setting is cut short, and is judged by what it had made durable by then.
    timeout = min(max(share / (len(trials) * MIN_REPEATS), _SHORTEST_CUT), _LONGEST_CUT)
    order, shuffler = list(trials), random.Random(0)
    rates: dict[int | None, list[float]] = {value: [] for value in trials}
    for trial in trials.values():
        if time.monotonic() < deadline:
            writers.start(trial)
    for done in range(_MAX_REPEATS):
        began = time.monotonic()
        shuffler.shuffle(order)
        for value in order:
            if time.monotonic() >= deadline:
                return _points(rates, done)
            rates[value].append(writers.run(trials[value], timeout))
        if done + 1 >= MIN_REPEATS and time.monotonic() + (time.monotonic() - began) > until:
            break
    return _points(rates, done + 1)


def _points(rates: Mapping[int | None, list[float]], rounds: int) -> list[Point]:
    points = [Point(value, repeats[:rounds]) for value, repeats in rates.items()]
    return points if rounds >= MIN_REPEATS and any(point.rate for point in points) else []
