"""`rl-checkpoint history`: what has happened to a store, and what each restart kept and lost."""

import argparse
from itertools import groupby
from pathlib import Path

from rl_checkpoint.cli.inspect.values import date, dumps, inert, plain
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.event import CATCH_UP, RECOVERY, SAVE, START, Event
from rl_checkpoint.runtime.output import check_writable, whole_file
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.reader import open_reader

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw the restarts: {', '.join(_PLOT_FORMATS)}"
    )


def run(args: argparse.Namespace) -> int:
    if args.plot is not None:
        if args.plot.suffix.lower() not in _PLOT_FORMATS:
            raise InvalidValueError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}")
        require("plot", "matplotlib")
        check_writable(args.plot)
    store = open_reader(args.store, args.sink).store
    events = read_history(store)
    if args.json:
        print(dumps(plain({"store": store.location, "events": events})))
    else:
        print(*map(inert, _lines(events) or ["The store has no history yet."]), sep="\n")
    if args.plot is not None:
        _plot([event for event in events if event["event"] == START and event["step"] is not None], args.plot)
    return 0


def _lines(events: list[Event]) -> list[str]:
    """A line for each event, but one for all the saves in a row."""
    lines = []
    for kind, group in groupby(events, lambda event: event["event"]):
        alike = list(group)
        if kind == SAVE:
            steps = f"{len(alike)} saves, the last of step" if len(alike) > 1 else "saved step"
            lines.append(f"{date(alike[-1]['time'])}  {steps} {alike[-1]['step']}: {_held(alike[-1])}")
        else:
            lines += [f"{date(event['time'])}  {_told(event)}" for event in alike]
    return lines


def _held(event: Event) -> str:
    calls = "1 call" if event["calls"] == 1 else f"{event['calls']:,} calls"
    return f"{calls} with {event['tokens']:,} generated tokens"


def _steps(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def _told(event: Event) -> str:
    if event["event"] == RECOVERY:
        return f"recovered {event['capture']}: {_held(event)}"
    if event["event"] == CATCH_UP:
        told = []
        if event["steps"]:
            told.append(f"caught up with {_steps(event['steps'])} and gave back {event['tokens']:,} tokens")
        if dropped := event["dropped_steps"]:
            told.append(
                f"dropped {_steps(dropped)} with {event['dropped_tokens']:,} tokens: {event['cause']}"
            )
        return ", and ".join(told)
    if event["step"] is None:
        return "started"
    discarded = sum(event["discarded"].values())
    reasons = "; ".join(f"{tokens:,}: {reason}" for reason, tokens in event["discarded"].items())
    return (
        f"restarted at step {event['step']} after {event['downtime']:,.1f} s: {event['restored']:,} tokens "
        f"restored, {event['rolled_forward']:,} rolled forward, "
        + (f"{event['to_catch_up']:,} to catch up with, " if event.get("to_catch_up") else "")
        + f"{discarded:,} discarded"
        + (f" ({reasons})" if reasons else "")
    )


def _plot(restarts: list[Event], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    tokens, downtime = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    places, heights = range(1, len(restarts) + 1), [0] * len(restarts)
    parts = {
        name.replace("_", " "): [start.get(name, 0) for start in restarts]
        for name in ("restored", "rolled_forward", "to_catch_up")
    }
    for reason in dict.fromkeys(reason for start in restarts for reason in start["discarded"]):
        parts[f"discarded: {reason}"] = [start["discarded"].get(reason, 0) for start in restarts]
    for label, counts in parts.items():
        tokens.bar(places, counts, bottom=heights, label=label, hatch="//" if "discarded" in label else None)
        heights = [height + count for height, count in zip(heights, counts, strict=True)]
    tokens.set(ylabel="generated tokens", title="What each restart kept" if restarts else "No restart yet")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    downtime.bar(places, [start["downtime"] for start in restarts], color="grey")
    downtime.set(ylabel="downtime, s", xlabel="restart")
    downtime.xaxis.get_major_locator().set_params(integer=True)
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])
